"""Names and text from clients, as they may stand in a header, a log line or the ledger."""

import re

from xxhash import xxh3_64_hexdigest

_PLAIN = re.compile(r"[\w.:-]{1,128}", re.ASCII)


def safe_name(name: str) -> str:
    return name if _PLAIN.fullmatch(name) else xxh3_64_hexdigest(name.encode(errors="replace"))


def printable(text: str) -> str:
    """With control, format and line-breaking characters spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
