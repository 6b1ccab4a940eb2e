"""The order of a JSON value's keys, apart from the value. It holds no text, so it can be remembered."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import msgspec

from gateway.protocol.packed import unpacked


def order_of(value: Any) -> bytes:
    """Empty when no object in the value has two keys."""
    ranks: list[int] = []
    _add_ranks(value, ranks)
    return msgspec.msgpack.encode(ranks) if ranks else b""


def in_order(value: Any, order: bytes) -> Any:
    """`value` with its keys in `order`. It stays as it is unless that came from a value equal to it."""
    try:
        return _arranged(value, iter(unpacked(order, list[int]) or ())) if order else value
    except ValueError:
        return value


def _add_ranks(value: Any, found: list[int]) -> None:
    """For each object, in the sorted value's order, where its keys stand when sorted."""
    if isinstance(value, dict):
        ranks = {key: rank for rank, key in enumerate(sorted(value))}
        if len(value) > 1:
            found += (ranks[key] for key in value)
        value = [value[key] for key in ranks]
    if isinstance(value, list):
        for item in value:
            if isinstance(item, dict | list):
                _add_ranks(item, found)


def _arranged(value: Any, ranks: Iterator[int]) -> Any:
    if isinstance(value, list):
        return [_arranged(item, ranks) for item in value]
    if not isinstance(value, dict):
        return value
    keys = sorted(value)
    own_ranks = list(islice(ranks, len(keys)) if len(keys) > 1 else range(len(keys)))
    if sorted(own_ranks) != list(range(len(keys))):
        raise ValueError("the order is another value's")
    wanted = [keys[rank] for rank in own_ranks]
    children = {key: _arranged(value[key], ranks) for key in keys}
    return type(value)({key: children[key] for key in wanted})
