"""What vLLM refuses and clients send is served alike in the three APIs."""

import json

import pytest

from tests.fakes.template import MODEL
from tests.support.dialects import call
from tests.support.messages import user

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ASKED = {
    CHAT: {"messages": [user("hi")]},
    RESPONSES: {"input": "hi"},
    MESSAGES: {"messages": [user("hi")], "max_tokens": 9},
}
SCHEMA = {"type": "object"}


def tool(path, name):
    if path == MESSAGES:
        return {"name": name, "input_schema": SCHEMA}
    function = {"name": name, "parameters": SCHEMA}
    return {"type": "function", **({"function": function} if path == CHAT else function)}


def named(path, name):
    if path == MESSAGES:
        return {"type": "tool", "name": name}
    return {"type": "function", **({"function": {"name": name}} if path == CHAT else {"name": name})}


def mode(path, name):
    return {"type": name.replace("required", "any")} if path == MESSAGES else name


def allowed(path, how, names):
    inner = {"mode": how, "tools": [named(path, name) for name in names]}
    return {"type": "allowed_tools", **({"allowed_tools": inner} if path == CHAT else inner)}


@pytest.fixture(params=ASKED)
def path(request):
    return request.param


@pytest.fixture
def post(gateway, path):
    return lambda **fields: gateway.http.post(
        path, content=json.dumps({"model": MODEL} | ASKED[path] | fields)
    )


@pytest.fixture
def sent(post, engine):
    def sent(**fields):
        response = post(**fields)
        assert response.status_code == 200, response.text
        return engine.received[-1].body

    return sent


def test_fields_that_ask_for_nothing_do_not_reach_the_engine(path, sent):
    idle = {"tools", "tool_choice", "parallel_tool_calls", "stream_options"}
    for fields in (
        {"tools": []},
        {"tools": None, "tool_choice": mode(path, "auto")},
        {"tools": [], "tool_choice": mode(path, "none"), "parallel_tool_calls": False},
        {"stream": False, "stream_options": {"include_usage": True}},
    ):
        assert not idle & sent(**fields).keys(), fields
    assert idle & sent(tools=[tool(path, "read")], tool_choice=None).keys() == {"tools"}


def test_a_choice_of_a_tool_that_is_not_offered_is_refused(path, post, engine):
    for fields in (
        {"tool_choice": mode(path, "required")},
        {"tools": [], "tool_choice": named(path, "read")},
        {"tools": [tool(path, "read")], "tool_choice": named(path, "write")},
    ):
        response = post(**fields)
        assert response.status_code == 400 and "`tools` does not have" in response.text, fields
    assert not engine.received


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_allowed_tools(path, post, sent):
    tools = [tool(path, name) for name in "abc"]
    for how, names, shown, choice in (
        ("auto", "ca", "ac", "auto"),
        ("required", "ab", "ab", "required"),
        ("required", "b", "abc", named(CHAT, "b")),
        ("auto", "", "", None),
    ):
        body = sent(tools=tools, tool_choice=allowed(path, how, names))
        assert "".join(each["function"]["name"] for each in body.get("tools", ())) == shown
        assert body.get("tool_choice") == choice
    for how, names in (("auto", "ax"), ("required", "")):
        assert post(tools=tools, tool_choice=allowed(path, how, names)).status_code == 400


def test_an_output_limit_over_the_context_is_left_out(path, sent):
    limits = {CHAT: ("max_tokens", "max_completion_tokens"), RESPONSES: ("max_output_tokens",)}
    for name in limits.get(path, ("max_tokens",)):
        assert not set(limits[CHAT]) & sent(**{name: 64_000}).keys()
        assert 8191 in map(sent(**{name: 8191}).get, limits[CHAT])


def test_an_output_limit_that_the_engine_takes_holds_under_a_smaller_offered_context(start):
    gateway, engine = start(settings={"context_tokens": 1000}, context_tokens=4000)
    for limit, kept in ((2000, 2000), (4001, None)):
        assert gateway.chat([user("hi")], max_tokens=limit).status_code == 200
        assert engine.received[-1].body.get("max_tokens") == kept


def test_a_lone_surrogate_in_arguments_is_mended_and_one_spelled_in_a_result_is_not(path, sent):
    value = {"cut": "a \ud83d", "\udc00": "😀", "spelled": "\\ud83d"}
    arguments, result = json.dumps(value), "\\ud83d"
    history = {
        CHAT: [
            {"role": "assistant", "content": None, "tool_calls": [call("read", arguments)]},
            {"role": "tool", "tool_call_id": "c1", "content": result},
        ],
        RESPONSES: [
            {"type": "function_call", "call_id": "c1", "name": "read", "arguments": arguments},
            {"type": "function_call_output", "call_id": "c1", "output": result},
        ],
        MESSAGES: [
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "c1", "name": "read", "input": value}],
            },
            user([{"type": "tool_result", "tool_use_id": "c1", "content": result}]),
        ],
    }[path]
    # The second time, all of it is remembered.
    for _ in range(2):
        *_, called, answered = sent(**{"input" if path == RESPONSES else "messages": [user("hi"), *history]})[
            "messages"
        ]
        mended = json.loads(called["tool_calls"][0]["function"]["arguments"])
        assert mended == {"cut": "a \ufffd", "\ufffd": "😀", "spelled": "\\ud83d"}
        assert answered["content"] == result


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_null_result_is_an_empty_one(path, sent):
    history = {
        CHAT: [
            {"role": "assistant", "tool_calls": [call("read", "{}")]},
            {"role": "tool", "tool_call_id": "c1", "content": None},
        ],
        MESSAGES: [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c1", "name": "read", "input": {}}]},
            user([{"type": "tool_result", "tool_use_id": "c1", "content": None}]),
        ],
    }[path]
    assert sent(messages=[user("hi"), *history])["messages"][-1] == {
        "role": "tool",
        "tool_call_id": "c1",
        "content": "",
    }
