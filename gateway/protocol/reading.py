"""Read a dialect's JSON, with errors that name the place."""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from typing import Any, TypeVar, cast

import msgspec
from msgspec import Raw, Struct

from gateway.protocol.errors import ApiError, invalid
from gateway.protocol.jsontext import NULL, decoder_of

T = TypeVar("T")

Fields = Mapping[str, Raw]
_UNSET = (b"null", b"false", b"0", b"[]", b"{}")


class _Typed(Struct):
    type: str | None = None


def read(raw: Raw | bytes, kind: type[T], param: str) -> T:
    value: T = _decoded(raw, decoder_of(cast(Any, kind)), param)
    return value


def read_optional(raw: Raw | None, kind: type[T], param: str) -> T | None:
    return None if raw is None or raw == NULL else read(raw, kind, param)


def read_options(fields: Fields, kind: type[T]) -> T:
    """The top-level fields that a struct declares. Null is the same as absent."""
    values = {}
    for name, is_required, decode in _declared(cast(Any, kind)):
        if fields.get(name, NULL) != NULL:
            values[name] = _decoded(fields[name], decode, name)
        elif is_required:
            raise missing(name)
    return kind(**values)


@cache
def _declared(kind: Any) -> list[tuple[str, bool, Callable[[Raw | bytes], Any]]]:
    return [(field.name, field.required, decoder_of(field.type)) for field in msgspec.structs.fields(kind)]


def _decoded(raw: Raw | bytes, decode: Callable[[Raw | bytes], T], param: str) -> T:
    try:
        return decode(raw)
    except msgspec.DecodeError as error:
        raise invalid(param, f"`{param}` is invalid: {error}") from None


def type_of(raw: Raw, param: str) -> str | None:
    return read(raw, _Typed, param).type


def missing(param: str) -> ApiError:
    return ApiError(400, f"`{param}` is required.", code="missing_required_parameter", param=param)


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
    unknown = set(fields).difference(*known)
    return {name: raw for name, raw in fields.items() if name in unknown}
