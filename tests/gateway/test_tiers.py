"""KV tiers, through a gateway."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from typer.testing import CliRunner

from gateway.store.folder import open_store
from gateway.store.keys import create_key
from tests.fakes.background import wait_until
from tests.fakes.blocks import BlockCache
from tests.fakes.engine import FakeEngine
from tests.support.gateway import RunningGateway
from tests.support.messages import prose, user
from tests.support.talk import Talk, miss_in
from warmline.cli import app


def knows_tiers(gateway):
    return any(replica["tiers"]["ram_tokens"] for replica in gateway.loads()["replicas"])


def test_a_cordoned_replica_empties_at_once_and_usage_says_where_the_tokens_came_from(start, tmp_path):
    gateway, *_ = start(2, kv_tokens=4000, ram_tokens=50_000, disk=BlockCache(16))
    talk = Talk(gateway).after(2)
    wait_until(lambda: knows_tiers(gateway))
    home = talk.responses[-1].headers["x-warmline-replica"]
    gateway.http.post("/admin/replicas/cordon", json={"url": home}).raise_for_status()
    moved = gateway.row_of(talk.ask())
    assert (moved.replica != home, moved.cause, moved.ram_tokens) == (True, None, 0)
    assert moved.disk_tokens == moved.cached_tokens > 500 and moved.reload_s > 0

    Talk(gateway, rules=prose(20_000, "another"), name="large").ask()
    again = gateway.row_of(talk.ask())
    assert (again.ram_tokens, again.disk_tokens) == (again.cached_tokens, 0)
    text = CliRunner().invoke(app, ["usage", "--url", gateway.url]).stdout
    assert f"from the GPU, {again.ram_tokens:,} from RAM and {moved.disk_tokens:,} from disk" in text


@pytest.mark.parametrize(("has_disk", "cause"), [(True, None), (False, "moved")])
def test_a_stream_that_moves_is_said_to_miss_only_without_a_disk_tier(start, has_disk, cause):
    gateway, *engines = start(2, ram_tokens=2**30, disk=BlockCache(16) if has_disk else None)
    talk = Talk(gateway).after(2)
    wait_until(lambda: knows_tiers(gateway))
    for engine in engines:
        # As when the engine gives the count only at a stream's end.
        engine.reports_cached = False
    home = talk.responses[-1].headers["x-warmline-replica"]
    gateway.http.post("/admin/replicas/remove", json={"url": home}).raise_for_status()
    assert miss_in(gateway.chat([*talk.messages, user("And?")], stream=True)).get("cause") == cause


class FullGpu:
    """One call holds the GPU of the first engine until it is let go."""

    def __init__(self, start, running, replicas=1, **settings):
        self.gateway, *self.engines = start(replicas, settings, kv_tokens=500, ram_tokens=10**6)
        self.let_go, self.pool = threading.Event(), running(ThreadPoolExecutor())
        running(self)
        self.talk = Talk(self.gateway).after(1)
        [self.engine] = [engine for engine in self.engines if engine.received]
        self.engine.script.append(self._hold)
        self.pool.submit(self.gateway.chat, [*self.talk.messages, user(prose(5000))])
        wait_until(lambda: len(self.engine.received) == 2)
        self.queued = self.pool.submit(self.talk.ask)

    async def _hold(self, request):
        await asyncio.to_thread(self.let_go.wait)
        return await self.engine._answer(request, self.engine.received[1])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.let_go.set()


def test_a_call_waits_for_the_gpu_and_not_for_a_claim(start, running):
    full = FullGpu(start, running)
    wait_until(lambda: full.gateway.loads()["waiting_calls"] == 1)
    assert len(full.engine.received) == 2
    assert "warmline_calls_waited_total 0.0" in full.gateway.http.get("/metrics").text
    full.let_go.set()
    assert full.queued.result().is_success
    wait_until(full.gateway.is_idle)


def test_it_is_sent_after_the_longest_wait(start, running):
    assert FullGpu(start, running, max_wait_s=0.1).queued.result(30).is_success


def test_it_goes_elsewhere_if_its_replica_goes_down_meanwhile(start, running):
    full = FullGpu(start, running, replicas=2)
    wait_until(lambda: full.gateway.loads()["waiting_calls"] == 1)
    full.engine.healthy = False
    assert full.queued.result(30).headers["x-warmline-replica"] != full.engine.url


@pytest.mark.parametrize("keyed", [True, False])
def test_no_call_reaches_what_the_tiers_keep_of_a_forgotten_tenant(running, tmp_path, keyed):
    engine = running(FakeEngine(ram_tokens=10**9, disk=BlockCache(16)))
    database = open_store(tmp_path, None).database
    tenants = ["default", "other"] if keyed else ["default"]
    keys = [create_key(database, tenant) if keyed else "none" for tenant in tenants]

    def hits(gateway):
        for key in keys:
            gateway.chat([user(prose(2000))], {"authorization": f"Bearer {key}"}).raise_for_status()
        return [call.cached_tokens > 0 for call in engine.received[-len(keys) :]]

    forget = ["forget", "--tenant", "default", "--data-dir", str(tmp_path)]
    with RunningGateway([engine.url], tmp_path) as gateway:
        assert not any(hits(gateway.wait_for_replicas())) and all(hits(gateway))
        for _ in range(2):
            CliRunner().invoke(app, forget)
            assert hits(gateway) == [False, True][: len(keys)]
    with RunningGateway([engine.url], tmp_path) as gateway:
        assert all(hits(gateway.wait_for_replicas()))
