"""Ids, and names and text from clients, as they may stand in a header, a log line or the ledger."""

import re
import secrets

from xxhash import xxh3_64_hexdigest

_PLAIN = re.compile(r"[\w.:-]{1,128}", re.ASCII)
# Drawn ahead, since a system call for each id would cost more than the rest of its making.
_random_hex: list[str] = []


def new_id(size_bytes: int) -> str:
    """Unguessable, in hexadecimal, and of at most 16 bytes. Call it on the event loop."""
    if not _random_hex:
        _random_hex.extend(re.findall(".{32}", secrets.token_hex(4096)))
    return _random_hex.pop()[: 2 * size_bytes]


def safe_name(name: str) -> str:
    return name if _PLAIN.fullmatch(name) else xxh3_64_hexdigest(name.encode(errors="replace"))


def printable(text: str) -> str:
    """With control, format and line-breaking characters spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
