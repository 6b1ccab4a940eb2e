"""What the gateway adds and translates, against each model's real rendering."""

import json
import re

import pytest

from gateway.prompt.capabilities import EFFORTS
from gateway.protocol.text_only import OPENING
from tests.fakes.background import wait_until
from tests.frontend.models import MODELS
from tests.support.messages import assistant, user

each_model = pytest.mark.parametrize("name", MODELS)
with_tools = pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.call])
SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}
FUNCTION = {"name": "look_up", "description": "Search.", "parameters": SCHEMA}
NO_THINKING = {"type": "disabled"}
# These cannot go on with a begun answer. This is how each opens a new one.
NEW_ANSWER = {"gpt-oss": "<|channel|>final<|message|>", "r1-distill": "Easy.</think>"}


@pytest.fixture
def ask(gateway, frontends, name):
    """Make a call that must succeed. Gives the response and the last prompt."""

    def ask(path, *outputs, policy="default", **fields):
        frontends[name].script(*outputs)
        limit = {"max_tokens": 200} if path == "messages" else {}
        body, headers = {"model": name, **limit, **fields}, {"x-warmline-policy": policy}
        response = gateway.http.post(f"/v1/{path}", json=body, headers=headers)
        assert response.is_success, (fields, response.text)
        return response, frontends[name].script()[-1]

    return ask


@each_model
def test_every_way_to_ask_for_thinking_is_taken(ask):
    for effort in EFFORTS:
        ask("responses", input="Hello.", reasoning={"effort": effort})
    for thinking in (NO_THINKING, {"type": "enabled", "budget_tokens": 100}):
        for effort in (None, "max"):
            ask("messages", messages=[user("Hello.")], thinking=thinking, output_config={"effort": effort})


@pytest.mark.parametrize(
    ("name", "asked", "shown"),
    [
        ("qwen3_8", "high", "set to xhigh"),
        ("qwen3_8", "minimal", "set to low"),
        ("gpt-oss", "none", "Reasoning: low"),
        ("gpt-oss", "max", "Reasoning: high"),
        ("glm-5_3", "minimal", "Effort: Low"),
        ("mistral-medium", "low", '"high"'),
        ("mistral-medium-jinja", "none", '"none"'),
    ],
)
def test_an_effort_that_the_template_lacks_becomes_the_nearest(ask, asked, shown):
    assert shown in ask("responses", input="Hello.", reasoning={"effort": asked})[1]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_8", "gemma-4", "glm-5_1", "gpt-oss", "mistral-medium"])
def test_thinking_is_turned_on_and_off(ask):
    on, off = (
        ask("messages", messages=[user("Hello.")], thinking=thinking)[1]
        for thinking in ({"type": "adaptive"}, NO_THINKING)
    )
    assert on != off


@pytest.mark.parametrize("name", ["qwen3_8"])
def test_a_chat_clients_own_effort_is_left_to_the_engine(gateway, name):
    response = gateway.chat([user("Hello.")], model=name, reasoning_effort="high")
    assert response.status_code == 400 and "Unexpected reasoning effort high" in response.text


def lost_words(sent, prompt):
    return [word for word in re.findall(r"WORD\d+", json.dumps(sent)) if word not in prompt]


@each_model
@pytest.mark.parametrize("policy", ["default", "observe"])
def test_any_order_of_responses_items_is_taken(ask, policy):
    items = [
        {"role": "developer", "content": "WORD1"},
        assistant("Hello."),
        user("WORD2"),
        user("WORD3"),
        assistant("First."),
        assistant("WORD4"),
        {"role": "developer", "content": "Be brief."},
        user("WORD5"),
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Cut off while thinking"}]},
        user([{"type": "input_text", "text": "WORD6"}, {"type": "input_text", "text": "WORD7"}]),
    ]
    _, prompt = ask("responses", policy=policy, instructions="Be kind.", input=items)
    assert lost_words(items, prompt) == []
    assert "WORD8" in ask("responses", policy=policy, input=[*items, assistant("WORD8")])[1]


@with_tools
def test_an_agents_messages_are_taken(ask):
    def use(number):
        return {"type": "tool_use", "id": f"toolu_{number}", "name": "look_up", "input": {"query": "a"}}

    def result(number, content):
        return {"type": "tool_result", "tool_use_id": f"toolu_{number}", "content": content}

    thought = {"type": "thinking", "thinking": "Two searches.", "signature": "unsigned"}
    messages = [
        user("WORD1"),
        assistant([thought, {"type": "text", "text": "WORD7"}, use(1), use(2)]),
        user([result(1, "WORD2"), result(2, ""), {"type": "text", "text": "WORD3"}]),
        assistant([use(3)]),
        user([result(3, "WORD4")]),
        {"role": "system", "content": "WORD5"},
    ]
    tools = [{"name": "look_up", "input_schema": SCHEMA}]
    _, prompt = ask("messages", system="WORD6", messages=messages, tools=tools)
    assert lost_words(messages, prompt) == []


@each_model
def test_tools_reach_the_model_or_the_client_is_told(ask, name):
    response, prompt = ask("responses", input="Hello.", tools=[{"type": "function", **FUNCTION}])
    told = response.headers.get("x-warmline-ignored") == "tools"
    assert ("look_up" in prompt, told) == ((True, False) if MODELS[name].call else (False, True))


@with_tools
def test_every_kind_of_responses_tool_is_taken(ask):
    tools = [
        {"type": "function", "name": "bare"},
        {"type": "function", "strict": False, **FUNCTION},
        {"type": "custom", "name": "patch"},
        {"type": "namespace", "name": "files", "tools": [{"type": "function", **FUNCTION}]},
        {"type": "namespace", "name": "long" * 15, "tools": [{"type": "function", **FUNCTION}]},
    ]
    assert "files__look_up" in ask("responses", input="Hello.", tools=tools)[1]


def goes_on(name, prompt, begun):
    _, found, rest = prompt.rpartition(begun)
    return found and ("Go on from exactly" in rest if name in NEW_ANSWER else not rest)


@each_model
def test_a_begun_answer_is_gone_on_with(ask, name):
    messages = [user("Count."), assistant("One, two,")]
    output = NEW_ANSWER.get(name, "") + " three."
    for stream in (False, True):
        response, prompt = ask("messages", output, messages=messages, stream=stream)
        assert goes_on(name, prompt, "One, two,")
        assert "three." in "".join(re.findall(r'"text":"(.*?)"', response.text))


@with_tools
def test_a_guard_gets_an_answer_from_a_model_that_goes_on_calling(ask, name):
    def round_(number):
        call = {"type": "function_call", "call_id": f"call_{number}", "name": "look_up", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": f"call_{number}", "output": "Nothing."}]

    items = [user("Find it."), *round_(1), *round_(2), *round_(3)]
    answer = NEW_ANSWER.get(name, "") + " it is not there."
    tools, effort = [{"type": "function", **FUNCTION}], {"effort": "none"}
    response, prompt = ask(
        "responses", MODELS[name].call, answer, policy=name, input=items, tools=tools, reasoning=effort
    )
    assert goes_on(name, prompt, OPENING)
    assert response.json()["output"][-1]["content"][0]["text"] == f"{OPENING} it is not there."


@each_model
def test_notes_cuts_summaries_and_warming_are_taken(gateway, ask, name):
    """The client's own history is of the plainest form, so any refusal is the gateway's doing."""
    has_system, has_tools = name != "gemma-2", bool(MODELS[name].call)
    tools = {"tools": [{"type": "function", "function": FUNCTION}]} if has_tools else {}
    history, edits = [], ""
    for turn in range(6):
        rules = [{"role": "system", "content": f"Mood: <volatile>{turn}</volatile>."}] * has_system
        history.append(user(f"Question {turn} for {name}."))
        if has_tools:
            function, call_id = {"name": "look_up", "arguments": "{}"}, f"call0000{turn}"
            call = {"id": call_id, "type": "function", "function": function}
            history.append(assistant("") | {"tool_calls": [call]})
            history.append({"role": "tool", "tool_call_id": call_id, "content": "word " * 1000})
        response, _ = ask("chat/completions", policy=name, messages=[*rules, *history], **tools)
        gateway.row_of(response)
        wait_until(gateway.has_no_background_work)
        edits += response.headers["x-warmline-edits"]
        history.append(assistant("Done."))
    assert "dropped" in edits and ("volatile_moved" in edits, "cleared" in edits) == (has_system, has_tools)
    own = {(row.kind, row.outcome) for row in gateway.rows(model=name) if row.kind != "client"}
    assert own == {("summary", "ok"), ("warm", "ok")}
