"""The operator's engine flags, read in any spelling that vLLM accepts."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from serving.errors import ServingError

# A flag and its value; None for a switch.
Flags = dict[str, str | None]

_ALIASES = {
    "tp": "tensor-parallel-size",
    "pp": "pipeline-parallel-size",
    "dp": "data-parallel-size",
    "n": "nnodes",
    "device-memory-utilization": "gpu-memory-utilization",
}
# argparse takes any unambiguous start of a name. Shorter ones than this are flags of their own.
_SHORTEST_ABBREVIATION = 8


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


class ExtraFlags:
    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)
        if words and not _is_flag(words[0]):
            raise ServingError(f"unexpected argument {words[0]!r}: name one model, then engine flags")
        self._values: dict[str, str] = {}
        for word, following in zip(words, [*words[1:], ""], strict=False):
            if _is_flag(word):
                name, equals, value = word.partition("=")
                self._values[_setting(name)] = value if equals else following
        # vLLM ranks the command line above its file, so a flag of ours would silently beat the operator's.
        if "config" in self._values:
            self._values = _read_config(Path(self._values["config"])) | self._values

    def value(self, flag: str) -> str | None:
        wanted = _setting(flag)
        for name, value in self._values.items():
            if name == wanted or (len(name) >= _SHORTEST_ABBREVIATION and wanted.startswith(name)):
                return value
        return None

    def count(self, flag: str) -> int:
        value = self.value(flag)
        if value is None:
            return 1
        if not value.isdecimal() or int(value) < 1:
            raise ServingError(f"{flag} must be a whole number above 0, not {value!r}")
        return int(value)

    @property
    def gpus_per_replica(self) -> int:
        return math.prod(self.count(f"--{kind}-parallel-size") for kind in ("tensor", "pipeline", "data"))

    @property
    def spans_machines(self) -> bool:
        return self.count("--nnodes") > 1 or self.value("--distributed-executor-backend") == "ray"

    def over(self, defaults: Mapping[str, str | None]) -> list[str]:
        """The defaults that the operator left alone, then the operator's flags."""
        kept = {flag: value for flag, value in defaults.items() if self.value(flag) is None}
        return [*as_words(kept), *self.words]


def _read_config(path: Path) -> dict[str, str]:
    try:
        settings = YAML(typ="safe").load(path.read_bytes())
    except (OSError, YAMLError) as error:
        raise ServingError(f"cannot read vLLM's --config file {path}: {error}") from error
    if not isinstance(settings, dict):
        raise ServingError(f"vLLM's --config file {path} must map flag names to values")
    return {_setting(str(name)): str(value) for name, value in settings.items()}
