"""The replicas, the models learned from them, and the hosted ones beside those."""

import asyncio
import logging
from collections.abc import Mapping
from contextlib import suppress
from functools import partial

import httpx

from gateway.config.settings import Settings
from gateway.prompt.tokens import ESTIMATE, Overhead, TokenCounter
from gateway.protocol.errors import ApiError, unavailable
from gateway.protocol.model_tasks import ANY_TASK, Task, in_order
from gateway.upstream.model import ModelFacts, ServedModel, context_lengths, model_facts
from gateway.upstream.providers.model import HostedModel
from gateway.upstream.replicas.capabilities import probe_capabilities
from gateway.upstream.replicas.dates import Shape
from gateway.upstream.replicas.health import Replica
from gateway.upstream.replicas.health_checker import HealthChecker
from gateway.upstream.replicas.pool import ReplicaPool
from gateway.upstream.replicas.rendering import Renderer
from gateway.upstream.replicas.stored_contexts import Contexts
from gateway.upstream.replicas.template_overhead import measure_overhead
from gateway.upstream.replicas.template_probes import probe_template
from gateway.upstream.tokenizer import Tokenizers

log = logging.getLogger(__name__)

_PROBE_TIMEOUT_S = 3.0
_RECHECK_TIMEOUT_S = 1.0


class Fleet:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.replicas = ReplicaPool(settings.health_interval_s)
        self.replicas.set_servers(dict.fromkeys(settings.replicas, False), slow_start=False)
        self._tokenizers = Tokenizers()
        self.hosted = {name: HostedModel(name, settings) for name in settings.hosted}
        self._stand_ins = {model.stand_in.url: model.stand_in for model in self.hosted.values()}
        self._warned: set[str] = set()
        self._serve({})
        self._http: httpx.AsyncClient | None = None

    def configure(self, settings: Settings) -> None:
        self.settings = settings
        self._warn_of_names()

    def require_models(self, settings: Settings, name: str | None = None, tenant: str | None = None) -> None:
        """Refuse with 503, which clients retry, while no model is served or `name` may soon be."""
        waiting = "The gateway is waiting for its first replica."
        if not self.models:
            raise unavailable(waiting)
        if name is None or (served := settings.unaliased(name)) in self.models:
            return
        # A tenant must not learn that a model exists which it may not use.
        askers = [tenant] if tenant else ["", *settings.tenants]
        if not all(settings.tenant(asker).may_use(name) for asker in askers):
            return
        if (self.replicas or settings.discover) and len(self.models) == len(self.hosted):
            raise unavailable(waiting)
        # In a rollout, a model's only pod can be gone before the next is found.
        if settings.discover and any(served in replica.cards for replica in self.replicas.former.values()):
            raise unavailable(f"No replica of `{name}` is up.")

    def server(self, url: str) -> Replica:
        """The replica that an attempt went to, or what stands for a hosted model."""
        return self._stand_ins.get(url) or self.replicas[url]

    def replicas_for(self, model: str, salted: bool = False, task: Task | None = "generate") -> list[str]:
        """Those that are up, cordoned or not. If none is, an ejected one is still better than no answer.

        `salted` leaves out the servers that take no `cache_salt`, and `task` those that lack it.
        """
        if model in self.hosted:
            return []
        listing = [
            r
            for r in self.replicas.values()
            if model in r.cards and (r.is_vllm or not salted) and (not task or task in r.tasks)
        ]
        return [r.url for r in listing if r.up] or [r.url for r in listing if r.outlier_detector.answers]

    def renderers(self, model: str) -> list[Renderer]:
        """Of the model's replicas that are vLLM."""
        urls = {self.replicas[url].server_url for url in self.replicas_for(model, salted=True)}
        return [Renderer(self._http, url, model) for url in sorted(urls) if self._http]

    def can_salt(self, model: str, tenant: str | None = None) -> bool:
        """True too for a model that has just lost its last replica, which is another matter."""
        # A provider takes no salt, but keeps the caches of its accounts apart.
        if hosted := self.hosted.get(model):
            return tenant in hosted.hosting.tenant_keys
        kinds = {replica.is_vllm for replica in self.replicas.values() if model in replica.cards}
        return kinds != {False}

    def check_salted(self, model: str, tenant: str | None = None) -> None:
        """Refuse a tenant a model on which it could not be kept apart from the others."""
        if not self.can_salt(model, tenant):
            message = (
                "No server of this model keeps one tenant's cache from another's. "
                "The operator can accept that for this tenant with `shared_cache_tenants`"
            )
            message += ", or give it a key of its own in `tenant_keys`." if model in self.hosted else "."
            raise ApiError(403, message, code="model_not_allowed", param="model")

    def names(self, settings: Settings) -> Mapping[str, str]:
        """Each name that a client may use, and the served model that it means."""
        names = {name: name for name in self.models} | settings.aliases
        return {name: served for name, served in names.items() if served in self.models}

    async def recheck(self, url: str, since_s: float) -> None:
        """Read a replica's `boot`, `rendering` and `busy_calls`, unless that was done after `since_s`.

        The time is monotonic. A replica that does not answer within a second keeps its last values.
        """
        replica = self.replicas.get(url)
        if replica and self._http and not self._http.is_closed:
            # httpx raises RuntimeError if the gateway stops meanwhile.
            with suppress(TimeoutError, RuntimeError):
                await asyncio.wait_for(replica.recheck(self._http, since_s), _RECHECK_TIMEOUT_S)

    async def was_lost(self, replica: Replica, since_s: float) -> bool:
        """Whether it has gone down or restarted since then, by a health check that begins now."""
        if self._http and not self._http.is_closed:
            with suppress(RuntimeError):
                await replica.inspect(self._http, since_s)
        return replica.lost_s >= since_s

    async def watch(self, contexts: Contexts) -> None:
        """Probe the replicas until cancelled."""
        async with httpx.AsyncClient(
            headers=self.settings.replica_headers,
            timeout=_PROBE_TIMEOUT_S,
            # A kept connection can be closed just as a probe uses it, which would read as an outage.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        ) as http:
            self._http = http
            learn = partial(self._learn, http, contexts)
            await HealthChecker(self.replicas, http, self.settings.health_interval_s, learn).run()

    async def _learn(self, http: httpx.AsyncClient, contexts: Contexts) -> bool:
        listings = [replica.cards for replica in self.replicas.values()]
        # A model and its adapters have the same facts, and share one tokenizer and memo.
        known = {
            model.facts: model
            for model in self.models.values()
            if not model.is_hosted
            and "generate" in model.tasks
            and model.counter.tokenizer is await self._tokenizers.get(model.facts.tokenizer_source)
        }
        models: dict[str, ServedModel] = {}
        listed = {name for cards in listings for name in cards}
        names = sorted(listed - self.hosted.keys())
        for name in names:
            facts = model_facts(name, listings, self.settings)
            if "generate" not in (tasks := self._tasks_of(name)):
                models[name] = self._pooling_model(name, facts, tasks)
                continue
            shortest_tokens = facts.context_tokens
            if lengths := context_lengths(name, listings):
                steady = await contexts.tokens(facts.base, lengths)
                facts = facts._replace(context_tokens=min(steady, self.settings.context_tokens or steady))
            if model := known.get(facts) or await self._load(http, name, facts) or self.models.get(name):
                if model not in models.values():
                    await self._follow_template(http, name, model)
                models[name] = known[model.facts] = model
                model.offered_tokens = min(shortest_tokens, model.facts.context_tokens)
                model.tasks = tasks
        self._serve(models)
        self._warn_of_names()
        return len(models) == len(names)

    def _tasks_of(self, name: str) -> frozenset[Task]:
        """Replicas can serve one name with different tasks. A call goes only to those that have its own."""
        listing = [replica for replica in self.replicas.values() if name in replica.cards]
        # A replica has listed its models before its first check has found its tasks.
        checked = [replica for replica in listing if replica.outlier_detector.answers] or listing
        return frozenset(task for replica in checked for task in replica.tasks) or ANY_TASK

    def _pooling_model(self, name: str, facts: ModelFacts, tasks: frozenset[Task]) -> ServedModel:
        """Nothing is cut for it, so it needs neither its tokenizer nor its template."""
        if (model := self.models.get(name)) is None or (model.facts, model.tasks) != (facts, tasks):
            model = ServedModel(
                facts, TokenCounter(ESTIMATE, Overhead(), facts.context_tokens), self.settings
            )
            model.tasks = tasks
            log.info(
                "serving %s: context of %d tokens, for %s",
                name,
                facts.context_tokens,
                ", ".join(in_order(tasks)),
            )
        return model

    def _serve(self, learned: dict[str, ServedModel]) -> None:
        self.models = learned | {name: model.served for name, model in self.hosted.items()}

    def _warn_of_names(self) -> None:
        listings = [replica.cards for replica in self.replicas.values()]
        listed = {name for cards in listings for name in cards}
        # Only then has every replica listed its models.
        is_whole = all(listings) and bool(listings or not self.settings.discover)
        warnings = [
            f"{name} is a hosted model, so its replicas get no calls" for name in listed & self.hosted.keys()
        ]
        for alias, target in self.settings.aliases.items():
            if is_whole and target not in listed and target not in self.hosted:
                warnings.append(f"the alias {alias} stands for {target}, which no replica serves")
        for warning in sorted(set(warnings) - self._warned):
            self._warned.add(warning)
            log.warning("%s", warning)

    async def _load(self, http: httpx.AsyncClient, name: str, facts: ModelFacts) -> ServedModel | None:
        if not (urls := self.replicas_for(name, salted=True) or self.replicas_for(name)):
            return None
        tokenizer = await self._tokenizers.get(facts.tokenizer_source)
        replica = self.replicas[urls[0]]
        renderer, dates = Renderer(http, replica.server_url, name), replica.dates.current
        try:
            overhead = await measure_overhead(renderer, tokenizer) if replica.is_vllm else Overhead()
            counter = TokenCounter(tokenizer, overhead, facts.context_tokens)
            model = ServedModel(facts, counter, self.settings)
            if replica.is_vllm and not await _probe(model, replica, renderer, dates):
                return None
        except httpx.RequestError:
            # Guessing now would place the cuts otherwise than the next start does.
            log.warning("%s/tokenize did not answer; trying again", urls[0])
            return None
        log.info(
            "serving %s: context of %d tokens, counted by %s", name, facts.context_tokens, tokenizer.name
        )
        return model

    async def _follow_template(self, http: httpx.AsyncClient, name: str, model: ServedModel) -> None:
        """A restart may bring another template, which could refuse what the last one took."""
        replicas = (self.replicas[url] for url in self.replicas_for(name))
        replica = next((replica for replica in replicas if replica.rendering), None)
        if replica and model.probed_on != (replica.url, replica.boot):
            with suppress(httpx.RequestError):
                await _probe(model, replica, Renderer(http, replica.server_url, name), replica.dates.current)


async def _probe(model: ServedModel, replica: Replica, renderer: Renderer, day: Mapping[Shape, int]) -> bool:
    """Read its template's capabilities. False, with nothing changed, if it no longer writes that day."""
    source = replica.url, replica.boot
    template, capabilities = await probe_template(renderer), await probe_capabilities(renderer)
    if is_same_day := await replica.has_date(renderer.http, day):
        model.template, model.capabilities, model.probed_on = template, capabilities, source
    return is_same_day
