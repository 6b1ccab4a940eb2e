"""The images' install steps and entry commands, run in a folder that stands for the image's root."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import contextmanager, suppress
from pathlib import Path
from string import Template

import httpx
import pytest
import yaml
from tokenizers import Tokenizer

from tests.fakes.background import free_port, wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.k8s.programs import ROOT, Failed, of_kind, rendered, require, run
from tests.serving.sandbox import sandbox as sandbox
from tests.support.messages import user

KEY = "app-0123456789abcdef"
PACKAGES = ("warmline", "gateway", "serving", "bench")


class Image:
    """Only `uv sync` is run. Base images, users and owners would need a container engine."""

    def __init__(self, dockerfile, root):
        self.root, self.last = root, {}
        source, self.variables = root / "src", {}
        source.mkdir(parents=True)
        for word, rest in re.findall(r"^([A-Z]+) (.*)", (ROOT / dockerfile).read_text(), re.M):
            self.last[word] = rest
            if word == "FROM":
                self.variables = {"PATH": f"{root}/bin:/usr/bin:/bin"}
            elif word == "ENV":
                for name, _, value in (pair.partition("=") for pair in rest.split()):
                    inside = re.sub(r"(^|:)/", rf"\1{root}/", value)
                    self.variables[name] = Template(inside).substitute(self.variables)
            elif word == "COPY" and not rest.startswith("--from"):
                _copy(rest.split()[:-1], source)
            elif word == "RUN" and rest.startswith("uv sync"):
                # Bytecode and a second download would only take time.
                own = {"UV_PROJECT_ENVIRONMENT": self.variables["UV_PROJECT_ENVIRONMENT"]}
                words = [sys.executable if each == "python3" else each for each in shlex.split(rest)]
                run(*words, cwd=source, env=os.environ | own)
        shutil.rmtree(source)

    @contextmanager
    def running(self, arguments, variables):
        words = [*json.loads(self.last["ENTRYPOINT"]), *arguments]
        with subprocess.Popen(words, env=self.variables | variables, cwd=self.root) as process:
            try:
                yield process
            finally:
                process.terminate()


def _copy(names, folder):
    allowed = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M)
    for name in allowed if names == ["."] else names:
        assert name in allowed
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder)


def package_files(root):
    paths = (path for name in PACKAGES for path in (root / name).rglob("*"))
    return {path.relative_to(root) for path in paths if path.is_file() and path.suffix != ".pyc"}


def answers(process, url):
    assert process.poll() is None
    with suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success


@pytest.fixture(scope="module")
def gateway_image(tmp_path_factory):
    require("uv")
    return Image("Dockerfile", tmp_path_factory.mktemp("image"))


def test_the_gateways_image_counts_with_tokenizers_1_as_an_engine_does_with_0(gateway_image, tmp_path):
    tokenizer = Tokenizer.from_pretrained(MODEL)
    texts = ["", " ", "<|im_start|>user\n", "東京は晴れ ☀️ é 1234567", (ROOT / "README.md").read_text()]
    counts = [len(tokenizer.encode(text, add_special_tokens=False)) for text in texts]
    # Some models' files come with these set.
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    program = (
        "import sys, tokenizers; from gateway.upstream.tokenizer import load_tokenizer; "
        "print(tokenizers.__version__[0], *map(load_tokenizer(sys.argv[1]).count, sys.argv[2:]))"
    )
    said = run("python", "-c", program, tmp_path, *texts, env=gateway_image.variables, cwd=tmp_path)
    assert list(map(int, said.split())) == [1, *counts]


def test_the_gateways_image_has_every_file_and_no_torch_needs_keys_and_serves(gateway_image):
    from huggingface_hub.constants import HF_HUB_CACHE

    image, port = gateway_image, free_port()
    [installed] = image.root.glob("opt/warmline/lib/*/site-packages")
    assert not (installed / "torch").exists()
    # uv installs through a wheel, and the source is gone, so this is what any user of the wheel gets.
    assert package_files(installed) == package_files(ROOT)
    with image.running(json.loads(image.last["CMD"]), {"WARMLINE_DISCOVER": "dns://localhost:1"}) as process:
        assert process.wait() == 2
    variables = {
        "WARMLINE_KEYS": f"app:{KEY}:admin",
        "WARMLINE_HOST": "127.0.0.1",
        "WARMLINE_PORT": str(port),
    }
    variables |= {"HF_HUB_CACHE": HF_HUB_CACHE, "HF_HUB_OFFLINE": "1"}
    service = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]["gateway"]
    with FakeEngine() as engine:
        command = [word.replace("engine:8000", f"localhost:{engine.port}") for word in service["command"]]
        with image.running(command, variables) as process:
            url = f"http://127.0.0.1:{port}"
            wait_until(lambda: answers(process, f"{url}/ready"), timeout_s=200)
            with httpx.Client(base_url=url, headers={"x-api-key": KEY}, trust_env=False) as http:
                assert http.post(
                    "/v1/chat/completions", json={"model": MODEL, "messages": [user("hi")]}
                ).is_success
                assert "<title>" in http.get("/console").text
            check = [word.replace("8000", str(port)) for word in service["healthcheck"]["test"][1:]]
            run(*check, env=image.variables)
    with pytest.raises(Failed, match="ConnectionRefused"):
        run(*check, env=image.variables)


def test_the_engines_image_starts_the_vllm_on_its_path_with_the_charts_arguments(sandbox):
    require("uv")
    values = {"models": [{"model": MODEL, "name": "m", "maxModelLen": 4096}], "listenAddress": "127.0.0.1"}
    [container] = of_kind(rendered("one-gpu", values), "Deployment")["llm-warmline-m"]["spec"]["template"][
        "spec"
    ]["containers"]
    image = Image("Dockerfile.gpu", root := sandbox.folder / "root")
    (root / "bin").symlink_to(sandbox.folder)
    variables = {
        name: sandbox.environment[name] for name in ("FAKE_VLLM_JOURNAL", "HF_HOME", "CUDA_VISIBLE_DEVICES")
    }
    with image.running(
        [*container["args"], f"--port={sandbox.port}"], variables | {"HF_HUB_OFFLINE": "1"}
    ) as process:
        wait_until(lambda: answers(process, f"{sandbox.url}/health"), timeout_s=200)
    [words] = [entry["words"] for entry in sandbox.journal("start")]
    assert words[:3] == [MODEL, "--host", "127.0.0.1"] and "--enable-prompt-tokens-details" in words
    assert [word for word in words if "shutdown" in word] == ["--shutdown-timeout=300"]


def test_both_images_run_as_the_charts_user_and_vllm_is_the_locked_version():
    for dockerfile in ("Dockerfile", "Dockerfile.gpu"):
        assert re.findall(r"^USER (\d+)", (ROOT / dockerfile).read_text(), re.M) == ["2000"]
    packages = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    [version] = {each["version"] for each in packages if each["name"] == "vllm"}
    assert f"FROM vllm/vllm-openai:v{version} " in (ROOT / "Dockerfile.gpu").read_text()


def test_the_compose_file_needs_keys_and_publishes_only_the_gateway_on_loopback(tmp_path):
    require("docker-compose")
    words = [
        "docker-compose",
        "--file",
        ROOT / "compose.yaml",
        "--env-file",
        os.devnull,
        "config",
        "--format=json",
    ]
    environment = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    with pytest.raises(Failed, match="give at least one"):
        run(*words, env=environment)
    services = json.loads(run(*words, env=environment | {"WARMLINE_KEYS": f"app:{KEY}"}))["services"]
    published = {name: [port["host_ip"] for port in each.get("ports", ())] for name, each in services.items()}
    assert published == {"engine": [], "gateway": ["127.0.0.1"]}
    assert all(Path(ROOT, each["build"]["dockerfile"]).is_file() for each in services.values())
