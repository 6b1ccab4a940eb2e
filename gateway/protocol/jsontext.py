"""JSON as clients really write it."""

import re
from collections.abc import Callable, Sequence
from functools import cache
from itertools import islice
from typing import Any

import msgspec

# What msgspec raises for bytes that it cannot read.
UNREADABLE = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

NULL = msgspec.Raw(b"null")
# An object, with its values as they were written.
decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode

_HIGH, _LOW = rb"[89abAB][0-9a-fA-F]{2}", rb"[c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"\\u[dD](?:%b(?!\\u[dD]%b)|%b(?<!\\u[dD]%b.{6}))" % (_HIGH, _LOW, _LOW, _HIGH))
# Two for each of the most messages that a request may have.
_MAX_MENDED = 100_000
# Each value that is read becomes an object of some fifty times the two bytes that can spell it.
MAX_VALUES = 500_000
# Small enough that no step keeps other threads waiting.
_PIECE_BYTES = 65_536
_NOT_MARKS = bytes(set(range(256)) - set(b',[{"'))


@cache
def decoder_of(kind: Any) -> Callable[[msgspec.Raw | bytes], Any]:
    """`msgspec.json.decode` would work the type out anew on every call."""
    return msgspec.json.Decoder(kind).decode


def has_too_many_values(text: bytes | str, most: int = MAX_VALUES) -> bool:
    """Without reading any: a value follows each comma and opening bracket that is outside a string."""
    if len(text) <= 2 * most:
        return False
    data = text.encode() if isinstance(text, str) else text
    starts = range(0, len(data), _PIECE_BYTES)
    if sum(len(data[at : at + _PIECE_BYTES].translate(None, _NOT_MARKS)) for at in starts) <= most:
        return False
    values, in_string, is_escaped = 0, False, False
    for at in starts:
        piece = data[at + is_escaped : at + _PIECE_BYTES].replace(b"\\\\", b"")
        is_escaped = piece.endswith(b"\\")
        runs = piece.replace(b'\\"', b"").translate(None, _NOT_MARKS).split(b'"')
        values += sum(map(len, runs[in_string::2]))
        in_string ^= len(runs) % 2 == 0
        if values > most:
            return True
    return False


def is_whole_object(pieces: Sequence[str]) -> bool:
    """Whether the pieces of a streamed text so far are a JSON object."""
    if not pieces or pieces[-1].rstrip()[-1:] not in "}":
        return False
    try:
        decode_fields("".join(pieces))
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


def has_lone_surrogate(text: str) -> bool:
    return "\\u" in text and bool(_LONE_SURROGATE.search(text.encode().replace(b"\\\\", b"__")))


def mend_surrogates(text: bytes) -> bytes:
    """Replace each lone surrogate escape, left by a client that cut a string inside an emoji, by U+FFFD."""
    mended = bytearray(text)
    # What follows an escaped backslash is no escape.
    for match in islice(_LONE_SURROGATE.finditer(text.replace(b"\\\\", b"__")), _MAX_MENDED):
        mended[match.start() : match.end()] = rb"\ufffd"
    return bytes(mended)


def _number(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


_decode_values = msgspec.json.Decoder(float_hook=_number).decode


def canonical(value: Any) -> str:
    """One spelling for equal values, spaced as chat templates write JSON."""
    return msgspec.json.format(msgspec.json.encode(value, order="sorted"), indent=0).decode()


def respell(text: str | msgspec.Raw) -> str:
    """The canonical spelling of JSON text. Text that is not JSON, or has too many values, is its own."""
    # A body's own values were counted as it came, but not those in its strings.
    if isinstance(text, str) and has_too_many_values(text):
        return text
    try:
        return canonical(_decode_values(text))
    except (msgspec.DecodeError, RecursionError):
        return text if isinstance(text, str) else bytes(text).decode()


# Numbers stay as they were spelled.
decode_verbatim = msgspec.json.Decoder(float_hook=msgspec.Raw).decode
