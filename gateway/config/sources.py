"""Read the settings: flags over `WARMLINE_*` variables over a YAML file."""

import io
import json
import os
import re
import stat
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from pathlib import Path
from typing import Any, NamedTuple

import pydantic_settings
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML

from gateway.config.gpus import ANY_OTHER
from gateway.config.hosting import Hosting
from gateway.config.settings import PREFIX, Settings, SettingsError
from gateway.config.tenant import Tenant
from gateway.prompt.policy import Policy

# Read by the command line and the engine launcher.
_OTHER_VARIABLES = ("config", "vllm", "admin_key")
# Without one of these there are no keys, another store, or no limit. A blank, as a template leaves for a
# value that it lacks, must not pass for that.
_NEVER_BLANK = (
    *("config", "keys", "keys_file", "secret", "data_dir", "database_url", "context_tokens"),
    *("tenants", "tenant_defaults", "hosted", "ledger_days", "transcript_days", "response_days"),
)
_NESTED: dict[str, type[BaseModel]] = {"policies": Policy, "hosted": Hosting}


class _Variables(pydantic_settings.EnvSettingsSource):
    def decode_complex_value(self, field_name: str, field: FieldInfo, value: Any) -> Any:
        if field is Policy.model_fields["volatile"]:
            return _patterns(value)
        return super().decode_complex_value(field_name, field, value)


class FileVersion(NamedTuple):
    path: Path
    text: str
    # Its real path and its inode, which a write in place leaves as they were.
    identity: tuple[str, int]
    is_regular: bool


def load_settings(
    flags: Mapping[str, Any], config: Path | None = None, needs_replicas: bool = True
) -> Settings:
    from_file = parse_file(read_file(config)) if config else None
    return layered_settings(flags, from_file or {}, needs_replicas)


def layered_settings(flags: Mapping[str, Any], from_file: dict[str, Any], needs_replicas: bool) -> Settings:
    _check_variable_names(os.environ)
    _check_variable_values(os.environ)

    class Layered(Settings):
        @classmethod
        def settings_customise_sources(cls, *_: Any, **sources: Any) -> tuple[Any, ...]:
            file_settings = pydantic_settings.InitSettingsSource(cls, from_file)
            return sources["init_settings"], _Variables(cls), file_settings

    try:
        settings = Layered(**flags)
    except ValidationError as error:
        raise SettingsError("\n".join(dict.fromkeys(map(_describe, error.errors())))) from None
    except pydantic_settings.SettingsError as error:
        raise SettingsError(f"{error}: its variable must hold JSON") from None
    if needs_replicas and not (settings.replicas or settings.discover or settings.hosted):
        raise SettingsError("replicas: none given; name each with --replica URL, or give --discover")
    return settings


def _patterns(text: str) -> list[str]:
    """JSON, or else one on each line. A comma cannot part them, since a pattern may hold one anywhere."""
    try:
        patterns = TypeAdapter[list[str] | str](list[str] | str).validate_json(text)
    except ValidationError as error:
        # As a pattern it would be a character class, which matches nearly any text.
        if re.fullmatch(r'\s*\[\s*".*"[\s,]*\]\s*', text, re.DOTALL):
            raise SettingsError(
                f"policies: `volatile` is a broken JSON list ({error.errors()[0]['msg']}). "
                "Double each backslash, or give one pattern on each line"
            ) from None
        return [line for line in text.splitlines() if line.strip()]
    return [patterns] if isinstance(patterns, str) else patterns


def read_file(path: Path) -> FileVersion:
    try:
        with path.open("rb") as file:
            content, status = file.read(), os.fstat(file.fileno())
        text = content.decode("utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig")
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SettingsError(f"cannot read {path}: it is not UTF-8") from None
    return FileVersion(path, text, (os.path.realpath(path), status.st_ino), stat.S_ISREG(status.st_mode))


def parse_file(version: FileVersion) -> dict[str, Any] | None:
    """None if it holds nothing but comments."""
    # Given a string, the parser's errors would quote lines, which may hold keys.
    path, stream = version.path, io.StringIO(version.text)
    stream.name = str(path)
    try:
        values = YAML(typ="safe", pure=True).load(stream)
    # Besides its own errors, it lets through those for a date such as 2027-13-01, or for deep nesting.
    except Exception as error:
        # The message for a repeated name quotes both values, which may be keys.
        cause = re.sub(r' with value ".*"\)', "", str(error), flags=re.DOTALL)
        cause = cause.partition("To suppress this check")[0].rstrip()
        raise SettingsError(f"cannot read {path}: {cause}") from None
    if values is None:
        return None
    if not isinstance(values, dict):
        raise SettingsError(f"{path} must hold `name: value` lines")
    for name, value in values.items():
        _refuse_blanks([str(name)], value)
    return {str(name): value for name, value in values.items() if value is not None}


def _check_variable_values(variables: Mapping[str, str]) -> None:
    for name, text in variables.items():
        if name.upper().startswith(PREFIX):
            value: Any = text
            with suppress(ValueError):
                value = json.loads(text)
            _refuse_blanks(name[len(PREFIX) :].lower().split("__"), value, f" in {name}")


def _refuse_blanks(path: Sequence[str], value: Any, source: str = "") -> None:
    if path[0] not in _NEVER_BLANK:
        return
    is_bare_tenant = path[0] == "tenants" and len(path) == 2 and value is None
    if isinstance(value, dict):
        for name, inner in value.items():
            _refuse_blanks([*path, str(name)], inner, source)
    elif not is_bare_tenant and (value is None or not str(value).strip()):
        # In {a: 10,000} the comma begins another entry.
        if path[-1].isdigit() and not source:
            raise SettingsError(f"{'.'.join(path[:-1])}: write each number without commas")
        all_of_them = '; "*" allows all' if path[-1] in ("models", "policies") else ""
        raise SettingsError(
            f"{'.'.join(path)}: it is blank{source}. Give a value or leave it out{all_of_them}"
        )


def _check_variable_names(names: Collection[str]) -> None:
    known = [PREFIX + name.upper() for name in (*Settings.model_fields, *_OTHER_VARIABLES)]
    nested = tuple(f"{PREFIX}{name}__" for name in ("POLICIES", "HOSTED", "TENANTS", "TENANT_DEFAULTS"))
    for name in names:
        if name.startswith(PREFIX) and name not in known and not name.startswith(nested):
            raise SettingsError(f"{name}: {_no_such(name, known)}")


def _describe(error: ErrorDetails) -> str:
    path = [str(part) for part in error["loc"] if part not in ("[key]", ANY_OTHER)]
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] == "extra_forbidden":
        owner = Settings if len(path) == 1 else _NESTED.get(path[0], Tenant)
        message = _no_such(path[-1], owner.model_fields)
    return f"{'.'.join(path)}: {message}" if path else message


def _no_such(name: str, known: Collection[str]) -> str:
    return "no such setting" + did_you_mean(name, known)


def did_you_mean(name: str, known: Collection[str]) -> str:
    """The end of a message, or nothing if no name is close."""
    return "".join(f"; did you mean {close}?" for close in get_close_matches(name, known, 1, 0.75))
