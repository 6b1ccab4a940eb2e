"""What a tenant's conversations have shown about its prompts. Each votes, and new ones go by the sum."""

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from gateway.prompt.repair.scan import PromptShape
from gateway.protocol.packed import unpacked

# A value that changes within conversations, in the head or in a question; a value that differs between
# them; a block of lines that changes; and what a client writes over an old tool result.
Topic = Literal["changing", "question", "differing", "block", "placeholder"]
EAGER_TOPICS: tuple[Topic, ...] = ("block", "placeholder")

# The score from which new conversations adopt a lesson. One proof gives that much, and one hint half.
PROOF, HINT = 4, 2
_MAX_SCORE = 4 * PROOF
_MAX_LESSONS = 256
# From one call. A table of changing figures must not crowd out other lessons.
MAX_VOTES = 16


class Vote(NamedTuple):
    topic: Topic
    anchor: int
    weight: int
    # An id's length.
    chars: int = 0


class Lesson(Struct, array_like=True):
    topic: Topic
    anchor: int
    landmarks: tuple[int, ...]
    score: int = 0
    chars: int = 0

    @property
    def verdict(self) -> int:
        return 1 if self.score >= PROOF else -(self.score < 0)


LessonsByAnchor = Mapping[int, Lesson]


class Lessons:
    def __init__(self, packed: bytes | None = None) -> None:
        # The latest to get a vote is last.
        self._lessons = (packed and unpacked(packed, list[Lesson])) or []

    def packed(self) -> bytes:
        return msgspec.msgpack.encode(self._lessons)

    def about(self, topic: Topic, shape: PromptShape) -> LessonsByAnchor:
        return {
            each.anchor: each for each in self._lessons if each.topic == topic and shape.has(each.landmarks)
        }

    def count(self, votes: Iterable[Vote], shape: PromptShape) -> bool:
        """Gives whether any verdict has changed."""
        has_changed = False
        for topic, anchor, weight, chars in votes:
            lesson = self.about(topic, shape).get(anchor) or Lesson(topic, anchor, shape.landmarks)
            verdict, score = lesson.verdict, max(-_MAX_SCORE, min(lesson.score + weight, _MAX_SCORE))
            lesson.score, lesson.chars = score, chars or lesson.chars
            has_changed |= lesson.verdict != verdict
            # A new list, since a thread may be reading the old one.
            others = [each for each in self._lessons if each is not lesson]
            if len(others) >= _MAX_LESSONS:
                others.remove(min(others, key=lambda each: each.verdict > 0))
            self._lessons = [*others, lesson]
        return has_changed


def adopted(known: LessonsByAnchor) -> dict[int, int]:
    """By anchor, an id's length."""
    return {anchor: lesson.chars for anchor, lesson in known.items() if lesson.verdict > 0}
