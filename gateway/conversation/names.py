"""A client's name for its conversation, as it may stand in a header, a log line or the ledger."""

import re

from xxhash import xxh3_64_hexdigest

_PLAIN = re.compile(r"[\w.:-]{1,128}", re.ASCII)


def safe_name(name: str) -> str:
    return name if _PLAIN.fullmatch(name) else xxh3_64_hexdigest(name.encode(errors="replace"))
