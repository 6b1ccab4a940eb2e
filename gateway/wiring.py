"""Put the request path together, and take it apart so that nothing is lost."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from gateway.cluster.admission import Admission
from gateway.cluster.budgets import Budgets
from gateway.cluster.client import ClusterClient
from gateway.cluster.conversations import SharedIndex
from gateway.cluster.election import Election
from gateway.cluster.gpu_time import GpuTime
from gateway.cluster.guarded_placer import GuardedPlacer
from gateway.cluster.messages import Forced, Learned, Quarantined
from gateway.cluster.placer import Placer
from gateway.cluster.quotas import Quotas
from gateway.cluster.server import ClusterServer
from gateway.config.live import LiveSettings
from gateway.conversation.prefix_keys import TextEnds
from gateway.ledger.write.ledger import Ledger
from gateway.pipeline.background.idle import IdleRecorder
from gateway.pipeline.background.own_calls import OwnCalls
from gateway.pipeline.background.summaries import SummaryWriter
from gateway.pipeline.background.warming import Warmer
from gateway.pipeline.decode import Decoder
from gateway.pipeline.identify import HistoryReader
from gateway.pipeline.meter import Meter
from gateway.pipeline.record import Recorder
from gateway.pipeline.serve import Pipeline
from gateway.pipeline.shape import PromptBuilders
from gateway.schedule.quarantine import Quarantine
from gateway.schedule.scheduler import Scheduler
from gateway.state.cuts import ForcedCuts
from gateway.state.facts import Facts
from gateway.state.learned_repairs import LearnedRepairs
from gateway.state.recent_heads import RecentHeads
from gateway.state.signatures import Signatures
from gateway.state.stored_calls import StoredCalls
from gateway.store.entry import Entry
from gateway.store.executor import StoreExecutor
from gateway.store.flush_requests import FlushRequests
from gateway.store.folder import Store
from gateway.tasks import TaskSet
from gateway.telemetry.sinks import Telemetry
from gateway.tenants.limits import Limiter, charged_tokens
from gateway.upstream.client import Upstream
from gateway.upstream.fleet import Fleet
from gateway.upstream.replicas.stored_contexts import Contexts

# For rows that wait on their replica or the leader, and for learned repairs on their way to the store.
_GRACE_S = 2.0


@asynccontextmanager
async def running_pipeline(
    live: LiveSettings,
    store: Store,
    fleet: Fleet,
    admission: Admission,
    ledger: Ledger,
    background: TaskSet,
    telemetry: Telemetry,
    cluster: ClusterClient,
    listener: socket.socket | None,
    budgets: Budgets,
) -> AsyncIterator[Pipeline]:
    """`background` is for work that a shutdown may drop.

    `listener` is for the other gateways, if the store can have any.
    """

    def write(entry: Entry) -> None:
        # A client's call is charged as it frees its slot.
        if entry.kind != "client" and entry.tenant:
            budgets.charge(entry.tenant, charged_tokens(entry))
        ledger.record(entry)
        telemetry.record(entry)

    async def flush() -> bool:
        await duties.wait(_GRACE_S)
        return await budgets.flush() and await stored_calls.flush() and await asyncio.to_thread(ledger.flush)

    async def is_full(tenant: str) -> bool:
        return await facts.is_full(tenant, live.tenant(tenant).quota_bytes)

    def new_placer() -> Placer:
        scheduler = Scheduler(
            settings.max_wait_s, costs=admission.costs, max_unstreamed_wait_s=settings.max_unstreamed_wait_s
        )
        return GuardedPlacer(fleet, scheduler, quarantine, lambda key: cluster.tell(0, Quarantined(key)))

    settings = live.current
    upstream, quarantine = Upstream(settings.replica_headers, fleet), Quarantine()
    loops, duties = TaskSet(), TaskSet()
    executor, meter = StoreExecutor(store.database), Meter(admission, duties, write)
    gpu_time = GpuTime(fleet, admission.costs, lambda: live.current)
    idle = IdleRecorder(gpu_time, cluster, executor, telemetry.metrics.count_idle)
    stored_calls = StoredCalls(executor)
    conversations = SharedIndex(stored_calls, settings.tree_bytes * 25 // 32, cluster)
    text_ends = TextEnds(settings.tree_bytes // 16)
    server = ClusterServer(new_placer, Limiter(live.tenant), conversations, text_ends, gpu_time, budgets)
    live.on_change(lambda _: server.limiter.follow_limits(time.monotonic()))
    conversations.identify_here = server.identify
    facts = Facts(executor, settings.tree_bytes // 16)
    repairs = LearnedRepairs(facts, duties, lambda key, value: cluster.tell(0, Learned(key, value)))
    cuts = ForcedCuts(
        store.database, executor, duties, lambda key, depth: cluster.tell(0, Forced(key, depth))
    )
    cluster.on(Learned, lambda _, told: repairs.hear(told.key, told.value))
    cluster.on(Quarantined, lambda _, told: quarantine.refuse(told.key, time.monotonic()))
    cluster.on(Forced, lambda _, told: cuts.hold(told.key, told.depth))
    histories = HistoryReader(store.secret, cluster, fleet)
    builders = PromptBuilders(
        repairs,
        RecentHeads(settings.tree_bytes // 16),
        Signatures(settings.tree_bytes // 32),
        cuts,
        fleet,
        settings.output_reserve,
    )
    own_calls = OwnCalls(upstream, meter, admission)
    warmer = Warmer(fleet, cluster, histories, builders, conversations, own_calls, background)
    transcriber = ledger if settings.transcripts else None
    summaries = SummaryWriter(fleet, admission, cluster, repairs, own_calls, background, is_full)
    election = Election(live, store, cluster, server, stored_calls)
    flush_requests = FlushRequests(store.folder)
    async with AsyncExitStack() as stack:
        # These run from the last to the first.
        if not listener:
            stack.enter_context(flush_requests.announced())
        await stack.enter_async_context(ledger.running())
        await stack.enter_async_context(budgets.running())
        stack.callback(executor.close)
        await stack.enter_async_context(election.running(listener))
        stack.push_async_callback(upstream.close)
        stack.push_async_callback(stored_calls.flush)
        stack.push_async_callback(idle.close)
        stack.push_async_callback(loops.close)
        stack.push_async_callback(duties.close, _GRACE_S)
        stack.push_async_callback(background.close)
        loops.keep_running(partial(fleet.watch, Contexts(executor)))
        loops.keep_running(stored_calls.keep_writing)
        loops.keep_running(idle.keep_recording)
        if listener:
            loops.keep_running(cuts.keep_reading)
        else:
            loops.keep_running(partial(flush_requests.keep_answering, flush))
        yield Pipeline(
            settings,
            fleet,
            Quotas(live.tenant, cluster, budgets),
            Decoder(settings, store.secret, fleet),
            histories,
            conversations,
            builders,
            admission,
            upstream,
            Recorder(fleet, conversations, meter, duties, summaries, warmer, transcriber),
        )
