"""Check JSON against an SDK's request types, as strictly as its provider does: no field may be unknown."""

from collections.abc import Iterable
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Required, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_typeddict


class Mismatch(Exception):
    pass


@cache
def _fields(kind):
    required = get_type_hints(kind, include_extras=True)
    return get_type_hints(kind), {name for name, hint in required.items() if get_origin(hint) is Required}


def check(value, kind, path="body"):
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        faults = []
        for member in arguments:
            try:
                return check(value, member, path)
            except Mismatch as fault:
                faults.append(str(fault))
        raise Mismatch(max(faults, key=lambda fault: (fault.split(":")[0].count("."), ".type:" not in fault)))
    if is_typeddict(kind) and isinstance(value, dict):
        hints, required = _fields(kind)
        for name in sorted(required - value.keys()):
            raise Mismatch(f"{path}: {name} is required")
        for name, item in value.items():
            if name not in hints:
                raise Mismatch(f"{path}.{name}: extra inputs are not permitted")
            check(item, hints[name], f"{path}.{name}")
    elif origin is dict and isinstance(value, dict):
        for name, item in value.items():
            check(item, arguments[1], f"{path}.{name}")
    elif isinstance(value, list) and _is_sequence(origin):
        for index, item in enumerate(value):
            check(item, arguments[0], f"{path}.{index}")
    elif not _is_plain(value, kind):
        raise Mismatch(f"{path}: {value!r:.60} is not {kind!r:.60}")
    return None


def _is_sequence(origin):
    return isinstance(origin, type) and issubclass(origin, Iterable) and origin is not dict


def _is_plain(value, kind):
    if get_origin(kind) is Literal:
        return any(value == choice and type(value) is type(choice) for choice in get_args(kind))
    if kind is float:
        return type(value) in (int, float)
    return kind in (Any, object) or (kind in (str, int, bool, NoneType) and type(value) is kind)
