import pytest

from tests.fakes.faulty import FaultyEngine
from tests.support.gateway import RunningGateway


@pytest.fixture
def faulty(running, tmp_path):
    """As `start`, with engines that can be crashed or set up wrongly."""

    def start(replicas, settings=None, **engine_options):
        engines = [running(FaultyEngine(**engine_options)) for _ in range(replicas)]
        settings = {"health_interval_s": 0.5} | (settings or {})
        gateway = RunningGateway([engine.url for engine in engines], tmp_path / "data", **settings)
        return running(gateway).wait_for_replicas(), *engines

    return start
