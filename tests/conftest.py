import os
import sys
from contextlib import ExitStack

import psutil
import pytest
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.postgres"]

_SHARING_FOLDERS = ("tests/contract/", "tests/serving/cpu/", "tests/gateway/pipeline/translate/")

# The tests start many processes. Without bytecode, each would compile all that it imports anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_xdist_auto_num_workers():
    """Many tests mostly wait, so one more than the cores. Each may start engines of a few GB."""
    return min(len(os.sched_getaffinity(0)) + 1, max(2, psutil.virtual_memory().total // (4 * 2**30)), 8)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under `--dist loadgroup` a worker takes a whole file, or all the files that share a costly fixture."""
    if hasattr(config, "workerinput"):
        for item in items:
            file = item.nodeid.partition("::")[0]
            group = next((folder for folder in _SHARING_FOLDERS if file.startswith(folder)), file)
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(autouse=True)
def _no_gateway_variables(monkeypatch):
    """A developer's own settings must not reach the gateways under test."""
    for name in os.environ.copy():
        if name.startswith(("WARMLINE_", "OTEL_")) and name != "WARMLINE_VLLM":
            monkeypatch.delenv(name)


@pytest.fixture
def running():
    """Enter a context for the rest of the test."""
    with ExitStack() as stack:
        yield stack.enter_context
