"""Hold a conversation's first call against the tenant's others: to learn what differs, and to explain it."""

from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from gateway.conversation.prefix_keys import link
from gateway.misses.first_calls import LONG_CHARS, Front, HeadDifference, differing_values, head_difference
from gateway.misses.places import Texts
from gateway.pipeline.call import Call
from gateway.pipeline.identify import prepared
from gateway.prompt.repair.lessons import HINT, Lessons, Vote
from gateway.prompt.repair.scan import Terms
from gateway.prompt.transcript import Transcript
from gateway.state.recent_heads import RecentHeads


@dataclass(frozen=True, slots=True)
class FirstCall:
    _recent: RecentHeads
    _call: Call
    _scope: bytes
    front: Front
    # It is like the latest such head, or else repeats a recent one exactly.
    _earlier: Front | None
    _repeats: bool

    @classmethod
    async def of(cls, recent: RecentHeads, call: Call, transcript: Transcript) -> "FirstCall | None":
        """None if its head is too short to matter."""
        head, seed, scan = transcript.head, transcript.prefix_keys.seed, transcript.scan
        opening = transcript.opening if len(transcript.history) == 1 else ()
        written, key = head.raw_messages or opening, transcript.prefix_keys.head
        if sum(map(len, written)) + len(head.raw_tools or b"") < LONG_CHARS:
            return None
        if not head.raw_messages and written:
            scan = await prepared(call.request, partial(call.model.reader.scan, seed, written, Terms()))
            key += transcript.history[0].spelling
        # Calls with other parameters, such as a salt, share no cache.
        scope = link(seed, b"".join([transcript.model.encode(), *head.parameters.values()]))
        front = Front(Texts(written, written, head.raw_tools, ()), scan, head.tools)
        repeats = recent.repeats(key)
        return cls(recent, call, scope, front, None if repeats else recent.most_like(scope, front), repeats)

    async def votes(self, lessons: Lessons) -> list[Vote]:
        if self._earlier and self.front.scan.values:
            return await prepared(self._call.request, partial(differing_values, self._earlier, self.front))
        # A head that comes again is cached as it is.
        known = lessons.about("differing", self.front.scan.shape) if self._repeats else {}
        anchors = (value.anchor for value in self.front.scan.values if value.anchor in known)
        return [Vote("differing", anchor, -HINT // 2) for anchor in anchors if known[anchor].score > 0]

    async def difference(self, sent: Transcript) -> HeadDifference | None:
        """`sent` is the transcript after its repairs."""
        if self._repeats:
            return None
        texts, head = self.front.texts, sent.head
        messages = head.messages or sent.history[: len(texts.head)]
        # A Raw is a view that would keep its whole request alive.
        written, lead = (
            [raw.copy() for raw in raws]
            for raws in (texts.head, head.raw_messages or sent.raw_history[: len(texts.head)])
        )
        tools = head.raw_tools and head.raw_tools.copy()
        front = Front(
            Texts(written, lead, tools, ()), self.front.scan, head.tools, sum(m.tokens for m in messages)
        )
        self._recent.keep(self._scope, front)
        is_known = self._recent.repeats((self._scope, *(m.spelling for m in messages), *front.tool_marks))
        if is_known or not self._earlier:
            return None
        front = replace(front, texts=front.texts._replace(written_tools=texts.tools))
        return await prepared(self._call.request, partial(head_difference, self._earlier, front))
