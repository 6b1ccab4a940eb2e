"""Put the request path together, and take it apart so that nothing is lost."""

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from gateway.cluster.admission import Admission
from gateway.config.settings import Settings
from gateway.ledger.entry import Entry
from gateway.ledger.write.ledger import Ledger
from gateway.peers.link import linked
from gateway.pipeline.accounts import Accountant
from gateway.pipeline.background.own_calls import OwnCalls
from gateway.pipeline.background.summaries import SummaryWriter
from gateway.pipeline.background.warming import Warmer
from gateway.pipeline.dispatch import Dispatcher
from gateway.pipeline.meter import Meter
from gateway.pipeline.record import Recorder
from gateway.pipeline.serve import Pipeline
from gateway.pipeline.shape import PromptReader
from gateway.state.conversations import ConversationIndex
from gateway.state.cuts import ForcedCuts
from gateway.state.facts import Facts
from gateway.state.learned_repairs import LearnedRepairs
from gateway.state.stored_calls import StoredCalls
from gateway.store.executor import StoreExecutor
from gateway.store.folder import Store
from gateway.tasks import TaskSet
from gateway.tenants.limits import Limiter
from gateway.tenants.quotas import Quotas
from gateway.upstream.client import Upstream
from gateway.upstream.fleet import Fleet
from gateway.upstream.replicas.stored_contexts import Contexts

# For rows that wait on a look at their replica, and for learned repairs on their way to the store.
_GRACE_S = 2.0


@asynccontextmanager
async def running_pipeline(
    settings: Settings,
    store: Store,
    fleet: Fleet,
    admission: Admission,
    ledger: Ledger,
    background: TaskSet,
    tell: Callable[[Entry], None],
) -> AsyncIterator[Pipeline]:
    """`background` is for work that a shutdown may drop. `tell` hears of each entry that the ledger gets."""

    def write(entry: Entry) -> None:
        ledger.record(entry)
        tell(entry)

    async def is_full(tenant: str) -> bool:
        return await facts.is_full(tenant, settings.tenant(tenant).quota_bytes)

    upstream = Upstream(settings.replica_headers, fleet.replicas)
    executor, meter = StoreExecutor(store.database), Meter(admission.scheduler.costs)
    loops, duties, peers = TaskSet(), TaskSet(), admission.peers
    stored_calls = StoredCalls(executor)
    conversations = ConversationIndex(stored_calls, settings.tree_bytes * 7 // 8, peers)
    facts = Facts(executor, settings.tree_bytes // 16)
    repairs = LearnedRepairs(facts, duties, peers)
    cuts = ForcedCuts(store.database, peers)
    prompt_reader = PromptReader(settings, store.secret, repairs, cuts, peers, fleet)
    own_calls = OwnCalls(upstream, meter, write)
    warmer = Warmer(fleet, admission.scheduler, prompt_reader, conversations, own_calls, background, peers)
    accountant = Accountant(fleet, conversations, meter, duties, write)
    summaries = SummaryWriter(fleet, admission, repairs, own_calls, background, is_full)
    # All that listens to the other gateways must exist before they tell their state.
    quotas = Quotas(Limiter(settings.tenant), peers)
    async with AsyncExitStack() as stack:
        # These run from the last to the first.
        await stack.enter_async_context(ledger.running())
        await stack.enter_async_context(linked(peers, settings, store))
        stack.callback(executor.close)
        stack.push_async_callback(upstream.close)
        stack.push_async_callback(stored_calls.flush)
        stack.push_async_callback(loops.close)
        stack.push_async_callback(duties.close, _GRACE_S)
        stack.push_async_callback(background.close)
        loops.start(fleet.watch(Contexts(executor)))
        loops.start(stored_calls.keep_writing())
        yield Pipeline(
            settings,
            store.secret,
            fleet,
            quotas,
            prompt_reader,
            conversations,
            Dispatcher(fleet, upstream, admission, accountant, warmer.give_way),
            Recorder(write, accountant, summaries, warmer, ledger if settings.transcripts else None),
        )
