"""Shorten JSON so that it stays valid and keeps its shape.

Values are copied as raw bytes, so every number and string that stays is spelled as the tool wrote it.
"""

from typing import Any

import msgspec
from msgspec import Raw

from gateway.prompt.window.caps import fair_level
from gateway.protocol.jsontext import decoder_of, has_too_many_values, mend_surrogates

NOTICE_KEY = "_warmline"
# Each level reads its value again, so depth is bounded.
_MAX_DEPTH = 24
# Reading more would take hundreds of megabytes. Such a result is shortened as text.
MAX_RESULT_VALUES = 2_000_000
# A value this small is not worth a marker.
_MIN_VALUE_BYTES = 60

_Value = Raw | str | list["_Value"] | dict[str, "_Value"]


def compact_json(text: str) -> bytes | None:
    """The text without its layout, if it is a JSON object, array or string."""
    data = text.removeprefix("\ufeff").encode()
    if data.lstrip()[:1] not in (b"{", b"[", b'"') or has_too_many_values(data, MAX_RESULT_VALUES):
        return None
    try:
        return msgspec.json.format(mend_surrogates(data), indent=-1)
    except (msgspec.DecodeError, RecursionError):
        return None


class JsonShortener:
    """It is asked for several sizes in a row, and reads each value only once."""

    def __init__(self, compact: bytes, notice: str) -> None:
        self._root, self._notice = Raw(compact), notice
        # By the identity of the raw value, which its parent's entry keeps alive.
        self._parts: dict[int, Any] = {}

    def shortened(self, max_bytes: int) -> str:
        value = self._shrink(self._root, max_bytes, 0)
        if isinstance(value, dict):
            value[NOTICE_KEY] = self._notice
        elif isinstance(value, list):
            value.append(self._notice)
        elif isinstance(value, str):
            value += f" [{self._notice}]"
        return msgspec.json.encode(value).decode()

    def _read(self, raw: Raw, kind: Any) -> Any:
        if id(raw) not in self._parts:
            self._parts[id(raw)] = decoder_of(kind)(raw)
        return self._parts[id(raw)]

    def _shrink(self, raw: Raw, max_bytes: int, depth: int) -> _Value:
        if len(raw) <= max(max_bytes, _MIN_VALUE_BYTES):
            return raw
        opening = memoryview(raw)[:1].tobytes()
        if opening == b'"':
            text: str = self._read(raw, str)
            half = len(text) * max_bytes // len(raw) // 2
            marker = f"[... {len(text) - 2 * half:,} characters left out ...]"
            return text[:half] + marker + text[len(text) - half :]
        if opening == b"[" and depth < _MAX_DEPTH:
            return self._shrink_array(self._read(raw, list[Raw]), max_bytes, depth + 1)
        if opening == b"{" and depth < _MAX_DEPTH:
            return self._shrink_object(self._read(raw, dict[str, Raw]), max_bytes, depth + 1)
        return f"[{len(raw):,} bytes left out]"

    def _shrink_array(self, items: list[Raw], max_bytes: int, depth: int) -> list[_Value]:
        kept: list[_Value] = []
        left_bytes = max_bytes
        for item in items:
            if len(item) >= left_bytes:
                # Whole items read best. Part of one is kept only when much room would go unused.
                if left_bytes * 2 >= max_bytes:
                    kept.append(self._shrink(item, left_bytes, depth))
                break
            kept.append(item)
            left_bytes -= len(item) + 1
        missing = len(items) - len(kept)
        return [*kept, f"[{missing:,} more items left out]"] if missing else kept

    def _shrink_object(self, members: dict[str, Raw], max_bytes: int, depth: int) -> dict[str, _Value]:
        """Keep every key that fits. Small values stay whole and large ones share the rest."""
        kept: dict[str, Raw] = {}
        key_bytes = least_value_bytes = 0
        for key, value in members.items():
            least_value_bytes += min(len(value), 4 * _MIN_VALUE_BYTES)
            if key_bytes + len(key) + least_value_bytes > max_bytes:
                break
            key_bytes += len(key) + 4
            kept[key] = value
        level = int(
            min(max_bytes, fair_level([len(value) for value in kept.values()], max(0, max_bytes - key_bytes)))
        )
        shrunk = {key: self._shrink(value, level, depth) for key, value in kept.items()}
        if missing := len(members) - len(kept):
            shrunk[f"{NOTICE_KEY}_keys"] = f"[{missing:,} more keys left out]"
        return shrunk
