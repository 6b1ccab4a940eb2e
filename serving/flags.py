"""The operator's engine flags, read in any spelling that vLLM accepts."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from serving.errors import ServingError

# A flag and its value; None for a switch.
Flags = dict[str, str | None]

_ALIASES = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "dpl": "data-parallel-size-local",
    "dpn": "data-parallel-rank",
    "dpb": "data-parallel-backend",
    "n": "nnodes",
    "q": "quantization",
    "device-memory-utilization": "gpu-memory-utilization",
}
# argparse takes any unambiguous start of a name. Shorter ones than this are flags of their own.
_SHORTEST_ABBREVIATION = 8
# So are these, though longer flags start with them.
_WHOLE_NAMES = {"chat-template", "data-parallel-size", "quantization", "tokenizer"}
_SECRET_FLAGS, _HIDDEN = ("--api-key", "--hf-token"), "HIDDEN"


def _is_flag(word: str) -> bool:
    return re.match(r"--?[A-Za-z]", word) is not None


def _setting(flag: str) -> str:
    """One name for `--enable-x`, `--no-enable-x`, `--disable-x` and `--enable_x`."""
    name = re.sub(r"^(no-)?(enable-|disable-)?", "", flag.lstrip("-").replace("_", "-"))
    return _ALIASES.get(name, name)


def with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def as_words(flags: Mapping[str, str | None]) -> list[str]:
    return [word for flag in flags.items() for word in flag if word is not None]


def split_model(words: Sequence[str]) -> tuple[str | None, list[str]]:
    """Part `[MODEL] [FLAGS]...`."""
    if words and not words[0].startswith("-"):
        return words[0], list(words[1:])
    return None, list(words)


class Given(NamedTuple):
    """One flag as it was given."""

    setting: str  # The same for each spelling. A key of a JSON flag follows a dot.
    values: tuple[str, ...]
    is_off: bool = False
    words: tuple[str, ...] = ()  # Empty for a flag from the file.

    def sets(self, flag: str) -> bool:
        name, wanted = self.setting.partition(".")[0], _setting(flag)
        is_abbreviation = len(name) >= _SHORTEST_ABBREVIATION and name not in _WHOLE_NAMES
        return name == wanted or (is_abbreviation and wanted.startswith(name))


class ExtraFlags:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        if words and not _is_flag(words[0]):
            raise ServingError(f"unexpected argument {words[0]!r}: name one model, then engine flags")
        starts = [index for index, word in enumerate(words) if _is_flag(word)]
        self.given = [_read_flag(words[start:end]) for start, end in pairwise([*starts, len(words)])]
        # vLLM ranks the command line above its file, so a flag of ours would silently beat the operator's.
        if (config := self.value("--config")) is not None:
            self.given = _read_config(Path(config)) + self.given

    def last(self, flag: str) -> Given | None:
        return next((given for given in reversed(self.given) if given.sets(flag)), None)

    def value(self, flag: str) -> str | None:
        """None if the flag is absent, and empty for a switch."""
        given = self.last(flag)
        return None if given is None else next(iter(given.values), "")

    def is_on(self, switch: str) -> bool:
        given = self.last(switch)
        return given is not None and not given.is_off

    def count(self, flag: str) -> int:
        value = self.value(flag)
        if value is None:
            return 1
        if not value.isdecimal() or int(value) < 1:
            raise ServingError(f"{flag} must be a whole number above 0, not {value!r}")
        return int(value)

    def number(self, flag: str) -> float | None:
        """To vLLM 1k is 1,000 and 1K is 1,024."""
        value = self.value(flag)
        if value in (None, "None"):
            return None
        if not (match := re.fullmatch(r"(\d+\.?\d*|\.\d+)([eE][-+]?\d\d?)?([kmgtKMGT]?)", value.strip())):
            raise ServingError(f"{flag} must be a number from 0 up, not {value!r}")
        unit = match[3]
        scale = (1024 if unit.isupper() else 1000) ** ("kmgt".index(unit.lower()) + 1) if unit else 1
        return float(match[1] + (match[2] or "")) * int(scale)

    @property
    def ranks(self) -> int:
        return self.count("--data-parallel-size")

    @property
    def workers_per_rank(self) -> int:
        return self.count("--tensor-parallel-size") * self.count("--pipeline-parallel-size")

    @property
    def gpus_per_replica(self) -> int:
        return self.ranks * self.workers_per_rank

    @property
    def spans_machines(self) -> bool:
        """Whether some of the engine's workers are started elsewhere."""
        return (
            self.count("--nnodes") > 1
            or "ray" in map(self.value, ("--distributed-executor-backend", "--data-parallel-backend"))
            or self.is_on("--headless")
            or self.value("--data-parallel-rank") is not None
            or self.value("--data-parallel-size-local") not in (None, str(self.ranks))
        )

    def over(self, defaults: Mapping[str, str | None]) -> list[str]:
        """The defaults that the operator left alone, then the operator's flags."""
        # vLLM merges the keys of a JSON flag, given one by one, into the flag's value.
        whole = [given for given in self.given if "." not in given.setting]
        kept = {flag: value for flag, value in defaults.items() if not any(g.sets(flag) for g in whole)}
        return [*as_words(kept), *self.words]

    def replacing(self, flag: str, value: str | None) -> "ExtraFlags":
        """These flags with another value for one of them, or without it."""
        words = [word for given in self.given if not given.sets(flag) for word in given.words]
        if value is None and any(given.sets(flag) and not given.words for given in self.given):
            value = "None"  # That is how the command line unsets what the file sets.
        return ExtraFlags(words if value is None else [*words, flag, value])


def without_secrets(words: Sequence[str]) -> list[str]:
    """A command as a log may show it."""
    shown, is_secret = [], False
    for word in words:
        if _is_flag(word):
            is_secret = any(map(_read_flag([word]).sets, _SECRET_FLAGS))
            name, equals, _ = word.partition("=")
            shown.append(f"{name}={_HIDDEN}" if is_secret and equals else word)
        else:
            shown.append(_HIDDEN if is_secret else word)
    return shown


def _read_flag(words: Sequence[str]) -> Given:
    name, equals, value = words[0].partition("=")
    values = (value, *words[1:]) if equals else tuple(words[1:])
    return Given(_setting(name), values, _is_negated(name), tuple(words))


def _is_negated(flag: str) -> bool:
    name = flag.lstrip("-").replace("_", "-")
    return name.startswith("no-") != name.removeprefix("no-").startswith("disable-")


def _read_config(path: Path) -> list[Given]:
    try:
        settings = YAML(typ="safe").load(path.read_bytes())
    except (OSError, YAMLError) as error:
        raise ServingError(f"cannot read vLLM's --config file {path}: {error}") from error
    if not isinstance(settings, dict):
        raise ServingError(f"vLLM's --config file {path} must map flag names to values")
    return [_read_setting(str(name), value) for name, value in settings.items()]


def _read_setting(name: str, value: object) -> Given:
    if isinstance(value, bool):
        return Given(_setting(name), (), _is_negated(name) == value)
    items = value if isinstance(value, list) else [value]
    texts = (json.dumps(item, default=str) if isinstance(item, dict) else str(item) for item in items)
    return Given(_setting(name), tuple(texts))
