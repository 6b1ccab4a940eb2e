"""Wiring: the parts of the gateway as one ASGI application."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from fastapi import FastAPI
from prometheus_client import CollectorRegistry
from starlette.types import Receive, Scope, Send

from gateway.cluster.address import listen
from gateway.cluster.admission import Admission
from gateway.cluster.budgets import Budgets
from gateway.cluster.client import ClusterClient
from gateway.config.keys import Caller
from gateway.config.live import LiveSettings
from gateway.config.reloader import Reloader
from gateway.config.settings import Settings
from gateway.config.sources import did_you_mean
from gateway.http.admin import add_admin_routes
from gateway.http.console.routes import add_console_routes
from gateway.http.cors import cors_headers, is_preflight, preflight_headers
from gateway.http.gauges import budget_gauges, read_gauges, settings_gauges
from gateway.http.openapi import add_description_route
from gateway.http.paths import ROUTES, Route
from gateway.http.replicas import add_replica_routes
from gateway.http.responses import add_response_routes
from gateway.http.routes import add_routes
from gateway.http.usage import add_usage_routes
from gateway.ledger.write.ledger import Ledger
from gateway.pipeline.client import Client
from gateway.pipeline.inflight import Hold, InflightLimiter
from gateway.pipeline.serve import Pipeline
from gateway.protocol.errors import ApiError
from gateway.state.archive import Archive
from gateway.store.configured import open_configured_store
from gateway.store.file_guard import FileGuard
from gateway.tasks import TaskSet, current_tenant
from gateway.telemetry.context import enter_request
from gateway.telemetry.sinks import Telemetry
from gateway.tenants.authenticator import Authenticator
from gateway.tenants.budgets import Budget
from gateway.tenants.key_store import KeyStore
from gateway.upstream.fleet import Fleet
from gateway.upstream.membership import Membership
from gateway.wiring import running_pipeline

log = logging.getLogger(__name__)

_LAST_WORD_S = 1.0
# They are answered however full the gateway is.
_PROBES = ("/health", "/ready", "/metrics")
_STOPPING = ApiError(
    503,
    "The gateway is shutting down.",
    code="shutting_down",
    headers={"retry-after": "1", "connection": "close"},
)


class Gateway:
    def __init__(self, settings: Settings, reloader: Reloader | None = None) -> None:
        self.settings = live = LiveSettings(settings)
        self._reloader = reloader
        self._pipeline: Pipeline
        self._store = open_configured_store(settings)
        self.file_guard = FileGuard(self._store.database)
        self._key_store = KeyStore(settings, self._store)
        if not self._key_store.required:
            log.warning(
                "there are no API keys, so anyone who can reach %s can make calls and read every record. "
                "`warmline keys create TENANT` makes one",
                settings.host,
            )
        self._authenticator = Authenticator(settings, self._key_store)
        self._fleet = Fleet(settings)
        self._membership = Membership(settings, self._fleet, self._store.database)
        self._stopping = asyncio.Event()
        self.inflight = InflightLimiter(settings.max_open_requests, settings.max_open_bytes)
        self._telemetry = Telemetry(settings, self._fleet)
        self._warn_of_keyless_tenants(settings)
        live.on_change(self._warn_of_keyless_tenants)
        live.on_change(self._fleet.configure)
        live.on_change(lambda new: self._telemetry.metrics.configure(new.tenants, new.policies))
        self.cluster, self._listener = ClusterClient(), listen(settings) if settings.database_url else None
        self._admission = Admission(self._fleet, self.cluster)
        self._budgets = Budgets(live.tenant, self.cluster, self._store.database)
        self.background, self._calls = TaskSet(), TaskSet()
        self.ledger = Ledger(self._store, live)
        self._archive = Archive(self._store.database, live)
        # The framework's API pages load scripts from other hosts, and its description lacks inference.
        self._api = FastAPI(lifespan=self._lifespan, openapi_url=None)
        add_routes(self._api, live, self._fleet, self._scrape, self._stopping)
        add_description_route(self._api)
        add_response_routes(self._api, self._archive)
        add_replica_routes(self._api, settings, self._fleet, self._membership)
        add_admin_routes(self._api, self.ledger)
        add_usage_routes(self._api, self.ledger, self._budgets, self._every_budget)
        add_console_routes(self._api, self._fleet, self._admission)

    def _warn_of_keyless_tenants(self, settings: Settings) -> None:
        """A misspelt name would silently take a tenant's policy, limits and budgets from it."""
        keyed = self._key_store.tenants()
        for name in sorted(settings.tenants.keys() - keyed):
            hint = did_you_mean(name, keyed - settings.tenants.keys())
            log.warning("no key names the tenant %s, so its settings apply to no call%s", name, hint)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            with self._key_store.following():
                await self._api(scope, receive, send)
            return
        client = Client(scope, receive, send)
        enter_request(client.request_id, scope["path"], client.request_headers)
        if origins := self.settings.current.cors_origins:
            client.response_headers |= cors_headers(origins, scope["path"], client.request_headers)
        # A browser sends no key with it.
        if is_preflight(scope["method"], client.request_headers):
            await self._answer_preflight(scope["path"], client)
            return
        caller, refusal = self._authenticator.authenticate(
            scope["method"], scope["path"], client.request_headers
        )
        if self.file_guard.fault and scope["path"] != "/health":
            # Its keys may have been revoked since, and the server is about to stop it.
            await client.send_error(_STOPPING)
        elif refusal:
            self._telemetry.metrics.count_refusal(caller.tenant if caller else None, refusal.code)
            await client.send_error(refusal)
        elif caller is None or scope["path"] in _PROBES:
            await self._api({**scope, "user": caller}, receive, client.send_for_framework)
        else:
            await self._hold_and_answer(scope, receive, client, caller)

    async def drain(self) -> None:
        """Take no new call, and give those in progress `drain_s` to finish."""
        log.info("stopping, with %d calls in progress", self._calls.running)
        self._stopping.set()
        await self._calls.close(self.settings.current.drain_s)

    async def _scrape(self) -> CollectorRegistry:
        parts = self._fleet, self._admission, self.cluster, self.ledger
        self._telemetry.metrics.gauges = await read_gauges(*parts, self._calls.running)
        self._telemetry.metrics.gauges += settings_gauges(self._reloader) + budget_gauges(
            self._every_budget()
        )
        self._telemetry.flush()
        return self._telemetry.metrics.registry

    def _every_budget(self) -> list[tuple[str, Budget]]:
        tenants = sorted(self._key_store.tenants() | self.settings.current.tenants.keys())
        return [(tenant, budget) for tenant in tenants for budget in self._budgets.of(tenant)]

    async def _answer_preflight(self, path: str, client: Client) -> None:
        try:
            headers = preflight_headers(self.settings.current.cors_origins, path, client.request_headers)
        except ApiError as refusal:
            self._telemetry.metrics.count_refusal(None, refusal.code)
            await client.send_error(refusal)
        else:
            await client.send_no_content(headers)

    async def _hold_and_answer(self, scope: Scope, receive: Receive, client: Client, caller: Caller) -> None:
        current_tenant.set(caller.tenant)
        route = ROUTES.get(scope["path"]) if scope["method"] == "POST" else None
        try:
            client.hold = hold = Hold(self.inflight, caller.tenant)
        except ApiError as full:
            is_call = route and not route.counts_only
            await (self._pipeline.refuse(client, caller, full) if is_call else client.send_error(full))
            return
        try:
            # Inference goes around the framework, which would add its own work to every streamed chunk.
            if route:
                client.translator = route.translator(client.request_id, caller.tenant, self._archive, hold)
                await self._serve(route, client, caller)
            else:
                scope = {**scope, "user": caller, "state": {"client": client}}
                await self._api(scope, receive, client.send_for_framework)
        finally:
            hold.release()
            self._archive.release(client.request_id)

    async def _serve(self, route: Route, client: Client, caller: Caller) -> None:
        if route.counts_only:
            return await self._pipeline.count(client, caller)
        if self._stopping.is_set():
            return await self._pipeline.refuse(client, caller, _STOPPING)
        self._calls.adopt(asyncio.current_task())
        try:
            if route.dialect:
                await self._pipeline.serve(route.dialect, client, caller)
            else:
                await self._pipeline.pass_through(client, caller)
        except asyncio.CancelledError:
            if not self._stopping.is_set():
                raise
            # It has outlasted the drain. RuntimeError is for a response that had already begun or ended.
            with suppress(TimeoutError, RuntimeError):
                await asyncio.wait_for(client.send_error(_STOPPING), _LAST_WORD_S)

    def _serve_under(self, settings: Settings) -> None:
        """Calls in progress go on in the pipeline that they entered."""
        self._pipeline = self._pipeline.under(settings)

    @asynccontextmanager
    async def _lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        parts = self.settings, self._store, self._fleet, self._admission, self.ledger, self.background
        reloading = TaskSet()
        try:
            async with (
                # The first health checks must see the whole fleet, or warm conversations would be moved.
                self._membership.following(),
                running_pipeline(
                    *parts, self._telemetry, self.cluster, self._listener, self._budgets
                ) as self._pipeline,
            ):
                self.settings.on_change(self._serve_under)
                if self._reloader:
                    reloading.keep_running(partial(self._reloader.follow, self.settings))
                yield
        finally:
            await reloading.close()
            await self._telemetry.close()
            self._archive.close()
            self._store.database.dispose()
            self.file_guard.close()
