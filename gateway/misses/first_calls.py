"""Compare a new conversation's head with a like one: what they share, and where they first differ."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Raw, Struct

from gateway.misses.changes import Change, first_difference
from gateway.misses.comparison import Miss
from gateway.misses.places import Texts, place_of
from gateway.prompt.repair.lessons import HINT, MAX_VOTES, Vote
from gateway.prompt.repair.scan import Scan, sentences_in, without
from gateway.prompt.repair.splice import joined_with_effort, shared_chars, shared_end_chars
from gateway.prompt.repair.values import HIDDEN
from gateway.prompt.repair.watch import id_chars
from gateway.prompt.tools import ToolSet
from gateway.protocol.places import Place

# Less shared text than this is worth neither a repair nor an operator's attention.
LONG_CHARS = 256
_MIN_LOST_TOKENS = 64


class Front(Struct, frozen=True):
    """How a first call's prompt begins. Where it has no system prompt, its first message stands for one."""

    texts: Texts
    scan: Scan
    tools: ToolSet | None
    # Of the messages as they were sent.
    text_tokens: int = 0

    @property
    def size_bytes(self) -> int:
        raws = [*self.texts.written_head, *self.texts.head, self.texts.tools or Raw()]
        return 1000 + self.scan.size_bytes + sum(map(len, raws))

    @property
    def tool_marks(self) -> Sequence[bytes]:
        return self.tools.marks if self.tools else ()


class HeadDifference(NamedTuple):
    place: Place
    # In the gateway's count: what two prompts share before it, and in all.
    before_tokens: int
    shared_tokens: int

    def miss(self, cached_tokens: int, scale: float, block_tokens: int) -> Miss | None:
        """`scale` is the engine's tokens for each of the gateway's."""
        had_tokens = max(cached_tokens, scale * self.before_tokens)
        lost_tokens = int(scale * self.shared_tokens - had_tokens) // block_tokens * block_tokens
        # The engine may have had this very head after all.
        is_lost = (
            lost_tokens >= _MIN_LOST_TOKENS and 2 * lost_tokens >= self.shared_tokens - self.before_tokens
        )
        return Miss(Change("head_differs"), lost_tokens) if is_lost else None


def differing_values(earlier: Front, front: Front) -> list[Vote]:
    """A vote for each value that alone differs ahead of a long shared text."""
    old, new = (
        without(_text(f.texts.written_head), f.scan.values, f.scan.declared) for f in (earlier, front)
    )
    shared = shared_chars(old, new)
    has_same_tools = front.tools and earlier.tools and front.tools.digest == earlier.tools.digest
    end = shared + (front.tools.chars if front.tools and has_same_tools and old == new else 0)
    before = {value.anchor: value.reading.digest for value in earlier.scan.values}
    votes, at = list[Vote](), -1
    for start in sorted(
        [*(each.start for each in front.scan.declared), *(v.start for v in front.scan.values)]
    ):
        at = new.find(HIDDEN, at + 1)
        if at >= shared or end - at < LONG_CHARS or len(votes) == MAX_VOTES:
            break
        value = next((value for value in front.scan.values if value.start == start), None)
        if value and before.get(value.anchor, value.reading.digest) != value.reading.digest:
            # A few variants of a prompt can differ in a number, and each is cached as it is.
            weight = HINT if value.reading.is_opaque else HINT // 2
            votes.append(Vote("differing", value.anchor, weight, id_chars(value)))
    return votes


def head_difference(earlier: Front, front: Front) -> HeadDifference | None:
    """None unless the two share most of their head."""
    old, new = _text(earlier.texts.head), _text(front.texts.head)
    tokens_per_char = front.text_tokens / max(1, len(new))
    tools = front.tools
    tokens_per_tool = tools.tokens / len(tools.marks) if tools else 0
    shared_tools = len(set(tools.meanings) & set(earlier.tools.meanings)) if tools and earlier.tools else 0
    before_chars = shared_chars(old, new)
    shared_tokens = tokens_per_char * (before_chars + _shared_after(old[before_chars:], new[before_chars:]))
    shared_tokens += tokens_per_tool * shared_tools
    if 2 * shared_tokens < front.text_tokens + (tools.tokens if tools else 0):
        return None
    if old != new:
        index = first_difference(*([_text([raw]) for raw in f.texts.head] for f in (earlier, front)))
        change = Change("head_differs", part="head", item=min(index, len(front.texts.head) - 1))
        before_tokens = tokens_per_char * before_chars
    elif earlier.tool_marks != front.tool_marks and tools:
        index = min(first_difference(earlier.tool_marks, front.tool_marks), len(tools.marks) - 1)
        change = Change("head_differs", part="tools", item=index)
        before_tokens = front.text_tokens + tokens_per_tool * index
    else:
        return None
    return HeadDifference(
        place_of(change, earlier.texts, front.texts), round(before_tokens), round(shared_tokens)
    )


def _shared_after(old: str, new: str) -> int:
    """Their common end, and the sentences ahead of it that both have."""
    end_chars = shared_end_chars(old, new)
    known = set(sentences_in(old[: len(old) - end_chars]))
    return end_chars + sum(
        len(each) + 1 for each in sentences_in(new[: len(new) - end_chars]) if each in known
    )


def _text(messages: Sequence[Raw]) -> str:
    return joined_with_effort(messages).text
