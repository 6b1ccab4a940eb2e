"""`warmline bench overhead`, from its options to its lines of text."""

import resource
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path
from platform import python_version
from statistics import median
from typing import NamedTuple

import uvloop

from bench.errors import BenchError
from bench.launcher import Server
from bench.layout import WIDTH, wrap
from bench.measure.peers import SMG
from bench.overhead.bounds import CHECKS, Bench
from bench.overhead.costs import WORKS, Cost, cost_of
from bench.overhead.database import scratch_schema
from bench.overhead.gateways import compare_gateways
from bench.overhead.ledger import time_reports
from bench.overhead.servers import LITELLM, Rig
from bench.workloads.text import Filler
from serving.hardware import cpu_name, usable_cores
from serving.progress import Progress

# The first holds 400 KB whole, and the second 4 MB, so that no router sends less than it was sent.
_CONTEXT_TOKENS, _LONG_CONTEXT_TOKENS = 131_072, 2**21
# It is tens of times slower.
_LITELLM_SHARE = 0.15
_GATEWAYS, _LEDGER = "gateways", "ledger"
_ROW = "{:<14}{:>12}{:>20}{:>12}{:>22}"


@contextmanager
def _rig(model: str) -> Iterator[Rig]:
    # Each stream takes two sockets in the router.
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with tempfile.TemporaryDirectory(prefix="warmline-overhead-") as folder:
        yield Rig(model, Path(folder))


def compare_costs(model: str, peers: Mapping[str, str], repeats: int, progress: Progress) -> str:
    """`peers` are executables by name. The routers take turns, so that noise falls on all alike."""
    for name, path in peers.items():
        if not shutil.which(path):
            raise BenchError(f"--{name}: {path} is not an executable file")
    costs, filler = defaultdict[tuple[str, str], list[Cost]](list), Filler("overhead")
    with _rig(model) as rig, ExitStack() as stack:
        with progress.step("Starting the routers"):
            engine = stack.enter_context(rig.engine(_CONTEXT_TOKENS))
            routers = [stack.enter_context(rig.gateway(engine.url))]
            routers += [stack.enter_context(rig.peer(*each, engine.url)) for each in peers.items()]
        for repeat in range(1, repeats + 1):
            for work in WORKS:
                with progress.step(f"{work.name}, run {repeat} of {repeats}") as show:
                    for server in [engine, *routers]:
                        show(server.name)
                        # The engine is run only for its latency.
                        share = _LITELLM_SHARE if server.name == LITELLM else 0.01 if server is engine else 1
                        costs[work.name, server.name].append(
                            uvloop.run(cost_of(work, server, model, filler, share))
                        )
        tables = [_table(work.name, engine, routers, costs) for work in WORKS]
        starts = [f"{each.name} {each.ready_s:.1f} s and {each.resident_mb():.0f} MB" for each in routers]
    method = (
        f"Measured on {usable_cores()} cores of {cpu_name()}, in front of a stub engine, with Python "
        f"{python_version()}, tokenizers {version('tokenizers')} and the tokenizer of {model}. Each figure "
        f"is {f'the median of {repeats} runs' if repeats > 1 else 'from one run'}. Added latency is over a "
        "direct call, one call at a time."
    )
    return "\n\n".join(
        [*tables, wrap(f"Time to be ready, and memory at the end: {'; '.join(starts)}."), wrap(method)]
    )


def _table(
    work: str, engine: Server, routers: Sequence[Server], costs: Mapping[tuple[str, str], list[Cost]]
) -> str:
    def cpu_us(name: str) -> list[float]:
        return sorted(cost.cpu_s * 1e6 for cost in costs.get((work, name), ()))

    def latency_ms(name: str) -> float | None:
        known = [cost.latency_s for cost in costs[work, name] if cost.latency_s]
        return 1000 * median(known) if known else None

    lines, direct_ms = (
        [_ROW.format(work, "CPU µs", "Range", "Over smg", "Added latency, ms"), "-" * WIDTH],
        latency_ms(engine.name),
    )
    for router in routers:
        own, own_ms = cpu_us(router.name), latency_ms(router.name)
        ratio = f"{median(own) / median(smg):.2f}" if (smg := cpu_us(SMG)) and median(smg) else "n/a"
        added = f"{own_ms - direct_ms:z.2f}" if own_ms and direct_ms else "n/a"
        lines.append(
            _ROW.format(router.name, f"{median(own):,.0f}", f"{own[0]:,.0f} to {own[-1]:,.0f}", ratio, added)
        )
    return "\n".join(lines)


class CheckOptions(NamedTuple):
    calls: int
    repeats: int
    gateways: int
    # A PostgreSQL server's. Without one, each gateway has its own SQLite.
    database_url: str | None


def run_checks(
    model: str, names: Sequence[str], options: CheckOptions, say: Callable[[str], None], progress: Progress
) -> None:
    """Each on new gateways, with an empty store."""
    calls, repeats, gateways, database_url = options
    known = [*CHECKS, _GATEWAYS, _LEDGER]
    if unknown := [name for name in names if name not in known]:
        raise BenchError(f"--check: {unknown[0]!r} is not one of {', '.join(known)}")
    if _GATEWAYS in names and not database_url:
        raise BenchError("--check gateways needs --database-url: gateways find each other through PostgreSQL")

    async def check(name: str, gateway: Server) -> None:
        async for line in CHECKS[name](Bench(gateway, engine, model, Filler(name), calls, repeats)):
            say(line)

    with _rig(model) as rig, rig.engine(_LONG_CONTEXT_TOKENS) as engine:
        for name in names:
            if name == _GATEWAYS:
                say(compare_gateways(rig, engine, database_url, gateways, repeats, progress))
                continue
            with scratch_schema(database_url) as url:
                if name == _LEDGER:
                    say(time_reports(rig, engine, url, calls, repeats, progress))
                    continue
                with rig.gateway(engine.url, database_url=url) as gateway:
                    uvloop.run(check(name, gateway))
