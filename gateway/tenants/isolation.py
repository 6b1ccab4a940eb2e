"""Keep tenants apart in the engine's caches, so that they can neither share nor time each other's."""

import hmac
import re
from collections.abc import Mapping, Sequence
from operator import is_not

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from gateway.config.keys import Caller
from gateway.protocol.errors import invalid
from gateway.protocol.jsontext import NULL, decode_fields
from gateway.protocol.passthrough import Passthrough
from gateway.protocol.reading import read
from gateway.protocol.request import Request

# A length that no common hash or id has, so a keyless client's own values hardly ever look scoped.
_SCOPED_CHARS = 44
_LOOKS_SCOPED = re.compile(f"[0-9a-f]{{{_SCOPED_CHARS}}}")
# The key in each of its JSON spellings. Inside a string its last quote would be escaped.
_UUID_KEY = re.compile(rb'"(?:u|\\u0075)(?:u|\\u0075)(?:i|\\u0069)(?:d|\\u0064)"')

_decode_parts = msgspec.json.Decoder(list[dict[str, Raw]]).decode


def cache_salt(secret: bytes, caller: Caller, own_salt: str | None = None) -> str | None:
    """The salt to send. Without keys and until a `forget`, it is the client's own if that is no tenant's."""
    return _scoped(secret, caller, "salt", own_salt) if _needs_scope(caller, own_salt) else own_salt


def scope_uuids(secret: bytes, caller: Caller, messages: Sequence[Raw]) -> list[Raw]:
    """A content part's `uuid` keys vLLM's media cache, which no salt reaches."""
    return [_scope_message(secret, caller, raw) if _UUID_KEY.search(raw) else raw for raw in messages]


def isolate(request: Request, secret: bytes, caller: Caller) -> Request:
    """The request with both applied. Every byte that needs no change stays as it was."""
    changes, messages = _salt_change(request.fields, secret, caller), request.messages
    if messages and _UUID_KEY.search(request.fields["messages"]):
        messages = scope_uuids(secret, caller, messages)
        if any(map(is_not, messages, request.messages)):
            changes["messages"] = _raw(messages)
    return replace(request, fields={**request.fields, **changes}, messages=messages) if changes else request


def isolate_passthrough(request: Passthrough, secret: bytes, caller: Caller) -> Mapping[str, Raw]:
    """Its fields with both applied. Content parts lie at many depths, in inputs, queries and documents."""

    def scoped(value: object) -> object:
        if isinstance(value, list):
            return list(map(scoped, value))
        if not isinstance(value, dict):
            return value
        if (uuid := value.get("uuid")) is not None and _needs_scope(caller, str(uuid)):
            value["uuid"] = _scoped(secret, caller, "uuid", str(uuid))
        return {name: scoped(each) for name, each in value.items()}

    changes = {} if request.task == "tokenize" else _salt_change(request.fields, secret, caller)
    for name, raw in request.fields.items():
        if _UUID_KEY.search(raw):
            changes[name] = _raw(scoped(read(raw, object, name)))
    return {**request.fields, **changes}


def _salt_change(fields: Mapping[str, Raw], secret: bytes, caller: Caller) -> dict[str, Raw]:
    try:
        own_salt = msgspec.json.decode(fields.get("cache_salt", NULL), type=str | None)
    except msgspec.DecodeError:
        raise invalid("cache_salt", "`cache_salt` must be a string.") from None
    salt = cache_salt(secret, caller, own_salt)
    return {} if salt == own_salt else {"cache_salt": _raw(salt)}


def _scope_message(secret: bytes, caller: Caller, raw: Raw) -> Raw:
    try:
        message = decode_fields(raw)
        parts = _decode_parts(message.get("content", b"[]"))
    except msgspec.ValidationError:
        return raw  # It has no parts, or is refused when it is read.
    changed = False
    for part in parts:
        if (spelled := part.get("uuid", NULL)) != NULL:
            # vLLM takes a value of any type.
            is_text = bytes(spelled).startswith(b'"')
            uuid = msgspec.json.decode(spelled) if is_text else bytes(spelled).decode()
            if _needs_scope(caller, uuid):
                part["uuid"], changed = _raw(_scoped(secret, caller, "uuid", uuid)), True
    return _raw({**message, "content": parts}) if changed else raw


def _needs_scope(caller: Caller, value: str | None) -> bool:
    return caller.keyed or bool(caller.nonce or (value and _LOOKS_SCOPED.fullmatch(value)))


def _scoped(secret: bytes, caller: Caller, purpose: str, value: str | None) -> str:
    tenant = caller.tenant if caller.keyed else None
    scoped = msgspec.json.encode((purpose, tenant, value)) + caller.nonce
    return hmac.digest(secret, scoped, "sha256").hex()[:_SCOPED_CHARS]


def _raw(value: object) -> Raw:
    return Raw(msgspec.json.encode(value))
