import openai
import pytest

from tests.fakes.engine import FakeEngine
from tests.support.gateway import RunningGateway


@pytest.fixture
def start(running, tmp_path):
    """Start fake engines and a gateway in front of them."""

    def start(replicas=1, settings=None, **engine_options):
        engines = [running(FakeEngine(**engine_options)) for _ in range(replicas)]
        gateway = RunningGateway([engine.url for engine in engines], tmp_path / "data", **settings or {})
        return running(gateway).wait_for_replicas(), *engines

    return start


@pytest.fixture
def sdk(running):
    return lambda gateway: running(
        openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0)
    )
