"""Runs every test here against each engine. Real vLLM is the reference, when WARMLINE_VLLM names one."""

import os
import sys
from contextlib import contextmanager

import pytest

from serving.process import Process
from tests.contract.client import BLOCK_TOKENS, CHAT, COMPLETIONS, CONTEXT_TOKENS, MODEL, EngineClient
from tests.fakes.background import free_port, wait_until
from tests.fakes.engine import FakeEngine

ENGINES = ["fake", "cpu", *(["vllm"] if os.environ.get("WARMLINE_VLLM") else [])]
START_LIMIT_S = 540


@contextmanager
def faked():
    # The pause makes a long answer last, so that a test can leave in the middle of it.
    with (
        FakeEngine(context_tokens=CONTEXT_TOKENS, block_tokens=BLOCK_TOKENS, token_s=0.005) as fake,
        EngineClient(fake.url) as client,
    ):
        yield client


@contextmanager
def launched(kind, log):
    """Starts a real engine as an operator would, which puts the launcher's flags under the contract too."""
    port = free_port()
    argv = [sys.executable, "-m", "warmline", "engine", MODEL, "--port", str(port)]
    argv += ["--max-model-len", str(CONTEXT_TOKENS), "--block-size", str(BLOCK_TOKENS)]
    environment = dict(os.environ)
    if kind == "cpu":
        environment |= {"WARMLINE_VLLM": "", "CUDA_VISIBLE_DEVICES": ""}
    else:
        # One start then serves every template that the tests bring.
        argv.append("--trust-request-chat-template")
    with (
        Process(argv, environment, log, grace_s=15) as process,
        EngineClient(f"http://127.0.0.1:{port}") as client,
    ):
        wait_until(lambda: process.exit_code is not None or client.is_healthy(), START_LIMIT_S)
        assert process.exit_code is None, log.read_text()[-4000:]
        owner = client.get("/v1/models").json()["data"][0]["owned_by"]
        assert owner == {"cpu": "warmline", "vllm": "vllm"}[kind], "the launcher chose another engine"
        yield client


@pytest.fixture(scope="session", params=ENGINES)
def engine(request, tmp_path_factory):
    kind = request.param
    with (
        faked() if kind == "fake" else launched(kind, tmp_path_factory.mktemp(kind) / "engine.log") as client
    ):
        yield client


@pytest.fixture
def vllm(engine):
    """For what only real vLLM does. Such a test is not collected for the other engines."""
    return engine


def pytest_collection_modifyitems(items):
    # The hook sees every folder's tests, and others have a fixture named `vllm` too.
    items[:] = [
        item
        for item in items
        if not {"vllm", "engine"} <= set(item.fixturenames) or item.callspec.params["engine"] == "vllm"
    ]


@pytest.fixture(params=[CHAT, COMPLETIONS], ids=["chat", "completions"])
def path(request):
    return request.param
