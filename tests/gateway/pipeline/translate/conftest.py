import pytest

from tests.fakes.engine import FakeEngine
from tests.support.gateway import RunningGateway


@pytest.fixture(scope="package")
def _shared(tmp_path_factory):
    with (
        FakeEngine(context_tokens=8192) as engine,
        RunningGateway([engine.url], tmp_path_factory.mktemp("data")) as gateway,
    ):
        yield gateway.wait_for_replicas(), engine


@pytest.fixture
def gateway(_shared):
    return _shared[0]


@pytest.fixture
def engine(_shared):
    _, engine = _shared
    engine.reply, engine.reports_cached, engine.token_s = None, True, 0.0
    engine.received.clear()
    engine.script.clear()
    return engine
