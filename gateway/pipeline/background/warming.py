"""Prefill a cut prompt while its conversation pauses, on a replica that has nothing else to do."""

import asyncio
import time
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gateway.cluster.client import ClusterClient
from gateway.cluster.messages import GiveWay, MayWarm, Permission
from gateway.conversation.tree import CallNode
from gateway.misses.trace import Trace
from gateway.pipeline.backends.replica_body import tool_fields
from gateway.pipeline.background.own_calls import OwnCalls, own_entry
from gateway.pipeline.identify import HistoryReader
from gateway.pipeline.shape import ChatPromptBuilder, PromptBuilders
from gateway.prompt.window.foresight import least_growth, least_next_messages
from gateway.protocol.message import parse_message
from gateway.protocol.reply import Reply
from gateway.schedule.request import SchedulingRequest
from gateway.state.conversations import ConversationIndex
from gateway.store.entry import Entry
from gateway.tasks import TaskSet
from gateway.upstream.attempt import Attempt
from gateway.upstream.fit import is_too_long
from gateway.upstream.fleet import Fleet

# A tool that answers at once leaves no pause to use.
_PAUSE_S = 0.05
_POLL_S = 0.25
_PATIENCE_S = 120.0
# Each holds its request's body while it waits.
_MAX_WAITING_BYTES = 32 * 2**20
# Of the request, only what decides the prompt goes into the warming call.
_RENDERED = ("model", "tools", "tool_choice")


class Answered(NamedTuple):
    """A call that has just ended well."""

    entry: Entry
    call_node: CallNode
    trace: Trace
    reply: bytes


@dataclass(frozen=True, slots=True)
class Warmer:
    _fleet: Fleet
    _cluster: ClusterClient
    _histories: HistoryReader
    _builders: PromptBuilders
    _conversations: ConversationIndex
    _own: OwnCalls
    _tasks: TaskSet
    # By the call that each follows, and those that are prefilling by replica.
    _waiting: dict[str, tuple[asyncio.Task[None], int]] = field(default_factory=dict)
    _prefilling: dict[str, asyncio.Task[None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._cluster.on(GiveWay, lambda _, told: self.give_way(told.replica))

    def after(
        self, answered: Answered, builder: ChatPromptBuilder, summary: asyncio.Task[None] | None
    ) -> None:
        reply, size_bytes, node_id = answered.reply, builder.call.request.size_bytes, answered.call_node.id
        # No reply has more tokens than bytes, so most need not be counted.
        if not (
            builder.policy.warm_cuts and builder.prompt.window.is_cut_after(least_growth(reply, len(reply)))
        ):
            return
        # Another server does not tell when it is idle, and may charge for the call.
        if not self._fleet.replicas[answered.trace.cache.replica].is_vllm:
            return
        if sum(size for _, size in self._waiting.values()) + size_bytes <= _MAX_WAITING_BYTES:
            task = self._tasks.start(self._warm(answered, builder, summary))
            self._waiting[node_id] = task, size_bytes
            task.add_done_callback(lambda _: self._waiting.pop(node_id))

    def give_way(self, replica: str, parent: str | None = None) -> None:
        """A client's call stops the warming on its replica, and any that followed the call before it."""
        if task := self._prefilling.get(replica):
            task.cancel()
        if waiting := self._waiting.get(parent or ""):
            waiting[0].cancel()

    async def _warm(
        self, answered: Answered, builder: ChatPromptBuilder, summary: asyncio.Task[None] | None
    ) -> None:
        call, (of, call_node, trace, reply) = builder.call, answered
        await asyncio.sleep(_PAUSE_S)
        more = least_next_messages(builder.transcript.history, reply)
        counted = await asyncio.to_thread(call.model.counter.message, parse_message(more[0]))
        if not builder.prompt.window.is_cut_after(least_growth(reply, counted.tokens)):
            return
        # The cut will hold the summary if it is there by then.
        if summary:
            await asyncio.wait([summary])
        request = replace(call.request, messages=[*call.request.messages, *more])
        history = await self._histories.read(call.tenant, request, call.model, builder.policy)
        ahead = self._builders.for_call(replace(call, request=request), history, builder.policy)
        await ahead.shape(trace)
        replica = trace.cache.replica
        is_new = ahead.prompt.fingerprint.cut != builder.prompt.fingerprint.cut
        if (
            not is_new
            or is_too_long(ahead.prompt.tokens, call.model)
            or not await self._becomes_idle(replica, call_node.id)
        ):
            return
        fields: dict[str, object] = {
            name: request.fields[name] for name in _RENDERED if name in request.fields
        }
        fields |= (
            request.parameters | {"messages": request.messages, "max_tokens": 1} | ahead.prompt.changed_fields
        )
        fields |= tool_fields(request, ahead.prompt, self._fleet.replicas[replica])
        entry = own_entry("warm", request.model, of)
        entry.edits = str(ahead.prompt.edits)
        self._prefilling[replica] = self._waiting[call_node.id][0]
        try:
            attempt = Attempt(replica, ahead.prompt, Reply("messages"), streamed=False)
            body, timed = (
                msgspec.json.encode(fields),
                SchedulingRequest("", ahead.prompt.tokens, tenant=call.tenant),
            )
            lease = self._own.admission.enter_unplaced(timed, replica)
            if await self._own.send(entry, lease, attempt, body, call.model.counter):
                self._conversations.keep_warmed(call_node, ahead.prompt.fingerprint.cut)
        finally:
            del self._prefilling[replica]

    async def _becomes_idle(self, url: str, node_id: str) -> bool:
        """False too if the conversation has gone on through another gateway."""
        deadline_s, replica = time.monotonic() + _PATIENCE_S, self._fleet.replicas[url]
        may_warm = partial(self._cluster.ask, MayWarm(url, node_id), Permission)

        def is_free() -> bool:
            return url in self._fleet.replicas and replica.up and url not in self._prefilling

        while time.monotonic() < deadline_s:
            permission = await may_warm()
            if permission.is_given and is_free():
                # Other clients may be using it.
                await self._fleet.recheck(url, time.monotonic())
                if (await may_warm()).is_given and is_free() and not replica.busy_calls:
                    return True
            elif permission.is_final and not permission.is_given:
                break
            await asyncio.sleep(_POLL_S)
        return False
