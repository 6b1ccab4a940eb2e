"""JSON as clients really write it."""

import re
from typing import Any

import msgspec

# An escaped backslash and a whole pair are matched first, so that only a lone half reaches the group.
_SURROGATES = re.compile(
    rb"\\(?:\\|u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|(u[dD][89a-fA-F][0-9a-fA-F]{2}))"
)


def mend_surrogates(text: bytes) -> bytes:
    """Replace each lone surrogate escape, left by a client that cut a string inside an emoji, by U+FFFD."""
    return _SURROGATES.sub(lambda match: rb"\ufffd" if match[1] else match[0], text)


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


_decode_values = msgspec.json.Decoder(float_hook=_number).decode


def canonical(value: Any) -> str:
    """One spelling for equal values, spaced as chat templates write JSON."""
    return msgspec.json.format(msgspec.json.encode(value, order="sorted"), indent=0).decode()


def respell(text: str | msgspec.Raw) -> str:
    """The canonical spelling of JSON text. Text that is not JSON is its own."""
    try:
        return canonical(_decode_values(text))
    except (msgspec.DecodeError, RecursionError):
        return text if isinstance(text, str) else bytes(text).decode()
