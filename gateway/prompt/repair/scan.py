"""Read a run of messages for what may move: values, what is declared volatile, and the billing header."""

import re
from collections.abc import Collection, Iterator, Sequence
from heapq import nsmallest
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_128_digest, xxh32_intdigest

from gateway.prompt.repair.splice import Joined
from gateway.prompt.repair.values import HIDDEN, Value, hidden, values_at_each_end

_BILLING_NAME = "x-anthropic-billing-header:"
# Fields are parted by a space. Text that follows the last one without a space is the client's own.
_BILLING = re.compile(
    rf"^{_BILLING_NAME} ?(?:(?<=[: ])[\w-]+=[^;\s]*+(?:;(?: (?=[\w-]+=))?|$))+", re.MULTILINE
)
_VOLATILE = re.compile(r"<volatile>((?:[^<]++|<(?!/?volatile>))*+)</volatile>")
_SENTENCE = re.compile(r"[^\n.!?。]{8,}")
# How much is read at each end of a head, and of a question.
_HEAD_CHARS, _QUESTION_CHARS = 2**17, 2**11
_MIN_SENTENCE_CHARS, _LABELLED_CHARS, _MARKED_CHARS = 24, 80, 128
_MAX_SENTENCES, _LANDMARKS = 256, 16


class Declared(NamedTuple):
    start: int
    end: int
    # Of the text without its tags. None for the billing header, which is removed.
    inner: tuple[int, int] | None


class PromptShape(Struct, frozen=True):
    """Hashes of a prompt's sentences, by which it is known although some of its lines differ."""

    sentences: frozenset[int] = frozenset()
    # A sample of them, which is the same for the same sentences.
    landmarks: tuple[int, ...] = ()

    def has(self, landmarks: Collection[int]) -> bool:
        needed = 2 if len(landmarks) > _LANDMARKS // 2 else min(1, len(landmarks))
        return len(self.sentences.intersection(landmarks)) >= needed


class Scan(Struct, frozen=True):
    """It holds no text. Places are in the messages' joined text."""

    chars: int
    values: Sequence[Value]
    declared: Sequence[Declared]
    # The values' readings, packed.
    readings: bytes
    # Equal for texts that differ only in their values and in what is declared.
    skeleton: bytes
    shape: PromptShape

    @property
    def size_bytes(self) -> int:
        return 600 + 400 * (len(self.values) + len(self.declared)) + 100 * len(self.shape.sentences)


class Terms(NamedTuple):
    """How to scan. In a question, the words before a label are the user's, and nothing is declared."""

    is_head: bool = True
    # The policy's, for what is volatile.
    patterns: tuple[str, ...] = ()
    sought: frozenset[tuple[int, int]] = frozenset()


def scan(messages: Sequence[Raw], terms: Terms) -> Scan:
    joined = Joined(messages)
    declared = list(_declared(joined, terms.patterns)) if terms.is_head else []
    text = hidden(joined.text, [each[:2] for each in declared])
    values = values_at_each_end(
        text, *((_HEAD_CHARS, 2) if terms.is_head else (_QUESTION_CHARS, 1)), terms.sought
    )
    words = without(joined.text, values, declared)
    return Scan(
        len(text),
        values,
        declared,
        msgspec.msgpack.encode([value.reading for value in values]) if values else b"",
        xxh3_128_digest(words.encode()),
        _shape(words[:_HEAD_CHARS]) if terms.is_head else PromptShape(),
    )


def without(text: str, values: Sequence[Value], declared: Sequence[Declared] = ()) -> str:
    """With one character in place of each of these."""
    spans = [*((value.start, value.end) for value in values), *(each[:2] for each in declared)]
    return hidden(text, sorted(spans), keeps_length=False)


def sentences_in(text: str) -> list[str]:
    return _SENTENCE.findall(text, 0, 2 * _HEAD_CHARS)


def _shape(words: str) -> PromptShape:
    # A value's own short line says nothing of which prompt it is in. A long one may open with a name.
    marks = {
        xxh32_intdigest(sentence[-_MARKED_CHARS:].encode())
        for sentence in sentences_in(words)
        if len(sentence) >= (_LABELLED_CHARS if HIDDEN in sentence else _MIN_SENTENCE_CHARS)
    }
    sample = nsmallest(_MAX_SENTENCES, marks)
    return PromptShape(frozenset(sample), tuple(sample[:_LANDMARKS]))


def _declared(joined: Joined, patterns: Sequence[str]) -> Iterator[Declared]:
    """Of two that overlap, the first counts."""
    for part in joined.parts:
        text, at = part.text, part.start
        found = [
            Declared(*m.span(), None) for m in (_BILLING.finditer(text) if _BILLING_NAME in text else ())
        ]
        found += (Declared(*match.span(), match.span(1)) for match in _VOLATILE.finditer(text))
        for pattern in patterns:
            found += (Declared(*m.span(), m.span()) for m in re.finditer(pattern, text) if m[0])
        done = 0
        for start, end, inner in sorted(found, key=lambda each: (each.start, bool(each.inner), -each.end)):
            if start >= done:
                yield Declared(at + start, at + end, inner and (at + inner[0], at + inner[1]))
                done = end
