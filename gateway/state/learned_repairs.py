"""What earlier calls have taught about a head or a history, and how it is filed."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from cachetools import LRUCache

from gateway.conversation.prefix_keys import link
from gateway.prompt.fingerprint import PromptFingerprint
from gateway.prompt.policy import Policy
from gateway.prompt.repair.lessons import Lessons, Vote
from gateway.prompt.repair.scan import PromptShape
from gateway.prompt.repair.stabilise import Stable, has_new_tools
from gateway.prompt.transcript import Transcript
from gateway.prompt.window.summary import Written
from gateway.state.facts import Facts
from gateway.tasks import TaskSet

# Tenants whose lessons are kept decoded.
_MAX_TENANTS = 256


class LearnedRepairs:
    def __init__(self, facts: Facts, tasks: TaskSet, tell: Callable[[bytes, bytes | None], None]) -> None:
        """`tell` is for the other gateways, which `hear` it."""
        self._facts, self._tasks, self._tell = facts, tasks, tell
        # Each with the fact that it was read from. Scores change here, and are shared when a verdict does.
        self._lessons: LRUCache[bytes, tuple[bytes | None, Lessons]] = LRUCache(_MAX_TENANTS)

    async def tool_order(self, transcript: Transcript, previous: PromptFingerprint | None) -> bytes | None:
        """Only a call with new tools may adopt one."""
        return await self._facts.get(_tools_key(transcript)) if has_new_tools(transcript, previous) else None

    async def lessons(self, seed: bytes) -> Lessons:
        packed = await self._facts.get(_lessons_key(seed))
        if (kept := self._lessons.get(seed)) is None or kept[0] is not packed:
            kept = self._lessons[seed] = packed, Lessons(packed)
        return kept[1]

    async def vote(self, tenant: str, seed: bytes, votes: Sequence[Vote], shape: PromptShape) -> None:
        if votes and (lessons := await self.lessons(seed)).count(votes, shape):
            self._lessons[seed] = (packed := lessons.packed()), lessons
            self._share(tenant, _lessons_key(seed), packed)

    def share_tool_order(self, tenant: str, transcript: Transcript, stable: Stable) -> None:
        """Once one conversation has shuffled its tools, new ones with that set get one order."""
        tools = stable.transcript.head.tools
        if tools and stable.edits.tools_reordered and not self._facts.holds(key := _tools_key(transcript)):
            self._share(tenant, key, tools.order)

    async def written(
        self, transcript: Transcript, policy: Policy, previous: PromptFingerprint | None
    ) -> Written:
        if previous is None or not policy.summary_model:
            return Written()
        texts = {}
        drafts = tuple(draft for draft in previous.drafts if draft <= len(transcript.chain))
        for covered in (previous.written, *drafts):
            is_there = 0 < covered <= len(transcript.chain)
            if is_there and (text := await self._facts.get(summary_key(transcript, policy, covered))):
                with suppress(UnicodeDecodeError):
                    texts[covered] = text.decode()
        return Written(texts, previous.summarised, previous.written, drafts)

    async def keep_summary(self, tenant: str, key: bytes, text: str, began_s: float) -> None:
        await self._facts.put(tenant, key, text.encode(), began_s, first_wins=True)
        # Text goes through the store alone.
        self._tell(key, None)

    def hear(self, key: bytes, value: bytes | None) -> None:
        if value is None:
            self._facts.expect(key)
        else:
            self._facts.hold(key, value)

    def _share(self, tenant: str, key: bytes, value: bytes) -> None:
        self._facts.hold(key, value)
        self._tasks.start(self._facts.put(tenant, key, value, time.time()))
        self._tell(key, value)


def summary_key(transcript: Transcript, policy: Policy, covered: int) -> bytes:
    return link(transcript.chain[covered - 1], b"summary" + policy.digest + transcript.model.encode())


def _tools_key(transcript: Transcript) -> bytes:
    tools = transcript.head.tools
    return link(transcript.prefix_keys.seed, b"tools" + (tools.digest if tools else b""))


def _lessons_key(seed: bytes) -> bytes:
    return link(seed, b"lessons")
