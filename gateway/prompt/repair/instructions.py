"""The leading system messages, split into text that stays and values that may move to the closing note."""

import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from hashlib import blake2b
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from gateway.prompt.note import TAG
from gateway.prompt.repair.stamps import Stamp, find_stamps
from gateway.protocol.message import TEXT_FIELDS, Content, parse_message, with_content

_BILLING_NAME = "x-anthropic-billing-header:"
# Fields are parted by a space. Text that follows the last one without a space is the client's own.
_BILLING = re.compile(
    rf"^{_BILLING_NAME} ?(?:(?<=[: ])[\w-]+=[^;\s]*+(?:;(?: (?=[\w-]+=))?|$))+", re.MULTILINE
)
_VOLATILE = re.compile(r"<volatile>((?:[^<]++|<(?!/?volatile>))*+)</volatile>")
_PIECE_BYTES = 300


class _Slot(Struct, frozen=True):
    """A stretch of text that may move."""

    kind: Literal["time", "value"]
    written: str
    value: str
    anchor: bytes | None = None


_Piece = str | _Slot


class _TextPart(Struct):
    """One text part, or a message's whole string, without its billing header."""

    message: int
    part: int
    pieces: list[_Piece]
    billing: int


class Instructions(Struct, frozen=True):
    raw_head: list[Raw]
    texts: list[_TextPart]
    stamps: list[Stamp]
    # Equal for prompts that differ only in their stamps, volatile values and billing header.
    skeleton: bytes
    size_bytes: int

    @property
    def has_stamps(self) -> bool:
        return bool(self.stamps)


class Steadied(Struct, frozen=True):
    # None when the messages go as they came.
    raw_head: list[Raw] | None
    note_lines: list[str]
    clocks: int
    volatile: int
    billing: int


def read_instructions(raw_head: Sequence[Raw], patterns: Sequence[str]) -> Instructions:
    texts = []
    for message, raw in enumerate(raw_head):
        for index, part in enumerate(parse_message(raw).parts):
            if name := TEXT_FIELDS.get(part["type"]):
                text = part[name]
                text, billing = _BILLING.subn("", text) if _BILLING_NAME in text else (text, 0)
                texts.append(_TextPart(message, index, list(_split_declared(text, patterns)), billing))
    stamps = _split_stamps(texts)
    masked = [[piece if isinstance(piece, str) else None for piece in text.pieces] for text in texts]
    return Instructions(
        # A Raw is a view that would keep the whole request alive.
        raw_head=[raw.copy() for raw in raw_head],
        texts=texts,
        stamps=stamps,
        skeleton=blake2b(msgspec.msgpack.encode(masked), digest_size=16).digest(),
        size_bytes=_PIECE_BYTES
        + sum(map(len, raw_head))
        + sum(_size_bytes(piece) for text in texts for piece in text.pieces),
    )


def steady(instructions: Instructions, clocks: Collection[bytes], can_note: bool) -> Steadied:
    """Put a fixed pointer in place of `clocks` and each declared value, and drop the billing header."""
    moved: Counter[str] = Counter()
    note_lines: list[str] = []
    rewritten: dict[int, dict[int, str]] = {}
    for text in instructions.texts:
        moved_before = len(note_lines)
        written = []
        for piece in text.pieces:
            if isinstance(piece, str):
                written.append(piece)
            elif can_note and (piece.anchor is None or piece.anchor in clocks):
                moved[piece.kind] += 1
                # The label says nothing of what the value means: only the client's own words do.
                label = f"{piece.kind} {moved[piece.kind]}"
                written.append(f"[{label} in {TAG}]")
                note_lines.append(f"{label}: {piece.value}")
            else:
                written.append(piece.written)
        if text.billing or len(note_lines) > moved_before:
            rewritten.setdefault(text.message, {})[text.part] = "".join(written)
    return Steadied(
        raw_head=list(_rewrite(instructions.raw_head, rewritten)) if rewritten else None,
        note_lines=note_lines,
        clocks=moved["time"],
        volatile=moved["value"],
        billing=sum(text.billing for text in instructions.texts),
    )


def _split_declared(text: str, patterns: Sequence[str]) -> Iterator[_Piece]:
    """Split at what the client or the operator declared volatile. Of two that overlap, the first counts."""
    spans = [(match.start(), match.end(), match[1]) for match in _VOLATILE.finditer(text)]
    for pattern in patterns:
        spans += [(match.start(), match.end(), match[0]) for match in re.finditer(pattern, text) if match[0]]
    done = 0
    for start, end, value in sorted(spans, key=lambda span: (span[0], -span[1])):
        if start >= done:
            yield text[done:start]
            yield _Slot("value", text[start:end], value)
            done = end
    yield text[done:]


def _split_stamps(texts: Sequence[_TextPart]) -> list[Stamp]:
    """Split the texts further at their stamps. One scan covers them all, so that no two share an anchor."""
    whole = "\n".join(piece for text in texts for piece in text.pieces if isinstance(piece, str))
    stamps = find_stamps(whole)
    waiting = stamps[::-1]
    done = 0
    for text in texts:
        pieces: list[_Piece] = []
        for piece in text.pieces:
            if isinstance(piece, _Slot):
                pieces.append(piece)
                continue
            end = done + len(piece)
            while waiting and waiting[-1].start < end:
                stamp = waiting.pop()
                value = whole[stamp.start : stamp.end]
                pieces += whole[done : stamp.start], _Slot("time", value, value, stamp.anchor)
                done = stamp.end
            pieces.append(whole[done:end])
            done = end + 1
        text.pieces = pieces
    return stamps


def _rewrite(raw_head: Sequence[Raw], rewritten: dict[int, dict[int, str]]) -> Iterator[Raw]:
    for index, raw in enumerate(raw_head):
        if index not in rewritten:
            yield raw
        elif content := _content_with(raw, rewritten[index]):
            yield with_content(raw, content)


def _content_with(raw: Raw, texts: dict[int, str]) -> Content:
    """The message's content with other text in some parts, less those left blank."""
    wire = parse_message(raw)
    if isinstance(wire.content, str):
        return texts[0] if texts[0].strip() else ""
    return [
        {**part, TEXT_FIELDS[part["type"]]: texts[index]} if index in texts else part
        for index, part in enumerate(wire.parts)
        if index not in texts or texts[index].strip()
    ]


def _size_bytes(piece: _Piece) -> int:
    strings = [piece] if isinstance(piece, str) else [piece.written, piece.value]
    return _PIECE_BYTES + sum(map(sys.getsizeof, strings))
