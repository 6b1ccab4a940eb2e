import pytest

from tests.support.gateway import RunningGateway
from tests.support.providers import FakeAnthropic, FakeOpenAI, hosting


@pytest.fixture(params=[FakeOpenAI, FakeAnthropic], ids=["openai", "anthropic"])
def kind(request):
    return request.param


@pytest.fixture
def host(running, tmp_path):
    """Start a provider, and a gateway that serves it as the model `far`."""
    providers = []

    def host(provider, replicas=(), settings=None, **own):
        providers.append(running(provider))
        hosted = {"far": hosting(provider, **own)}
        gateway = RunningGateway(
            [r.url for r in replicas], tmp_path / "data", hosted=hosted, **settings or {}
        )
        return running(gateway), provider

    yield host
    assert not any(provider.strays for provider in providers)
