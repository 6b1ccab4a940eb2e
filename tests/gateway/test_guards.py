"""A tool loop that trips a guard, against a model that wants to go on."""

import pytest

from gateway.protocol.text_only import OPENING
from tests.fakes.engine import Refused
from tests.fakes.template import MODEL
from tests.support.messages import tool_round, user
from tests.support.talk import TOOLS, Talk, calling

AGENT = {"x-warmline-policy": "agent"}
LOOP = [user("Find it."), *tool_round("nothing") * 3]


def obedient(body):
    return (
        "It is not there." if "Do not call a tool" in body["messages"][-1]["content"] else calling(path="a")
    )


def stubborn(body):
    return (
        " it is not there."
        if body.get("continue_final_message")
        else calling(path="a") | {"content": "Again."}
    )


def incorrigible(_):
    return '<tool_call>\n{"name": "read", "arguments": {"path": '


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("model", "text", "outcomes"),
    [
        (obedient, "It is not there.", ["ok"]),
        (stubborn, f"{OPENING} it is not there.", ["ok", "retried"]),
        (incorrigible, "I had to stop using tools before I reached an answer.", ["ok", "retried"]),
    ],
)
def test_the_client_gets_text(start, sdk, stream, model, text, outcomes):
    gateway, engine = start(reply=model)
    completions = sdk(gateway).chat.completions
    request = {"model": MODEL, "messages": LOOP, "tools": TOOLS, "extra_headers": AGENT}
    if stream:
        with completions.stream(**request, stream_options={"include_usage": True}) as events:
            completion = events.until_done().current_completion_snapshot
    else:
        completion = completions.create(**request)
    [choice] = completion.choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (text, None, "stop")
    assert completion.usage.prompt_tokens == engine.received[-1].prompt_tokens
    assert all(call.body["tools"] == TOOLS and "tool_choice" not in call.body for call in engine.received)
    rows = gateway.rows(len(outcomes))
    assert sorted((row.outcome, row.guard) for row in rows) == [(outcome, "repeats") for outcome in outcomes]
    assert sum(row.input_tokens for row in rows) == sum(call.prompt_tokens for call in engine.received)


def test_a_guard_costs_no_cache_and_the_next_turn_may_call_tools_again(start):
    gateway, engine = start(reply=stubborn, settings={"policies": {"agent": {"max_rounds": 4}}})
    talk = Talk(gateway, tools=TOOLS, headers=AGENT).after(1)
    while "tool_calls" in talk.messages[-1]:
        response = talk.answer_calls()
    assert (len(talk.responses), response.headers["x-warmline-guard"]) == (5, "rounds")
    assert "all 4 rounds" in engine.received[-2].body["messages"][-1]["content"]
    talk.ask()
    assert "tool_calls" in talk.messages[-1]
    assert talk.stayed() and not any(talk.misses())


@pytest.mark.parametrize(
    ("headers", "tool_choice"),
    [({}, "auto"), (AGENT, "required"), (AGENT, {"type": "function", "function": {"name": "read"}})],
)
def test_it_is_only_reported_under_other_policies_or_a_required_call(start, headers, tool_choice):
    gateway, engine = start(reply=obedient)
    response = gateway.chat(LOOP, headers, tools=TOOLS, tool_choice=tool_choice)
    assert response.json()["choices"][0]["message"]["tool_calls"]
    assert engine.received[0].body["messages"] == LOOP
    assert response.headers["x-warmline-guard"] == gateway.row_of(response).guard == "repeats_reported"


def test_an_engine_that_will_not_continue_a_message_leaves_the_first_answer(start):
    def refusing(body):
        if body.get("continue_final_message"):
            raise Refused("continue_final_message is not supported")
        return stubborn(body)

    gateway, _ = start(reply=refusing)
    message = gateway.chat(LOOP, AGENT, tools=TOOLS).json()["choices"][0]["message"]
    assert message == {"role": "assistant", "content": "Again."}
