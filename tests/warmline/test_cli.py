import signal
import subprocess
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from tests.fakes.background import wait_until
from warmline.cli import app


def test_the_command_line_imports_nothing_that_it_runs():
    code = "import sys, warmline.cli; print(*{name.split('.')[0] for name in sys.modules})"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"gateway", "serving", "bench", "torch", "httpx"} & set(imported.stdout.split())


def test_it_tells_its_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"warmline {version('warmline')}\n"


def test_engine_passes_flags_through_and_ends_as_the_engine_does(sandbox):
    engine = sandbox.warmline("engine", "--max_model_len=99", "-tp", "1", "--port", sandbox.port)
    assert engine.wait() == 2  # The fake has neither flag, and its exit code is the command's.
    assert "unrecognized arguments: --max_model_len=99 -tp 1" in engine.stderr

    engine = sandbox.warmline("engine", "--port", sandbox.port, "--no-enable-prefix-caching")
    [start] = wait_until(lambda: sandbox.journal("start"))
    address = ["--host", "127.0.0.1", "--port", str(sandbox.port)]
    assert start["words"][:5] == ["HuggingFaceTB/SmolLM2-135M-Instruct", *address]
    assert "--no-enable-prefix-caching" in start["words"]
    assert "--enable-prefix-caching" not in start["words"]
    engine.signal(signal.SIGTERM)
    assert engine.wait() == -signal.SIGTERM


@pytest.mark.parametrize(
    ("words", "environment", "message"),
    [
        (["engine", "./no-such-folder"], {}, "there is no model at './no-such-folder'"),
        (["engine"], {"WARMLINE_VLLM": "/no/vllm"}, "WARMLINE_VLLM names /no/vllm"),
        (["up", "--policy", "lavish"], {}, "lavish"),
        (["up"], {"WARMLINE_PROT": "1"}, "WARMLINE_PROT"),
        (["up", "--api-key", "secret"], {}, "--api-key cannot be set"),
        (["bench", "--disable-prefix-caching"], {}, "turns prefix caching on and off itself"),
        (["bench", "one", "two"], {}, "unexpected argument 'two'"),
    ],
)
def test_bad_input_is_refused_before_an_engine_starts(sandbox, words, environment, message):
    sandbox.environment |= environment
    where = {"engine": ["--port", sandbox.port], "up": ["--port", sandbox.port, "--data-dir", sandbox.folder]}
    command = sandbox.warmline(*words, *where.get(words[0], []))
    assert command.wait() in (1, 2)
    assert message in command.stderr
    assert "Traceback" not in command.stderr
    assert sandbox.journal("start") == []
