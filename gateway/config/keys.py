"""API keys: what they look like, and whom they name."""

import hashlib
import re
import secrets
from collections.abc import Iterable
from datetime import UTC, date, datetime, time
from typing import NamedTuple

# Lower case, because a variable such as WARMLINE_TENANTS__SEARCH__CONCURRENCY can spell no other.
_TENANT_NAME = re.compile(r"[a-z0-9][a-z0-9_.-]{0,63}")
_SUPPLIED_KEY = re.compile(r"[!-~]{16,256}")
_GENERATED_KEY = re.compile(r"wl-([0-9a-f]{12})-[0-9a-f]+")
_MAX_LABEL_CHARS = 100
_UNITS_S = {"s": 1, "h": 3600, "d": 24 * 3600}
_LAST_EXPIRY_S = datetime(9000, 1, 1, tzinfo=UTC).timestamp()


class Caller(NamedTuple):
    tenant: str
    admin: bool = False
    keyed: bool = True
    # Part of its cache salt, once the tenant has been forgotten.
    nonce: bytes = b""
    # Public, and in each of its ledger rows.
    key_id: str | None = None


# Everyone, while the gateway has no keys.
KEYLESS = Caller("default", admin=True, keyed=False)


def tenant_name(name: str) -> str:
    if not _TENANT_NAME.fullmatch(name):
        raise ValueError(
            "a tenant's name is 1 to 64 lower-case letters, digits and `_.-`, "
            "and starts with a letter or digit"
        )
    return name


def key_label(text: str) -> str:
    if not (label := text.strip()) or len(label) > _MAX_LABEL_CHARS or not label.isprintable():
        raise ValueError(f"a label is 1 to {_MAX_LABEL_CHARS} printable characters on one line")
    return label


def key_expiry_s(text: str, now_s: float) -> float:
    """From a lifetime such as `90d`, the key's last day, or a time. UTC, unless the time names a zone."""
    text = text.strip()
    try:
        if lifetime := re.fullmatch(r"([0-9]{1,9})([shd])", text):
            at_s = now_s + int(lifetime[1]) * _UNITS_S[lifetime[2]]
        elif ":" in text:
            moment = datetime.fromisoformat(text)
            at_s = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        else:
            at_s = datetime.combine(date.fromisoformat(text), time(), UTC).timestamp() + _UNITS_S["d"]
    except ValueError:
        raise ValueError(
            "an expiry is a lifetime (90d, 12h, 600s), a last day (2027-06-30) or a time (2027-06-30T18:00Z)"
        ) from None
    if at_s <= now_s:
        raise ValueError(f"the expiry {text} is not in the future")
    if at_s > _LAST_EXPIRY_S:
        raise ValueError(f"the expiry {text} is too far off; leave it out for a key that never expires")
    return at_s


def new_key() -> str:
    return f"wl-{secrets.token_hex(6)}-{secrets.token_hex(24)}"


def key_id(key_or_id: str) -> str:
    """The public part of a generated key, by which it is listed and revoked."""
    return match[1] if (match := _GENERATED_KEY.fullmatch(key_or_id)) else key_or_id


def key_digest(key: str) -> bytes:
    # A key is random, so a slow hash would add nothing but time to every call.
    return hashlib.sha256(key.encode()).digest()


def supplied_key_id(digest: bytes, secret: bytes) -> str:
    """Keyed, because a person may have chosen the key, and a plain hash would let others test guesses."""
    return hashlib.blake2b(digest, digest_size=6, key=hashlib.sha256(secret).digest()).hexdigest()


def supplied_keys(lines: Iterable[str], secret: bytes) -> dict[bytes, Caller]:
    keys = parse_keys(lines).items()
    return {digest: caller._replace(key_id=supplied_key_id(digest, secret)) for digest, caller in keys}


def parse_keys(lines: Iterable[str], unit: str = "line") -> dict[bytes, Caller]:
    """Callers by key digest, from `TENANT:KEY` and `TENANT:KEY:admin`. No error repeats a key."""
    callers: dict[bytes, Caller] = {}
    for number, line in enumerate(lines, 1):
        if not (line := re.sub(r"(^|\s)#.*", "", line).strip()):
            continue
        try:
            key, caller = _parse_key(line)
            if callers.setdefault(key_digest(key), caller) != caller:
                raise ValueError("this key is already given to another tenant or role")
        except ValueError as error:
            raise ValueError(f"{unit} {number}: {error}") from None
    return callers


def _parse_key(line: str) -> tuple[str, Caller]:
    tenant, *rest = (part.strip() for part in line.split(":"))
    if not rest or rest[1:] not in ([], ["admin"]):
        raise ValueError("write TENANT:KEY or TENANT:KEY:admin")
    if not _SUPPLIED_KEY.fullmatch(rest[0]) or set(rest[0]) & set("\"',"):
        raise ValueError("a key is 16 to 256 ASCII characters, without spaces, quotes, commas or colons")
    return rest[0], Caller(tenant_name(tenant), admin=len(rest) == 2)
