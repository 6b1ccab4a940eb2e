import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from aiohttp import web

from gateway.cluster import connection, conversations, election, lock
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.rotation import Rotation


@pytest.fixture
def several(running, tmp_path, postgres):
    """Start fake engines and gateways that share a new database."""

    def start(gateways=3, replicas=1, settings=None, models=(MODEL,), **engine_options):
        engines = [running(FakeEngine(model=model, **engine_options)) for model in models * replicas]
        urls = [engine.url for engine in engines]
        return running(
            Rotation(gateways, urls, tmp_path, postgres.new_database(), **settings or {})
        ), *engines

    return start


@pytest.fixture
def patient_handover(monkeypatch):
    """However slow the machine, no gateway gives up on the next leader, nor that one on any gateway."""
    monkeypatch.setattr(election, "_HANDOVER_S", 60)
    monkeypatch.setattr(election, "_GATHERING_S", 60)
    monkeypatch.setattr(conversations, "_RETOLD_S", 60)


@pytest.fixture
def quick_beats(monkeypatch):
    monkeypatch.setattr(connection, "BEAT_S", 0.2)
    monkeypatch.setattr(election, "BEAT_S", 0.2)
    monkeypatch.setattr(lock, "SESSION_TIMEOUT_S", 1.5)


class Lasting:
    """Calls in threads, some of which the engine answers only after `finish`."""

    def __init__(self, pool):
        self.submit, self._may_end = pool.submit, threading.Event()

    def start(self, gateway, engine, messages):
        before = len(engine.received)
        engine.script.append(self.answer)
        call = self.submit(gateway.chat, messages)
        wait_until(lambda: len(engine.received) > before)
        return call

    async def answer(self, _):
        while not self._may_end.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        return web.json_response({"choices": [{"message": {"content": "Done."}, "finish_reason": "stop"}]})

    def finish(self):
        self._may_end.set()

    def begin_again(self):
        self._may_end.clear()


@pytest.fixture
def lasting(several):
    with ThreadPoolExecutor(16) as pool:
        yield (calls := Lasting(pool))
        calls.finish()
