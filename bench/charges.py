"""Check the ledger's GPU seconds against the engine's own busy time.

One tenant reads long prompts, and another writes long answers. They run together, on gateways that have
just started, and then each alone. A tenant's share of the time alone is what it should be charged.
"""

import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import httpx
from msgspec import Struct

from bench.errors import BenchError
from bench.measure.client import CALL_LIMIT_S, bearer
from bench.measure.launched import as_target
from bench.measure.target import http_client
from bench.overhead.servers import Rig
from bench.threads import thread_pool
from bench.workloads.text import Filler, marker
from gateway.ledger.reports.table import Figure, table
from serving.launch import plan_launches
from serving.leases import Lease
from serving.meters import Meter
from serving.progress import Progress
from serving.stack import Stack

READER, WRITER = "long-prompts", "long-answers"
_SHORT_PROMPT_TOKENS, _SHORT_ANSWER_TOKENS = 20, 2
_LEDGER_WAIT_S = 30


class Sizes(NamedTuple):
    prompt_tokens: int
    answer_tokens: int
    # Of each tenant.
    calls: int
    concurrency: int


class Phase(Struct):
    # By tenant, in the ledger.
    gpu_s: dict[str, float]
    engine_s: float


class Charges(Struct):
    method: str
    gateways: int
    streamed: bool
    together: Phase
    alone: dict[str, Phase]


def measure_charges(
    arguments: Sequence[str], sizes: Sizes, streamed: bool, database_url: str | None, progress: Progress
) -> Charges:
    with closing(Lease()) as lease, tempfile.TemporaryDirectory(prefix="warmline-bench-") as scratch:
        [launch] = plan_launches(arguments, progress, lease=lease)
        with Stack([launch], None, Path(scratch), progress) as stack, as_target(stack) as target:
            meter = target.instruments.meter
            assert meter and target.model and target.replicas
            # CPU seconds are summed over the threads, which stand for one GPU.
            threads = 1 if target.gpus else int(launch.environment["OMP_NUM_THREADS"])
            settings = {"replica_gpus": str((target.gpus or 1) / target.replicas)}
            rig = Rig(target.model, Path(scratch))
            with _tenants(rig, stack.replicas[0].url, database_url, settings) as (urls, keys):
                play = _Player(target.model, urls, keys, sizes, streamed, meter, threads)
                progress.say("Both tenants at once, and then each alone")
                together = play.phase([READER, WRITER])
                alone = {tenant: play.phase([tenant]) for tenant in (READER, WRITER)}
    return Charges(
        f"{target.engine} on {target.hardware}. {meter.method}", len(urls), streamed, together, alone
    )


def as_text(charges: Charges) -> str:
    together, alone = charges.together, charges.alone
    ledger_s, alone_s = sum(together.gpu_s.values()), sum(phase.engine_s for phase in alone.values())
    rows = [
        {
            "tenant": tenant,
            "engine_s_alone": phase.engine_s,
            "share_alone": Figure(f"{phase.engine_s / alone_s:.1%}"),
            "charged_s_alone": phase.gpu_s[tenant],
            "charged_s_together": together.gpu_s[tenant],
            "share_together": Figure(f"{together.gpu_s[tenant] / ledger_s:.1%}"),
        }
        for tenant, phase in alone.items()
    ]
    through = "one gateway" if charges.gateways == 1 else f"{charges.gateways} gateways"
    total = (
        f"Together, through {through}, they were charged {ledger_s:.2f} s, and the engine was busy for "
        f"{together.engine_s:.2f} s: a ratio of {ledger_s / together.engine_s:.3f}."
    )
    return "\n\n".join([table(list(rows[0]), rows), total, f"Measured on {charges.method}"])


@contextmanager
def _tenants(
    rig: Rig, engine_url: str, database_url: str | None, settings: dict[str, str]
) -> Iterator[tuple[list[str], dict[str, str]]]:
    """The gateways' URLs, and each tenant's key."""
    keys = {tenant: secrets.token_hex(16) for tenant in (READER, WRITER)}
    settings = settings | {"keys": ",".join(f"{tenant}:{key}:admin" for tenant, key in keys.items())}
    count = 2 if database_url else 1
    with rig.gateways(engine_url, count, database_url, api_key=keys[READER], **settings) as group:
        yield [gateway.url for gateway in group], keys


@dataclass(frozen=True)
class _Player:
    model: str
    urls: list[str]
    keys: dict[str, str]
    sizes: Sizes
    streamed: bool
    meter: Meter
    threads: int

    def phase(self, tenants: Sequence[str]) -> Phase:
        before = self._charged()
        with httpx.Client(trust_env=False, timeout=CALL_LIMIT_S) as http, ExitStack() as pools:
            self.meter.start()
            calls = [
                pool.submit(self._call, http, url, tenant)
                for tenant in tenants
                for pool in [pools.enter_context(thread_pool(self.sizes.concurrency))]
                for _, url in zip(range(self.sizes.calls), cycle(self.urls))
            ]
            for call in calls:
                call.result()
            busy_s = self.meter.stop().busy_s
        if not busy_s:
            raise BenchError("the engine's busy time could not be read")
        after = self._charged(sum(calls for calls, _ in before.values()) + len(calls))
        return Phase({name: after[name][1] - before[name][1] for name in tenants}, busy_s / self.threads)

    def _call(self, http: httpx.Client, url: str, tenant: str) -> None:
        prompt_tokens = self.sizes.prompt_tokens if tenant == READER else _SHORT_PROMPT_TOKENS
        content = f"{marker()} {Filler(tenant).text(prompt_tokens)}"
        body = {
            "model": self.model,
            "messages": [{"role": "user", "content": content}],
            "max_tokens": _SHORT_ANSWER_TOKENS if tenant == READER else self.sizes.answer_tokens,
            "ignore_eos": True,
            "stream": self.streamed,
        }
        reply = http.post(f"{url}/v1/chat/completions", json=body, headers=bearer(self.keys[tenant]))
        if not reply.is_success:
            raise BenchError(f"a call got {reply.status_code}: {reply.text[:300]}")

    def _charged(self, least_calls: int = 0) -> dict[str, tuple[int, float]]:
        """By tenant, calls and GPU seconds. A gateway stores its own rows before it answers."""
        deadline_s = time.monotonic() + _LEDGER_WAIT_S
        with http_client(self.keys[READER]) as http:
            while time.monotonic() < deadline_s:
                *_, usage = (http.get(f"{url}/admin/usage").json() for url in self.urls)
                if usage["total"]["calls"] >= least_calls:
                    found = {row["tenant"]: (row["calls"], row["gpu_s"] or 0.0) for row in usage["groups"]}
                    return dict.fromkeys(self.keys, (0, 0.0)) | found
        raise BenchError("the ledger did not get a row for every call")
