import pytest

from tests.fakes.engine import FakeEngine
from tests.serving.sandbox import sandbox

__all__ = ["sandbox"]


@pytest.fixture
def engines():
    with FakeEngine() as one, FakeEngine() as other:
        yield one, other
