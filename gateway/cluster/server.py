"""What the leader decides for every gateway, itself included. A gateway with no leader runs one alone."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from cachetools import TTLCache

from gateway.cluster import messages as m
from gateway.cluster.budgets import Budgets
from gateway.cluster.client import Send
from gateway.cluster.gpu_time import GpuTime, TimedCall
from gateway.cluster.placer import Placement, Placer
from gateway.conversation.prefix_keys import TextEnds
from gateway.protocol.errors import ApiError, internal_error
from gateway.schedule.request import GpuShare, Outcome, SchedulingRequest
from gateway.schedule.spans import Span
from gateway.state.conversations import ConversationIndex
from gateway.tasks import TaskSet
from gateway.tenants.limits import Limiter, Reservation

log = logging.getLogger(__name__)

# A summary that has not been stored by then may be tried again.
SUMMARY_RETRY_S = 60.0


@dataclass(slots=True, eq=False)
class Session:
    """One gateway, and what it has open, by number."""

    send: Send
    is_remote: bool = True
    # The latest that it sent, if it is remote.
    introduction: m.Join | None = None
    placements: dict[int, Placement] = field(default_factory=dict)
    timed_calls: dict[int, TimedCall] = field(default_factory=dict)
    # None while a slot is being decided.
    slots: dict[int, Reservation | None] = field(default_factory=dict)
    # The key of each identified call's history.
    histories: dict[int, bytes] = field(default_factory=dict)
    syncs: list[asyncio.Future[None]] = field(default_factory=list)


class ClusterServer:
    def __init__(
        self,
        new_placer: Callable[[], Placer],
        limiter: Limiter,
        index: ConversationIndex,
        ends: TextEnds,
        gpu_time: GpuTime,
        budgets: Budgets,
    ) -> None:
        self._new_placer, self.limiter, self._index, self._ends = new_placer, limiter, index, ends
        self.placer, self.tasks, self._gpu_time, self._budgets = new_placer(), TaskSet(), gpu_time, budgets
        self.sessions: set[Session] = set()
        self.on_introduction: Callable[[m.Join], None] = lambda _: None
        self._summaries: TTLCache[bytes, bool] = TTLCache(10_000, SUMMARY_RETRY_S)
        self._warming: dict[str, Session] = {}
        self._held: list[tuple[Session, int, m.Message]] | None = None

    def hold(self) -> None:
        """Hear only of what is already running, until `release`."""
        self._held = self._held or []

    def release(self) -> None:
        held, self._held = self._held or [], None
        for each in held:
            self.hear(*each)

    def drop(self, session: Session) -> None:
        """Its calls end with it. Claims stay, since their conversations can come back through another."""
        self.sessions.discard(session)
        session.send = lambda *_: None
        # Those that wait go first, or they would be given the room of those that run.
        for placement in sorted(session.placements.values(), key=lambda each: bool(each.ticket.lease)):
            self.placer.end(placement, Outcome())
        for number in list(session.timed_calls):
            self._charge(session, number)
        for slot in filter(None, session.slots.values()):
            slot.close(slot.prefill_tokens, time.monotonic())
        for sync in session.syncs:
            sync.set_result(None)
        for each in (session.placements, session.slots, session.histories, session.syncs):
            each.clear()

    def reset(self) -> None:
        """Another gateway decides from now on."""
        self.placer.stop()
        self.placer = self._new_placer()
        for session in list(self.sessions):
            session.placements.clear()
            self.drop(session)

    def hear(self, session: Session, number: int, message: m.Message) -> None:
        if session not in self.sessions:
            return
        if self._held is not None and not _is_under_way(message):
            self._held.append((session, number, message))
            return
        try:
            if answer := self._answer(session, number, message):
                session.send(number, answer)
        except Exception as fault:
            session.send(number, _refusal(fault))

    async def identify(self, asked: m.Identify, asker: Session | None = None) -> m.Identified:
        keys, tree = asked.prefix_keys, self._index.tree
        if len(self.sessions) > 1 and keys.predecessors and not tree.has_reply(keys):
            # A quick client can be here before the gateway that answered it has said so.
            busy = [each for each in self.sessions if each.histories and each is not asker]
            likely = [each for each in busy if keys.predecessors[0] in each.histories.values()]
            await self.sync(likely if likely or tree.can_continue(keys) else busy)
        return m.Identified(await self._index.locate(keys, asked.session, asked.asked_alike))

    def _answer(self, session: Session, number: int, message: m.Message) -> m.Message | None:
        now_s, scheduler = time.monotonic(), self.placer.scheduler
        placement = session.placements.get(number)
        match message:
            case m.Place() if placement:
                self.placer.look_again(placement, message.replicas)
            case m.Place():
                tell = partial(self._tell_placement, session, number, message.request)
                session.placements[number] = self.placer.place(message, tell)
            case m.Prefilled() if placement:
                self.placer.prefilled(placement)
                if timed := session.timed_calls.get(number):
                    self._gpu_time.prefilled(timed)
            case m.End():
                self._end(session, number, message)
            case m.Identify():
                session.histories[number] = message.prefix_keys.request
                self._later(session, number, self.identify(message, session))
            case m.Keep():
                self._index.adopt(message.kept)
            case m.Timed():
                span = Span(now_s - message.ages_s[0], now_s - message.ages_s[1])
                scheduler.costs[message.replica].observe(*message.tokens, span, message.other_calls)
            case m.Running():
                session.placements[number] = resumed = self.placer.resume(message)
                prefill_s = resumed.ticket.lease.queued_s if resumed.ticket.lease else 0.0
                session.timed_calls[number] = self._gpu_time.start(
                    message.request, message.replica, prefill_s
                )
            case m.Warming(request, replica):
                session.timed_calls[number] = self._gpu_time.start(request, replica, math.inf)
            case m.Admit(tenant, held_tokens) if held_tokens is not None:
                session.slots[number] = self.limiter.resume(tenant, held_tokens, now_s)
            case m.Admit():
                return self._admit(session, number, message.tenant)
            case m.Reserve():
                if slot := session.slots.get(message.slot):
                    slot.reserve(message.cost, now_s)
                return m.Reserved(slot.reserved_tokens if slot else 0)
            case m.Sync() if session.syncs:
                session.syncs.pop(0).set_result(None)
            case m.Join():
                session.introduction = message
                self.on_introduction(message)
            case m.FindTrace():
                self._later(session, number, self._find_trace(message.response))
            case m.FindEnds():
                return m.Found(ends=self._ends.exchange(message.blocks, message.end))
            case m.FindLoads():
                return m.Found(loads=self.placer.loads(message.replicas))
            case m.MaySummarise(key):
                if is_first := key not in self._summaries:
                    self._summaries[key] = True
                return m.Permission(is_first)
            case m.MayWarm():
                return self._may_warm(session, message)
            case m.Learned() | m.Forced() | m.Quarantined() | m.Spent():
                # The sender too: if two gateways learn at once, all must end with the same value.
                for each in self.sessions:
                    each.send(0, message)
        return None

    def _tell_placement(
        self, session: Session, number: int, request: SchedulingRequest, message: m.Message
    ) -> None:
        if isinstance(message, m.Placed):
            session.timed_calls[number] = self._gpu_time.start(request, message.replica, message.prefill_s)
        if isinstance(message, m.Placed) and request.call:
            if call_node := self._index.tree.node(request.call):
                call_node.replica, call_node.prompt_tokens = message.replica, request.prompt_tokens
            if warming := self._warming.pop(message.replica, None):
                warming.send(0, m.GiveWay(message.replica))
        session.send(number, message)

    def _end(self, session: Session, number: int, end: m.End) -> None:
        session.histories.pop(number, None)
        share = self._charge(session, number, end.prompt_counts)
        if end.has_run:
            session.send(number, m.Charged(share))
        if placement := session.placements.pop(number, None):
            self.placer.end(placement, end.outcome or Outcome())
        if slot := session.slots.pop(number, None):
            slot.close(end.used_tokens, time.monotonic(), end.output_tokens)
        if end.failed_call and (call_node := self._index.tree.node(end.failed_call)):
            call_node.open = False

    def _charge(
        self, session: Session, number: int, counts: tuple[int, int] | None = None
    ) -> GpuShare | None:
        if not (timed := session.timed_calls.pop(number, None)):
            return None
        share = self._gpu_time.end(timed, counts)
        self._budgets.charge(timed.tenant, gpu_s=share.prefill_s + share.decode_s)
        return share

    def _admit(self, session: Session, number: int, tenant: str) -> m.Permission | None:
        """The client's last call may have just ended at another gateway, freeing a slot or using a budget."""

        def holders() -> list[Session]:
            others = (each for each in self.sessions if each.is_remote and each is not session)
            return [s for s in others if any(slot and slot.tenant == tenant for slot in s.slots.values())]

        def decide() -> m.Permission:
            self._budgets.check(tenant)
            session.slots[number] = self.limiter.admit(tenant, time.monotonic())
            return m.Permission()

        async def decide_after_sync() -> m.Permission:
            await self.sync(holders())
            return decide() if number in session.slots else m.Permission()

        if not (self._budgets.has_any(tenant) and holders()):
            try:
                return decide()
            except ApiError:
                if not holders():
                    raise
        session.slots[number] = None
        self._later(session, number, decide_after_sync())
        return None

    def _may_warm(self, session: Session, asked: m.MayWarm) -> m.Permission:
        if (call_node := self._index.tree.node(asked.call)) and not call_node.open:
            return m.Permission(False)
        if is_idle := self.placer.scheduler.is_idle(asked.replica):
            self._warming[asked.replica] = session
        return m.Permission(is_idle, is_final=is_idle)

    async def _find_trace(self, response: bytes) -> m.Found:
        await self.sync(each for each in self.sessions if each.histories)
        return m.Found(await self._index.trace_under(response))

    async def sync(self, sessions: Iterable[Session]) -> None:
        """Hear all that these gateways have done so far. One that is silent is soon dropped."""
        echoes = []
        for session in sessions:
            if session.is_remote and session in self.sessions:
                echoes.append(asyncio.get_running_loop().create_future())
                session.syncs.append(echoes[-1])
                session.send(0, m.Sync())
        if echoes:
            await asyncio.wait(echoes)

    def _later(self, session: Session, number: int, work: Coroutine[Any, Any, m.Message]) -> None:
        async def answer() -> None:
            try:
                message = await work
            except Exception as fault:
                message = _refusal(fault)
            session.send(number, message)

        self.tasks.start(answer())


def _is_under_way(message: m.Message) -> bool:
    is_held = isinstance(message, m.Admit) and message.held_tokens is not None
    return is_held or isinstance(message, m.Running | m.Keep | m.Sync | m.Spent)


def _refusal(fault: Exception) -> m.Refused:
    if not isinstance(fault, ApiError):
        log.error("a decision failed", exc_info=fault)
        fault = internal_error()
    return m.Refused(fault.status, fault.message, fault.code, dict(fault.headers))
