"""`warmline bench` with the real gateway and a fake vLLM."""

import signal

import pytest

from tests.fakes.background import wait_until
from tests.fakes.engine import PREFILL_S_PER_TOKEN


def test_bench_compares_two_fresh_stacks_whatever_the_users_gateway_settings(sandbox):
    sandbox.environment |= {"WARMLINE_CONFIG": "/no/such/file.yaml", "WARMLINE_POLICY": "no-such-policy"}
    bench = sandbox.warmline("bench")
    assert bench.wait() == 0, bench.stderr

    agent, chat = [line.split()[1:] for line in bench.stdout.splitlines() if line.startswith("Total")]
    for row, least_ratio in [(agent, 6), (chat, 8)]:
        sent, off, on, off_s, on_s, saved_s, _, _ = (float(cell.replace(",", "")) for cell in row)
        assert sent == off > least_ratio * on
        expected_s = [tokens * PREFILL_S_PER_TOKEN for tokens in (off, on, off - on)]
        assert [off_s, on_s, saved_s] == pytest.approx(expected_s, abs=0.01)
    assert "CPU seconds" in bench.stdout
    assert "GPU seconds" not in bench.stdout
    assert "Measured on vLLM (version fake), HuggingFaceTB/SmolLM2-135M-Instruct" in bench.stdout

    assert ["--no-enable-prefix-caching" in start["words"] for start in sandbox.journal("start")] == [
        False,
        True,
    ]
    assert sandbox.processes() == []
    assert list((sandbox.folder / "tmp").iterdir()) == []


def test_an_interrupted_bench_leaves_nothing_behind(sandbox):
    bench = sandbox.warmline("bench", "--fault", "hang")
    wait_until(lambda: sandbox.journal("start"))
    bench.signal(signal.SIGTERM)
    assert bench.wait() != 0
    assert "Traceback" not in bench.stderr
    assert sandbox.processes() == []
    assert list((sandbox.folder / "tmp").iterdir()) == []
