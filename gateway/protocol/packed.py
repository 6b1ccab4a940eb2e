"""Values that the gateway has packed for the store."""

from typing import TypeVar

import msgspec

T = TypeVar("T")


def unpacked(packed: bytes, kind: type[T]) -> T | None:
    """None for another version or a damaged value, which then costs a miss and fails no call."""
    try:
        return msgspec.msgpack.decode(packed, type=kind)
    # SQLite lets a column of bytes hold text or a number.
    except (ValueError, TypeError):
        return None
