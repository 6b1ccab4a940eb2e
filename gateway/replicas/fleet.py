"""The replicas, and the models learned from them."""

import asyncio
import logging
from contextlib import suppress

import httpx

from gateway.api.errors import ApiError, unavailable
from gateway.config import Settings
from gateway.prompt.tokens import TokenCounter
from gateway.replicas.habits import probe_traits
from gateway.replicas.health import Replica
from gateway.replicas.members import Members
from gateway.replicas.model import ModelFacts, ServedModel, model_facts
from gateway.replicas.rendering import Renderer
from gateway.replicas.standing import Standing
from gateway.replicas.template import measure_overhead
from gateway.replicas.tokenizer import tokenizer_or_estimate

log = logging.getLogger(__name__)

_PROBE_TIMEOUT_S = 3.0
_RECHECK_TIMEOUT_S = 1.0
_WAITING_INTERVAL_S = 0.25


class Fleet:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.replicas = Members(
            (url, Replica(url, Standing(settings.health_interval_s))) for url in settings.replicas
        )
        self.models: dict[str, ServedModel] = {}
        self._http: httpx.AsyncClient | None = None
        # The replica, and its boot, from which each model's traits were read.
        self._traits_source: dict[ModelFacts, tuple[str, int]] = {}

    def require_models(self) -> None:
        if not self.models:
            raise unavailable("The gateway is waiting for its first replica.")

    def model(self, name: str) -> ServedModel:
        self.require_models()
        if name not in self.models:
            message = f"The model `{name}` is not served here. Served: {', '.join(self.models)}."
            raise ApiError(404, message, code="model_not_found", param="model")
        return self.models[name]

    def replicas_for(self, model: str) -> list[str]:
        return [url for url, replica in self.replicas.items() if replica.up and model in replica.cards]

    async def recheck(self, url: str, since_s: float) -> None:
        """Read a replica's `boot`, `rendering` and `busy_calls`, unless that was done after `since_s`.

        The time is monotonic. A replica that does not answer within a second keeps its last values.
        """
        replica = self.replicas.get(url)
        if replica and self._http and not self._http.is_closed:
            # httpx raises RuntimeError if the gateway stops meanwhile.
            with suppress(TimeoutError, RuntimeError):
                await asyncio.wait_for(replica.recheck(self._http, since_s), _RECHECK_TIMEOUT_S)

    async def watch(self) -> None:
        """Probe the replicas until cancelled."""
        async with httpx.AsyncClient(
            headers=self._settings.replica_headers,
            timeout=_PROBE_TIMEOUT_S,
            # A kept connection can be closed just as a probe uses it, which would read as an outage.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        ) as http:
            self._http = http
            while True:
                try:
                    await asyncio.gather(*(replica.probe(http) for replica in self.replicas.values()))
                    await self._learn_models(http)
                except Exception:
                    log.exception("a round of health checks failed")
                settled = self.models and all(replica.up for replica in self.replicas.values())
                interval_s = self._settings.health_interval_s
                await asyncio.sleep(interval_s if settled else min(interval_s, _WAITING_INTERVAL_S))

    async def _learn_models(self, http: httpx.AsyncClient) -> None:
        listings = [replica.cards for replica in self.replicas.values()]
        # A model and its adapters have the same facts, and share one tokenizer and memo.
        known = {model.facts: model for model in self.models.values()}
        models: dict[str, ServedModel] = {}
        for name in sorted({name for cards in listings for name in cards}):
            facts = model_facts(name, listings, self._settings)
            if model := known.get(facts) or await self._load(http, name, facts) or self.models.get(name):
                if model not in models.values():
                    await self._follow_template(http, name, model)
                models[name] = known[model.facts] = model
        self.models = models

    async def _load(self, http: httpx.AsyncClient, name: str, facts: ModelFacts) -> ServedModel | None:
        if not (urls := self.replicas_for(name)):
            return None
        tokenizer = await asyncio.to_thread(tokenizer_or_estimate, facts.tokenizer_source)
        renderer, source = Renderer(http, urls[0], name), (urls[0], self.replicas[urls[0]].boot)
        try:
            overhead, traits = await measure_overhead(renderer, tokenizer), await probe_traits(renderer)
        except httpx.RequestError:
            # Guessing now would place the cuts otherwise than the next start does.
            log.warning("%s/tokenize did not answer; trying again", urls[0])
            return None
        log.info(
            "serving %s: context of %d tokens, counted by %s", name, facts.context_tokens, tokenizer.name
        )
        model = ServedModel(facts, TokenCounter(tokenizer, overhead, facts.context_tokens), self._settings)
        model.traits, self._traits_source[facts] = traits, source
        return model

    async def _follow_template(self, http: httpx.AsyncClient, name: str, model: ServedModel) -> None:
        """A restart may bring another template, which could refuse what the last one took."""
        rendering = [url for url in self.replicas_for(name) if self.replicas[url].rendering]
        for url in rendering[:1]:
            if self._traits_source[model.facts] != (source := (url, self.replicas[url].boot)):
                with suppress(httpx.RequestError):
                    model.traits = await probe_traits(Renderer(http, url, name))
                    self._traits_source[model.facts] = source
