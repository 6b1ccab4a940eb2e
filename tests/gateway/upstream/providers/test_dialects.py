"""The real SDKs, in every dialect, through a tool loop on each kind of hosted model."""

from itertools import pairwise

import pytest

from tests.support.gateway import RunningGateway
from tests.support.messages import prose
from tests.support.providers import FakeAnthropic, FakeOpenAI, hosting
from tests.support.sdk_loops import ANSWERS, LOOPS, NO_TELEMETRY, ROUNDS, Task


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with FakeOpenAI() as openai, FakeAnthropic(binds_thinking=True) as anthropic:
        providers = {"openai": openai, "anthropic": anthropic}
        hosted = {name: hosting(provider) for name, provider in providers.items()}
        with RunningGateway([], tmp_path_factory.mktemp("data"), hosted=hosted) as gateway:
            yield gateway, providers


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize(("model", "stream"), [("openai", True), ("anthropic", True), ("anthropic", False)])
def test_a_loop_is_one_cached_conversation_that_keeps_its_thinking(stack, monkeypatch, model, loop, stream):
    gateway, provider = stack[0], stack[1][model]
    for name, value in NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)
    provider.answers.clear()
    provider.refusals.clear()
    for page in range(ROUNDS):
        calls = [("read", {"page": page, "book": "the log"})]
        provider.answers.append({"thinking": "Read on." if page else "", "calls": calls})
    provider.answers += [{"text": answer} for answer in ANSWERS]
    before, question = len(gateway.rows(outcome="ok")), f"What is the log of {model} {loop} {stream} about?"
    assert list(LOOPS[loop](Task(gateway.url, "unused", model, prose(5000), question, stream))) == ANSWERS

    rows = gateway.rows(before + ROUNDS + 2, outcome="ok")[before:]
    assert not provider.refusals and [row.cause for row in rows] == ["cold", None, None, None, None]
    assert all(now.cached_tokens == last.input_tokens for last, now in pairwise(rows))
    # These two do not send the signature back.
    if model == "anthropic" and loop not in ("langchain_openai", "pydantic_ai"):
        assert [turn["content"][0]["type"] for turn in provider.bodies[-1]["messages"][1:6:2]] == [
            "thinking"
        ] * 3
