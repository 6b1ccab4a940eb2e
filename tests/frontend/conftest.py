"""Tests against the frontend of the vLLM that the `gpu` extra installs. `.ci/vllm-frontend` runs them."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest

from serving.engines import Engine
from serving.families import parsers_for
from serving.flags import as_words
from serving.process import Process
from serving.progress import Progress
from serving.vllm_flags import ENVIRONMENT, vllm_flags
from serving.vllm_help import offered_flags
from tests.fakes.background import free_port, wait_until
from tests.frontend.models import CONTEXT_TOKENS, MODELS, write_model, write_vision_model
from tests.support.gateway import RunningGateway

_INPUTS, _PYTHON = os.environ.get("FRONTEND_INPUTS"), os.environ.get("VLLM_PYTHON")
_HTTP = httpx.Client(timeout=60, trust_env=False, limits=httpx.Limits(max_keepalive_connections=0))
_MISTRAL = "import importlib.util; print(importlib.util.find_spec('mistral_common').origin)"


@pytest.fixture(scope="session")
def inputs():
    """A folder with vLLM's unpacked sdist in `vllm`, and trl and what vLLM's Python lacks in `packages`."""
    if not (_INPUTS and _PYTHON):
        pytest.skip("vLLM's frontend and current templates are not here: .ci/vllm-frontend fetches them")
    return Path(_INPUTS)


@pytest.fixture(scope="session")
def templates(inputs):
    return {file.stem: file.read_text() for file in inputs.glob("packages/trl/chat_templates/*.jinja")}


class Frontend:
    def __init__(self, name, words):
        self.name, self.port = name, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.words = [*words, "--host", "127.0.0.1", "--port", str(self.port), "--served-model-name", name]

    def post(self, path, body):
        return _HTTP.post(self.url + path, json=body)

    def script(self, *outputs):
        """Set what the model says next. Gives the text of each prompt since the last time."""
        return self.post("/script", outputs).json()

    def is_up(self):
        try:
            return _HTTP.get(f"{self.url}/health").is_success
        except httpx.TransportError:
            return False


@pytest.fixture(scope="session")
def python(inputs):
    """The command for a Python that imports that vLLM."""
    variables = ENVIRONMENT | {
        "PYTHONPATH": os.pathsep.join([str(inputs / "vllm"), str(inputs / "packages")]),
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_PLUGINS": "",
        "VLLM_CACHE_ROOT": str(inputs / "cache"),
        "OMP_NUM_THREADS": "1",
    }
    return ("env", *(f"{name}={value}" for name, value in variables.items()), _PYTHON)


@pytest.fixture(scope="session")
def vllm(python):
    return Engine((*python, "-m", "vllm.entrypoints.cli.main", "serve"), True)


@pytest.fixture(scope="session")
def offered(vllm):
    return offered_flags(vllm, Progress())


@pytest.fixture(scope="session")
def frontends(python, offered, templates, tmp_path_factory):
    """One for each model, with the launcher's flags. They share a process, as importing vLLM is slow."""
    folder = tmp_path_factory.mktemp("frontends")
    mistral = Path(subprocess.check_output([*python, "-c", _MISTRAL], text=True).strip()).parent

    def frontend(name, files, parsers, mode="auto"):
        flags = vllm_flags(offered, parsers, True, None) | {"--max-model-len": str(CONTEXT_TOKENS)}
        return Frontend(name, [str(folder / files), *as_words({"--tokenizer-mode": mode} | flags)])

    every = []
    for name, model in MODELS.items():
        template = templates[model.template]
        write_model(folder / name, model, template, mistral / "data/tekken_240718.json")
        every.append(frontend(name, name, parsers_for("unnamed", model.architecture, template), model.mode))
    write_vision_model(folder / "vision")
    unknown = parsers_for("unnamed", "", "")
    every += [frontend("vision", "vision", unknown), frontend("glm-under-hermes", "glm-5_1", unknown)]
    (folder / "servers.json").write_text(json.dumps([each.words for each in every]))
    argv = [*python, str(Path(__file__).with_name("server.py")), str(folder / "servers.json")]
    with Process(argv, os.environ, folder / "log", grace_s=0) as process:
        wait_until(lambda: process.exit_code is not None or all(each.is_up() for each in every), 500)
        assert process.exit_code is None, process.log.read_text()[-4000:]
        yield {each.name: each for each in every}


@pytest.fixture(scope="session")
def gateway(frontends, tmp_path_factory):
    urls = [each.url for each in frontends.values()]
    # For each model, a policy under which the gateway does all that it can to a short conversation.
    policies = {
        name: {"base": "chat", "max_turns": 4, "guards": "enforce", "summary_model": name} for name in MODELS
    }
    data = tmp_path_factory.mktemp("data")
    with RunningGateway(urls, data, health_interval_s=5, policies=policies) as gateway:
        wait_until(lambda: len(gateway.http.get("/v1/models").json().get("data", ())) == len(urls), 120)
        yield gateway
