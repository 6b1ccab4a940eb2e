"""What earlier calls have taught about a head or a history, and how it is filed."""

import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from gateway.conversation.prefix_keys import link
from gateway.prompt.fingerprint import PromptFingerprint
from gateway.prompt.policy import Policy
from gateway.prompt.repair.stabilise import Shared, Stable, has_new_stamps, has_new_tools
from gateway.prompt.transcript import Transcript
from gateway.prompt.window.summary import Written
from gateway.protocol.packed import unpacked
from gateway.state.facts import Facts
from gateway.tasks import TaskSet


class LearnedRepairs:
    def __init__(self, facts: Facts, tasks: TaskSet, tell: Callable[[bytes, bytes | None], None]) -> None:
        """`tell` is for the other gateways, which `hear` it."""
        self._facts, self._tasks, self._tell = facts, tasks, tell

    async def shared(self, transcript: Transcript, previous: PromptFingerprint | None) -> Shared:
        """Only what this call may adopt is looked up."""
        order = await self._facts.get(_tools_key(transcript)) if has_new_tools(transcript, previous) else None
        if not has_new_stamps(transcript, previous):
            return Shared(order)
        clocks = await self._facts.get(_clocks_key(transcript))
        return Shared(order, (clocks and unpacked(clocks, frozenset[bytes])) or frozenset())

    def learn(self, tenant: str, transcript: Transcript, shared: Shared, stable: Stable) -> None:
        """Pass on what one conversation has shown to the new ones with its head."""
        watch = stable.watch
        if watch and shared.clocks is not None and (watch.proven or watch.withdrawn):
            clocks = (shared.clocks | watch.proven) - watch.withdrawn
            self._share(tenant, _clocks_key(transcript), msgspec.msgpack.encode(sorted(clocks)))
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


def _clocks_key(transcript: Transcript) -> bytes:
    return link(transcript.prefix_keys.seed, b"clocks" + transcript.instructions.skeleton)
