"""/v1/responses on the wire."""

import json
from itertools import groupby

import openai
import pydantic
import pytest

from tests.fakes.template import MODEL
from tests.support.dialects import Responses, call, scripted
from tests.support.messages import assistant, prose, system, user

SCHEMA = {"type": "object", "properties": {"b": {"type": "string"}, "a": {"type": "number"}}}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AAAA", "detail": "auto"}
IMAGE_PART = {"type": "image_url", "image_url": {"url": IMAGE["image_url"]}}
CALL = {"type": "function_call", "call_id": "c1", "name": "read", "arguments": "{}"}
THOUGHT = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "t"}]}


def tool(name="read"):
    return {"type": "function", "name": name, "parameters": SCHEMA}


def function(name="read"):
    return {"type": "function", "function": {"name": name, "parameters": SCHEMA}}


def output(content):
    return {"type": "function_call_output", "call_id": "c1", "output": content}


@pytest.fixture
def api(gateway, engine):
    return Responses(gateway)


@pytest.mark.parametrize(
    ("fields", "chat"),
    [
        ({"instructions": "s", "metadata": {"a": "b"}}, {"messages": [system("s"), user("hi")]}),
        (
            {"input": [user([{"type": "input_text", "text": "a"}, IMAGE])]},
            {"messages": [user([{"type": "text", "text": "a"}, IMAGE_PART])]},
        ),
        (
            {"input": [user("q"), THOUGHT, assistant("a"), CALL, CALL, output([IMAGE]), output("y")]},
            {
                "messages": [
                    user("q"),
                    assistant("a") | {"reasoning": "t", "tool_calls": [call("read", "{}")] * 2},
                    {
                        "role": "tool",
                        "tool_call_id": "c1",
                        "content": "The result is in the images that follow.",
                    },
                    {"role": "tool", "tool_call_id": "c1", "content": "y"},
                    user([IMAGE_PART]),
                ]
            },
        ),
        (
            {"input": [user("q"), assistant("a"), assistant("b"), user("r")]},
            {"messages": [user("q"), assistant("a"), assistant("b"), user("r")]},
        ),
        (
            {"max_output_tokens": 50, "reasoning": {"effort": "low"}, "temperature": 0, "top_k": 2},
            {"max_tokens": 50, "reasoning_effort": "low", "temperature": 0, "top_k": 2},
        ),
        ({"text": {"format": {"type": "json_object"}}}, {"response_format": {"type": "json_object"}}),
        ({"tools": [], "tool_choice": "auto", "background": False, "include": [], "prompt": None}, {}),
        (
            {
                "tools": [tool()],
                "tool_choice": {"type": "function", "name": "read"},
                "parallel_tool_calls": False,
            },
            {
                "tools": [function()],
                "tool_choice": {"type": "function", "function": {"name": "read"}},
                "parallel_tool_calls": False,
            },
        ),
        (
            {
                "tools": [tool(), tool("write")],
                "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [tool("write")]},
            },
            {"tools": [function("write")], "tool_choice": "auto"},
        ),
    ],
)
def test_a_request_becomes_a_chat_request(api, engine, fields, chat):
    api.create(**fields)
    assert engine.received[-1].body == {"model": MODEL, "messages": [user("hi")]} | chat


@pytest.mark.parametrize(
    ("fields", "param", "named"),
    [
        ({"background": True}, "background", "background mode"),
        ({"tools": [tool(), {"type": "apply_patch"}]}, "tools[1]", "`apply_patch`"),
        ({"tools": [{"type": "mcp", "server_label": "m"}]}, "tools[0]", "`mcp`"),
        ({"tools": [tool(), tool()]}, "tools[1]", "earlier tool"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice", "`file_search`"),
        ({"tool_choice": "required"}, "tool_choice", "does not have"),
        ({"conversation": "conv_1"}, "conversation", "Conversations"),
        ({"prompt": {"id": "p"}}, "prompt", "stored prompts"),
        ({"include": ["message.output_text.logprobs"]}, "include", "logprobs"),
        ({"input": [user([{"type": "input_smell"}])]}, "input[0].content[0]", "`input_smell`"),
        ({"input": [user("q"), {"type": "shell_call"}]}, "input[1]", "`shell_call`"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0]", "call_id"),
        ({"input": [3]}, "input[0]", "object"),
        ({"input": []}, "input", "empty"),
        ({"model": ...}, "model", "required"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "object"),
        ({"truncation": "sometimes"}, "truncation", "sometimes"),
        ({"vllm_xargs": {}}, "vllm_xargs", "allow_fields"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(api, engine, fields, param, named):
    response = api.post(**fields)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert named in error["message"] and not engine.received


def test_routes_that_cannot_be_served_are_refused_by_name(api):
    assert "compaction" in api.post("/compact").json()["error"]["message"]
    assert "background" in api.post("/resp_1/cancel").json()["error"]["message"]
    assert api.get(api.create()["id"], stream="true").json()["error"]["param"] == "stream"


def test_a_stream_tells_each_item_in_full_and_in_order(api, engine):
    engine.reply = {"reasoning": "Let me", "content": "One moment", "tool_calls": [call("read", '{"a": 1}')]}
    events = api.stream(tools=[tool()])

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def stream(name):
        return [f"{name}.delta", f"{name}.done"]

    texts = [
        item("content_part.added", *stream(name), "content_part.done")
        for name in ("reasoning_text", "output_text")
    ]
    expected = [
        "created",
        "in_progress",
        *texts[0],
        *texts[1],
        *item(*stream("function_call_arguments")),
        "completed",
    ]
    assert [
        kind for kind, _ in groupby(event["type"].removeprefix("response.") for event in events)
    ] == expected
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    response = events[-1]["response"]
    assert [e["item"] for e in events if e["type"] == "response.output_item.done"] == response["output"]
    for index, whole in enumerate(["Let me", "One moment", '{"a": 1}']):
        deltas = [e for e in events if "delta" in e and e["output_index"] == index]
        assert "".join(e["delta"] for e in deltas) == whole
        assert {e["item_id"] for e in deltas} == {response["output"][index]["id"]}
    sent = engine.received[-1]
    assert response["usage"]["input_tokens"] == sent.prompt_tokens
    assert response["usage"]["input_tokens_details"]["cached_tokens"] == sent.cached_tokens
    assert api.get(response["id"]).json() == response


def test_line_breaks_in_a_request_do_not_break_its_events(gateway, engine, sdk):
    body = json.dumps({"model": MODEL, "input": "hi", "tools": [tool()], "stream": True}, indent=2)
    lines = gateway.http.post("/v1/responses", content=body.replace("\n", "\r\n")).text.splitlines()
    assert json.loads(lines[1].removeprefix("data: "))["response"]["tools"] == [tool()]


def test_a_tools_output_schema_reaches_the_model(api, engine):
    response = api.post(tools=[tool() | {"description": "Reads.", "output_schema": {"type": "array"}}])
    description = engine.received[-1].body["tools"][0]["function"]["description"]
    assert description == 'Reads.\n\nIts result follows this JSON schema: {"type": "array"}'
    assert "x-warmline-ignored" not in response.headers


def test_custom_tools_and_namespaces_are_offered_as_functions(api, engine):
    patch = {
        "type": "custom",
        "name": "patch",
        "format": {"type": "grammar", "syntax": "regex", "definition": "a+"},
    }
    tools = [patch, {"type": "namespace", "name": "fs", "description": "Files.", "tools": [tool()]}]
    calls = [call("patch", '{"input": "a\\n\\"b"}'), call("fs__read", "{}", "c2")]
    engine.reply = {"tool_calls": calls}
    events = api.stream(tools=tools)
    custom, member = events[-1]["response"]["output"]
    assert (custom["type"], custom["input"]) == ("custom_tool_call", 'a\n"b')
    assert [e["delta"] for e in events if e["type"] == "response.custom_tool_call_input.delta"] == ['a\n"b']
    assert (member["namespace"], member["name"]) == ("fs", "read")
    offered = [tool["function"] for tool in engine.received[-1].body["tools"]]
    assert [f["name"] for f in offered] == ["patch", "fs__read"] and "a+" in offered[0]["description"]

    results = [output("ok") | {"type": "custom_tool_call_output"}, output("ok") | {"call_id": "c2"}]
    api.create(tools=tools, input=[user("hi"), custom, member, *results])
    resent = engine.received[-1].body["messages"][1]["tool_calls"]
    assert resent == [call("patch", '{"input":"a\\n\\"b"}'), calls[1]]


def test_structured_output_is_parsed_by_the_sdk(gateway, engine, sdk):
    class City(pydantic.BaseModel):
        name: str

    engine.reply = '{"name": "Oslo"}'
    assert (
        sdk(gateway).responses.parse(model=MODEL, input="hi", text_format=City).output_parsed.name == "Oslo"
    )
    wanted = engine.received[-1].body["response_format"]["json_schema"]
    assert (wanted["name"], wanted["strict"], wanted["schema"]["required"]) == ("City", True, ["name"])


def test_an_answer_that_is_cut_off_is_incomplete_and_can_be_continued(api):
    last = api.stream(max_output_tokens=2)[-1]
    response = last["response"]
    assert (last["type"], response["output"][0]["status"]) == ("response.incomplete", "incomplete")
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert api.create(previous_response_id=response["id"])["status"] == "completed"


def test_a_stream_that_fails_is_failed_and_not_stored(api, engine, sdk):
    engine.script += [scripted({"content": "a"}, finish=None, then=b"")] * 2
    *_, error, failed = api.stream()
    assert (error["type"], error["code"], failed["type"]) == ("error", "replica_failed", "response.failed")
    assert api.get(failed["response"]["id"]).status_code == 404
    with pytest.raises(openai.APIError, match="The call failed"):
        list(sdk(api.gateway).responses.create(**api.defaults, stream=True))


def test_a_hosted_models_signature_goes_out_and_comes_back(api, engine):
    engine.script.append(scripted({"reasoning_signature": "wl1.s"}, {"content": "a"}))
    api.create(previous_response_id=api.stream()[-1]["response"]["id"])
    assert engine.received[-1].body["messages"][1] == assistant("a") | {"reasoning_signature": "wl1.s"}


def test_truncation_is_off_unless_it_is_asked_for(api):
    items = [say(prose(2000, n)) for n in range(15) for say in (user, assistant)] + [user("hi")]
    assert "cuts=" in api.post(input=items, truncation="auto").headers["x-warmline-edits"]
    error = api.post(input=items).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")


def test_tokens_are_counted_with_the_previous_response(api, engine, sdk):
    ask = {"model": MODEL, "input": prose(900), "previous_response_id": api.create(input=prose(3000))["id"]}
    counted = sdk(api.gateway).responses.input_tokens.count(**ask).input_tokens
    assert counted == pytest.approx(api.create(**ask)["usage"]["input_tokens"], rel=0.02)


@pytest.mark.parametrize("stream", [False, True])
def test_a_miss_is_explained_against_a_response(api, stream):
    ask = {"input": prose(900, stream), "instructions": prose(900)}
    first = api.create(**ask)
    changed = ask | {"tools": [tool()], "prompt_cache_options": {"comparison_response_id": first["id"]}}
    response = api.stream(**changed)[-1]["response"] if stream else api.create(**changed)
    assert response["prompt_cache_diagnostics"]["reason"] == "tools_changed"
