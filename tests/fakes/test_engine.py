"""What the fake engine does beyond the contract. Other tests lean on it."""

import openai
import pytest

from tests.contract.client import CHAT, EngineClient, fresh_ids
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.messages import tool_round, user

CALLS = tool_round("one", "two")[0] | {"reasoning": "I should look."}


def test_a_reply_with_calls_is_the_same_whole_and_streamed():
    with (
        FakeEngine(reply=lambda body: CALLS, api_key="key") as engine,
        openai.OpenAI(base_url=f"{engine.url}/v1", api_key="key") as sdk,
    ):
        [whole] = sdk.chat.completions.create(model=MODEL, messages=[user("hi")]).choices
        with sdk.chat.completions.stream(model=MODEL, messages=[user("hi")]) as stream:
            [streamed] = stream.get_final_completion().choices
        with pytest.raises(openai.AuthenticationError):
            sdk.with_options(api_key="other").models.list()
    assert whole.message.to_dict() == CALLS
    assert (whole.finish_reason, streamed.finish_reason) == ("tool_calls", "tool_calls")
    assert streamed.message.reasoning == CALLS["reasoning"]
    assert [(call.id, call.function.arguments) for call in streamed.message.tool_calls] == [
        (call["id"], call["function"]["arguments"]) for call in CALLS["tool_calls"]
    ]


@pytest.mark.parametrize(("fault", "new_process"), [("evict", False), ("restart", True)])
def test_losing_the_cache(fault, new_process):
    ids = fresh_ids(40)
    with FakeEngine() as engine, EngineClient(engine.url) as client:
        assert [client.hit_tokens(ids), client.hit_tokens(ids)] == [0, 32]
        started = client.metrics().sample("process_start_time_seconds")
        getattr(engine, fault)()
        after = client.metrics()
        assert (after.sample("process_start_time_seconds") != started) == new_process
        assert (after.value("prompt_tokens_total") == 0) == new_process
        assert client.hit_tokens(ids) == 0


def test_a_template_that_rejects_answers_400():
    with FakeEngine(template="rejects") as engine, EngineClient(engine.url) as client:
        assert "alternate" in client.refusal(CHAT, messages=[user("a"), user("b")])["message"]
