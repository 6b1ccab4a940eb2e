"""A template's traits, and the signs that a replica's cache is gone."""

import asyncio
import logging
import time
from contextlib import asynccontextmanager

import httpx
import pytest

from gateway.config.settings import Settings
from gateway.prompt.template import TemplateCapabilities
from gateway.upstream.fleet import Fleet
from gateway.upstream.replicas.rendering import Renderer
from gateway.upstream.replicas.stored_contexts import Contexts
from gateway.upstream.replicas.template_probes import probe_template
from tests.contract.client import CHAT, EngineClient
from tests.fakes.engine import FakeEngine

TRAITS = {
    "chatml": TemplateCapabilities(),
    "dated": TemplateCapabilities(),
    "no_developer": TemplateCapabilities(True, False),
    "hoists": TemplateCapabilities(False, False),
    "drops": TemplateCapabilities(False, False),
    "rejects": TemplateCapabilities(False, False),
    "strips_reasoning": TemplateCapabilities(rewrites="reasoning"),
    "rewrites_tool_loop": TemplateCapabilities(False, False, "tool_loop"),
    "moves_tools": TemplateCapabilities(False, False, "question"),
}


class FailingStore:
    async def write(self, work):
        return None


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@asynccontextmanager
async def watched(engine, interval_s=600):
    fleet = Fleet(Settings(replicas=[engine.url], health_interval_s=interval_s))
    watching = asyncio.create_task(fleet.watch(Contexts(FailingStore())))
    await until(lambda: fleet.models)
    yield fleet, fleet.replicas[engine.url]
    watching.cancel()
    await asyncio.wait([watching])


def count_readings(engine):
    readings, text = [], engine.metrics.text
    engine.metrics.text = lambda *shape: readings.append(1) or text(*shape)
    return readings


@pytest.mark.parametrize("kind", TRAITS)
def test_traits(running, kind):
    engine = running(FakeEngine(template=kind))

    async def probe():
        async with httpx.AsyncClient(trust_env=False) as http:
            return await probe_template(Renderer(http, engine.url, engine.model))

    assert asyncio.run(probe()) == TRAITS[kind]


def test_traits_follow_a_restart_with_another_template(running):
    engine = running(FakeEngine(template="drops"))

    async def check():
        async with watched(engine, 0.02) as (fleet, _):
            assert fleet.models[engine.model].template == TRAITS["drops"]
            engine.template = "strips_reasoning"
            engine.restart()
            await until(lambda: fleet.models[engine.model].template == TRAITS["strips_reasoning"])

    asyncio.run(check())


def test_a_recheck_tells_a_restart_and_a_new_date_from_an_eviction(running):
    engine = running(FakeEngine(template="dated", block_tokens=32))

    async def check():
        async with watched(engine) as (fleet, replica):

            async def changed_by(fault):
                boot, rendering = replica.boot, replica.rendering
                fault()
                await fleet.recheck(engine.url, time.monotonic())
                return replica.boot != boot, replica.rendering != rendering

            assert await changed_by(engine.evict) == (False, False)
            assert await changed_by(engine.restart) == (True, False)
            assert await changed_by(lambda: setattr(engine, "today", "3 March 2026")) == (False, True)
            await changed_by(lambda: (engine.metrics.running.set(2), engine.metrics.waiting.set(3)))
            assert (replica.block_tokens, replica.busy_calls) == (32, 5)
        async with watched(engine) as (_, anew):
            assert (anew.boot, anew.rendering) == (replica.boot, replica.rendering)

    asyncio.run(check())


def test_without_a_start_time_counters_that_went_back_show_a_restart(running):
    engine = running(FakeEngine())
    engine.metrics.shows_start_time = False
    running(EngineClient(engine.url)).call(CHAT)

    async def check():
        async with watched(engine) as (fleet, replica):
            await fleet.recheck(engine.url, time.monotonic())
            assert replica.boot == 0
            engine.restart()
            await fleet.recheck(engine.url, time.monotonic())
            assert replica.boot

    asyncio.run(check())


@pytest.mark.parametrize("has_metrics", [True, False])
def test_an_outage_counts_as_a_restart_only_without_a_start_time(running, has_metrics):
    engine = running(FakeEngine())
    engine.has_metrics = has_metrics

    async def check():
        async with watched(engine, 0.02) as (_, replica):
            boot = replica.boot
            for engine.healthy in (False, True):
                await until(lambda: replica.up == engine.healthy)
            assert (replica.boot == boot) == has_metrics

    asyncio.run(check())


def test_rechecks_share_one_reading(running):
    engine = running(FakeEngine())

    async def check():
        async with watched(engine) as (fleet, _):
            readings, since_s = count_readings(engine), time.monotonic()
            await asyncio.gather(*(fleet.recheck(engine.url, since_s) for _ in range(50)))
            await fleet.recheck(engine.url, since_s)
            assert len(readings) == 1

    asyncio.run(check())


def test_a_recheck_never_raises(running):
    engine = running(FakeEngine())

    async def check():
        async with watched(engine) as (fleet, replica):
            boot = replica.boot
            engine.stop()
            await fleet.recheck(engine.url, time.monotonic())
            await fleet.recheck("unknown", time.monotonic())
        await fleet.recheck(engine.url, time.monotonic())
        assert replica.boot == boot

    asyncio.run(check())


def test_a_bare_server_is_served_in_silence(running, caplog):
    engine = running(FakeEngine(template="rejects"))
    engine.has_metrics = engine.tokenizes = False

    async def check():
        async with watched(engine, 0.02) as (fleet, replica):
            await fleet.recheck(engine.url, time.monotonic())
            assert replica.up
            assert (replica.block_tokens, replica.boot, replica.rendering) == (None, 0, 0)
            assert fleet.models[engine.model].template == TemplateCapabilities()

    asyncio.run(check())
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
