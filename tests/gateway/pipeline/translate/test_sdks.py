"""The real SDKs, each through a tool loop and a follow-up turn."""

from functools import partial
from itertools import pairwise

import pytest

from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.messages import prose
from tests.support.sdk_loops import ANSWERS, LOOPS, NO_TELEMETRY, ROUNDS, Task, next_reply

KEY = "key-0123456789abcdef"
BLOCK_TOKENS = 16


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    options = {"reply": lambda body: next_reply(body["messages"]), "block_tokens": BLOCK_TOKENS}
    with FakeEngine(**options) as one, FakeEngine(**options) as other:
        gateway = RunningGateway([one.url, other.url], tmp_path_factory.mktemp("data"), keys=f"app:{KEY}")
        with gateway:
            yield gateway.wait_for_replicas(), one, other


@pytest.fixture
def run(stack, monkeypatch):
    """Gives a loop's ledger rows and prompts."""
    gateway, *engines = stack
    for name, value in NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)

    def run(loop, question, stream):
        for engine in engines:
            engine.evict()
            engine.received.clear()
        before = len(gateway.rows(outcome="ok"))
        assert list(LOOPS[loop](Task(gateway.url, KEY, MODEL, prose(1500), question, stream))) == ANSWERS
        rows = gateway.rows(before + ROUNDS + 2, outcome="ok")[before:]
        return rows, [call.prompt_ids for engine in engines for call in engine.received]

    return run


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_is_one_warm_conversation(run, loop, stream):
    rows, prompts = run(loop, f"What is the log of {loop} {stream} about?", stream)
    assert [(row.turn, row.round) for row in rows] == [(1, 1), (1, 2), (1, 3), (1, 4), (2, 1)]
    assert len({(row.conversation, row.replica) for row in rows}) == 1
    assert [row.cause for row in rows] == ["cold", None, None, None, None]
    for before, after in pairwise(rows):
        assert after.cached_tokens >= max(0.95 * before.input_tokens, before.input_tokens - BLOCK_TOKENS)
    assert all(after[: len(before)] == before for before, after in pairwise(prompts))


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_one_conversation_gives_the_same_prompts_and_ledger_totals_in_every_dialect(run, stream):
    def seen(loop):
        rows, prompts = run(loop, "What is the log about?", stream)
        names = ("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens", "sent_chars")
        return prompts, [[getattr(row, name) for name in names] for row in rows]

    chat = seen("openai_chat")
    for loop in ("openai_responses", "openai_responses_chained", "anthropic_messages"):
        assert seen(loop) == chat, loop


def test_the_tool_runner_is_refused_its_thread_once_and_then_sends_everything(stack, run):
    refused = partial(stack[0].rows, outcome="unsupported_parameter")
    before = len(refused())
    run("anthropic_tool_runner", "What is the thread about?", False)
    assert 0 < len(refused()) - before <= len(ANSWERS)
