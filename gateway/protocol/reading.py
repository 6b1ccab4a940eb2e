"""Read a dialect's JSON, with errors that name the place."""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.errors import ApiError, invalid
from gateway.protocol.jsontext import decoder_of

T = TypeVar("T")

Fields = Mapping[str, Raw]
_UNSET = (b"null", b"false", b"0", b"[]", b"{}")
_fields_of: Callable[[Any], tuple[msgspec.structs.FieldInfo, ...]] = cache(msgspec.structs.fields)


class _Typed(Struct):
    type: str | None = None


def read_as(raw: Raw | bytes, kind: Any, param: str) -> Any:
    try:
        return decoder_of(kind)(raw)
    except msgspec.DecodeError as error:
        raise invalid(param, f"`{param}` is invalid: {error}") from None


def read(raw: Raw | bytes, kind: type[T], param: str) -> T:
    value: T = read_as(raw, kind, param)
    return value


def read_options(fields: Fields, kind: type[T]) -> T:
    """The top-level fields that a struct declares. Null is the same as absent."""
    values = {}
    for field in _fields_of(kind):
        if field.name in fields and bytes(memoryview(fields[field.name])[:4]) != b"null":
            values[field.name] = read_as(fields[field.name], field.type, field.name)
        elif field.required:
            message = f"`{field.name}` is required."
            raise ApiError(400, message, code="missing_required_parameter", param=field.name)
    return kind(**values)


def type_of(raw: Raw, param: str) -> str | None:
    return read(raw, _Typed, param).type


def unsupported(param: str, what: str, advice: str = "") -> ApiError:
    message = f"`{param}`: this gateway does not serve {what}. {advice}".rstrip()
    return ApiError(400, message, code="unsupported_parameter", param=param)


def unknown_kind(param: str, noun: str, kind: str | None, advice: str = "") -> ApiError:
    if kind is None:
        return invalid(param, f"`{param}` needs a `type`.")
    return unsupported(param, f"{noun} of type `{kind[:80]}`", advice)


def refuse_set(fields: Fields, unserved: Mapping[str, str]) -> None:
    """`unserved` says what each field asks for."""
    for name, what in unserved.items():
        if name in fields and bytes(fields[name]) not in _UNSET:
            raise unsupported(name, what)
    if bytes(fields.get("n", b"1")) not in (b"1", b"null"):
        raise unsupported("n", "several answers to one call in this API")


def others(fields: Fields, *known: Collection[str]) -> dict[str, Any]:
    """What the dialect does not define goes on as it was written, as in a chat request."""
    return {name: raw for name, raw in fields.items() if not any(name in names for names in known)}
