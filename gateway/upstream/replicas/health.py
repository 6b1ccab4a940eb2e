"""One replica: whether it is up, what it serves, and the signs that its cache is gone."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf

import httpx
import msgspec
from xxhash import xxh32_intdigest

from gateway.protocol.model_tasks import ANY_TASK, TASK_PATHS, Task, sample_task
from gateway.protocol.request import PATHS
from gateway.schedule.tiers import Tiers
from gateway.upstream.replicas.dates import Dates, Shape
from gateway.upstream.replicas.decode_rate import DecodeRate
from gateway.upstream.replicas.hang_detector import HangDetector
from gateway.upstream.replicas.metrics import Figures, read_figures
from gateway.upstream.replicas.model_tasks import probe_tasks
from gateway.upstream.replicas.outlier_detector import OutlierDetector
from gateway.upstream.replicas.pace import Pace
from gateway.upstream.replicas.ranks import MetricsPage, rank_headers, split_rank
from gateway.upstream.replicas.refusals import Refusals
from gateway.upstream.replicas.rendering import NotRendered, Renderer, said

log = logging.getLogger(__name__)

UNREACHABLE = "it cannot be reached"
# A crash ends a server's calls within this time of closing its port.
_CRASH_S = 1.0
# A busy engine can be slow to answer. Giving up on it too soon would cool every conversation on it.
_TIMEOUTS_UNTIL_DOWN = 3
# How often to look for a new rendering, and for a /metrics that was not there.
_SLOW_INTERVAL_S = 30.0
# Writing /metrics holds up the engine's streams for some milliseconds, so a run of misses must not ask often.
_RECHECK_GAP_S = 0.2
# No system message, as some templates write the date only in their default one.
_FIXED_PROMPT = [said("user"), said("assistant"), said("user")]


class ModelCard(msgspec.Struct, frozen=True):
    id: str
    root: str | None = None
    # An adapter names the model that it is laid over.
    parent: str | None = None
    max_model_len: int | None = None
    owned_by: str | None = None

    @property
    def is_vllms(self) -> bool:
        """The CPU engine counts. Another gateway, which names no root, does not."""
        return self.owned_by == "vllm" or (self.owned_by == "warmline" and bool(self.root))


class _ModelList(msgspec.Struct):
    data: list[ModelCard]


@dataclass(slots=True)
class Replica:
    url: str
    # Where calls go, and for one of several data-parallel ranks, which it is.
    server_url: str = field(init=False)
    rank: int | None = field(init=False)
    page: MetricsPage = field(init=False)
    outlier_detector: OutlierDetector = field(default_factory=OutlierDetector)
    hang_detector: HangDetector = field(default_factory=HangDetector)
    refusals: Refusals = field(default_factory=Refusals)
    pace: Pace = field(default_factory=Pace)
    # A cordoned replica keeps its conversations, and drains as they end.
    cordoned: bool = False
    # As last seen. They outlast an outage, so that the limits drawn from them do not move.
    cards: dict[str, ModelCard] = field(default_factory=dict)
    # Only vLLM's are known.
    tasks: frozenset[Task] = ANY_TASK
    block_tokens: int | None = None
    # What its prefix cache can hold in memory, and its tiers if it has more than the GPU's.
    kv_tokens: int | None = None
    tiers: Tiers | None = None
    # As of the last time that it had served a call, before any restart.
    had_disk: bool = False
    # How many its server has. 0 when unknown.
    ranks: int = 0
    # Changes when the process has restarted: its start time in milliseconds, or for a server that does not
    # give one, when the gateway noticed. 0 until either is known.
    boot: int = 0
    # A hash of what the template makes of a fixed prompt. 0 when unknown.
    rendering: int = 0
    dates: Dates = field(default_factory=Dates)
    # Running and waiting, whoever sent them.
    busy_calls: int = 0
    # This gateway's, which no engine counts.
    tokenizing_calls: int = 0
    decode_rate: DecodeRate = field(default_factory=DecodeRate)
    # When it was last found down or restarted.
    lost_s: float = -inf
    # Any other server is sent no field that the gateway adds, and is asked for no metrics or tokens.
    is_vllm: bool = False
    # Whether it has a reasoning parser, as the usage of its latest chat answer showed. None before the first.
    counts_reasoning: bool | None = None
    # Of the latest call, which a trial call imitates.
    last_model: str | None = None
    last_path: str = PATHS["chat"]
    _logged: tuple[bool, str | None] = (False, None)
    _timeouts: int = 0
    # The boot and the base model that `tasks` was read from.
    _tasks_from: tuple[int, str | None] | None = None
    # Since when it has taken no connection.
    _closed_s: float = inf
    _has_health: bool = True
    _figures: Figures | None = None
    _has_metrics: bool = True
    _was_lost: bool = False
    # One reading at a time: a late answer with older counters would pass for a restart.
    _reading: asyncio.Lock = field(default_factory=asyncio.Lock)
    # When the latest full reading began, and the latest that also ended.
    _tried_s: float = -inf
    _read_s: float = -inf
    # When a health check last made one.
    _sought_s: float = -inf
    # The calls that fail together share one health check. The latest began then.
    _inspecting: asyncio.Lock = field(default_factory=asyncio.Lock)
    _inspected_s: float = -inf

    def __post_init__(self) -> None:
        self.server_url, self.rank = split_rank(self.url)
        self.page = MetricsPage(self.server_url)

    @property
    def headers(self) -> dict[str, str]:
        return rank_headers(self.rank)

    @property
    def up(self) -> bool:
        return self.outlier_detector.up

    @property
    def fault(self) -> str | None:
        """Why it is down, or how it falls short of its peers while it is up."""
        return self.outlier_detector.fault or self.refusals.fault or self.pace.fault

    @property
    def queued_calls(self) -> int:
        return self._figures.queued_calls if self._figures else 0

    @property
    def accepts_new(self) -> bool:
        return not self.cordoned

    def weight(self, now_s: float) -> float:
        """Its share of new conversations: 1, unless it is slow or just back. The time is monotonic."""
        return self.outlier_detector.weight(now_s) / self.pace.slowness

    @property
    def trial_path(self) -> str:
        task = None if "generate" in self.tasks else sample_task(self.tasks)
        return TASK_PATHS[task][0] if task else self.last_path

    @property
    def base_model(self) -> str | None:
        return next((card.id for card in self.cards.values() if not card.parent), None)

    def called_model(self) -> str | None:
        """For a trial call. A server that loads models on demand must not be made to load another."""
        return self.last_model if self.last_model in self.cards and not self.is_vllm else self.base_model

    async def probe(self, http: httpx.AsyncClient) -> None:
        try:
            if self._has_health or not self.outlier_detector.answers:
                health = await http.get(f"{self.server_url}/health")
                if health.is_server_error:
                    health.raise_for_status()
                # Not every OpenAI-compatible server has the route.
                self._has_health = health.is_success
            listing = (await http.get(f"{self.server_url}/v1/models")).raise_for_status()
            self.cards = {
                card.id: card for card in msgspec.json.decode(listing.content, type=_ModelList).data
            }
        except httpx.TimeoutException:
            self._timeouts += 1
            if self._timeouts >= _TIMEOUTS_UNTIL_DOWN and not self.hang_detector.is_working(time.monotonic()):
                self.mark_down("it does not answer")
        except httpx.HTTPStatusError as error:
            status = error.response.status_code
            hint = "; check `replica_api_key`" if status in (401, 403) else ""
            self.mark_down(f"{error.request.url.path} answers {status}{hint}")
        except httpx.HTTPError:
            self.mark_down(UNREACHABLE)
        except msgspec.DecodeError as error:
            self.mark_down(f"/v1/models is not a list of models: {error}")
        else:
            await self._keep_current(http)
            self._timeouts, self._closed_s = 0, inf
            self.outlier_detector.check_passed(time.monotonic())
            self.log_change()

    async def inspect(self, http: httpx.AsyncClient, since_s: float) -> None:
        """Bring `lost_s` up to date, for a call that began at `since_s` and has just failed."""
        failed_s = time.monotonic()
        async with self._inspecting:
            if self.lost_s < since_s and self._inspected_s < failed_s:
                began_s, timeouts = time.monotonic(), self._timeouts
                await self.probe(http)
                # Not before: if this call's client leaves, the next call must make the check.
                self._inspected_s = began_s
                if self._timeouts > timeouts:
                    self.lost_s = time.monotonic()

    def mark_down(self, fault: str) -> None:
        self.lost_s = time.monotonic()
        self._closed_s = min(self._closed_s, self.lost_s) if fault == UNREACHABLE else inf
        self._was_lost |= self.outlier_detector.answers
        self.outlier_detector.check_failed(fault, time.monotonic())
        self.log_change()

    def was_closing(self, now_s: float) -> bool:
        """Whether its calls have outlasted its port, as they do when a server is told to stop."""
        return now_s - self._closed_s > _CRASH_S

    def refused_wrongly(self, features: frozenset[str]) -> None:
        self.refusals.blamed(features, self.outlier_detector.first_rest_s, time.monotonic())

    def log_change(self) -> None:
        if (self.up, self.fault) != self._logged:
            was_up, self._logged = self._logged[0], (self.up, self.fault)
            if self.up and self.fault:
                log.warning("replica %s gets fewer calls: %s", self.url, self.fault)
            elif self.up and was_up:
                log.info("replica %s does as well as its peers again", self.url)
            elif self.up:
                log.info("replica %s is up%s", self.url, "" if self.is_vllm else "; it is not vLLM")
            elif self.fault and was_up:
                log.warning("replica %s is down: %s", self.url, self.fault)
            elif self.fault:
                log.warning("waiting for replica %s: %s", self.url, self.fault)

    async def read_counters(self, http: httpx.AsyncClient) -> None:
        if self._has_metrics and self.outlier_detector.answers:
            async with self._reading:
                await self._read_metrics(http)

    async def recheck(self, http: httpx.AsyncClient, since_s: float) -> None:
        async with self._reading:
            if self.is_vllm and self._read_s <= since_s:
                await asyncio.sleep(self._tried_s + _RECHECK_GAP_S - time.monotonic())
                await self._read_all(http, self._has_metrics)

    async def has_date(self, http: httpx.AsyncClient, dates: Mapping[Shape, int]) -> bool:
        """Whether its template still writes this date. Prompts from two days cannot be compared."""
        async with self._reading:
            await self._read_date(http)
        return self.dates.current == dates

    async def _keep_current(self, http: httpx.AsyncClient) -> None:
        async with self._reading:
            if not self.outlier_detector.answers:
                self._sought_s = self._tried_s = time.monotonic()
                await self._read_metrics(http)
                self._identify()
                await self._read_tasks(http)
                await self._read_rendering(http)
            elif not self._identify():
                return
            elif time.monotonic() - self._sought_s > _SLOW_INTERVAL_S:
                self._sought_s = time.monotonic()
                await self._read_all(http, metrics=True)
                await self._read_tasks(http)
            else:
                boot = self.boot
                if self._has_metrics:
                    await self._read_metrics(http)
                await self._read_tasks(http)
                await (self._read_date if self.boot == boot else self._read_rendering)(http)

    def _identify(self) -> bool:
        has_its_metrics = bool(self._figures and self._figures.cache_config)
        self.is_vllm = has_its_metrics or any(card.is_vllms for card in self.cards.values())
        self._has_metrics &= self.is_vllm
        if not self.is_vllm:
            self.tasks, self._tasks_from = ANY_TASK, None
        return self.is_vllm

    async def _read_tasks(self, http: httpx.AsyncClient) -> None:
        if self.is_vllm and (source := (self.boot, self.base_model)) != self._tasks_from:
            with suppress(httpx.RequestError):
                self.tasks, self._tasks_from = await probe_tasks(http, self.server_url), source
                self._size_cache()

    def _size_cache(self) -> None:
        # A pooling model keeps no conversation to make room for, and an encoder reports a cache of one block.
        figures = self._figures if "generate" in self.tasks else None
        self.kv_tokens, self.tiers = (figures.kv_tokens, figures.tiers) if figures else (None, None)

    async def _read_all(self, http: httpx.AsyncClient, metrics: bool) -> None:
        self._tried_s = time.monotonic()
        await asyncio.gather(self._read_rendering(http), *([self._read_metrics(http)] if metrics else []))
        self._read_s = self._tried_s

    async def _read_metrics(self, http: httpx.AsyncClient) -> None:
        before, boot = self._figures, self.boot
        with suppress(httpx.RequestError):
            page = await self.page.get(http)
            self._has_metrics = page.is_success or page.is_server_error
            if page.is_success:
                self._figures = read_figures(page.text, self.rank or 0)
            elif not self._has_metrics:
                self._figures = None
        figures = self._figures
        self.hang_detector.counted(figures.work if figures else (), time.monotonic())
        if figures:
            self.block_tokens, self.busy_calls = figures.block_tokens, figures.busy_calls
            self.ranks = figures.ranks
            self._size_cache()
            if figures.generated_tokens is not None:
                self.decode_rate.counted(figures.generated_tokens, figures.busy_calls, time.monotonic())
            if figures.prompt_tokens:
                self.had_disk = bool(figures.tiers and figures.tiers.has_disk)
        if figures and figures.started_ms:
            self.boot = figures.started_ms
        elif self._was_lost or (before and figures and figures.prompt_tokens < before.prompt_tokens):
            self.boot = max(self.boot + 1, round(time.time() * 1000))
        self._was_lost = False
        if self.boot != boot and (boot or before):
            self.lost_s, self.refusals, self.pace = time.monotonic(), Refusals(), Pace()
            self.hang_detector.restarted()
            self.outlier_detector.restarted(time.monotonic())

    async def _read_rendering(self, http: httpx.AsyncClient) -> None:
        if self.is_vllm and "generate" in self.tasks and (model := self.base_model):
            with suppress(NotRendered, httpx.RequestError):
                renderer = Renderer(http, self.server_url, model)
                rendering = xxh32_intdigest(msgspec.json.encode(await renderer.ids(_FIXED_PROMPT))) or 1
                await (self.dates.refresh if rendering == self.rendering else self.dates.read)(renderer)
                self.rendering = rendering

    async def _read_date(self, http: httpx.AsyncClient) -> None:
        if self.dates.current and (model := self.base_model):
            with suppress(httpx.RequestError):
                await self.dates.refresh(Renderer(http, self.server_url, model))
