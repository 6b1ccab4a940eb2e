"""/v1/messages on the wire."""

import anthropic
import pytest

from tests.fakes.engine import Refused
from tests.fakes.template import MODEL
from tests.support.dialects import Messages, call, scripted
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, prose, system, user
from tests.support.providers import FakeAnthropic, hosting

SCHEMA = {"type": "object", "properties": {"b": {"type": "string"}, "a": {"type": "number"}}}
TOOL = {"name": "read", "description": "Reads.", "input_schema": SCHEMA}
FUNCTION = {"type": "function", "function": {"name": "read", "description": "Reads.", "parameters": SCHEMA}}
MARK = {"cache_control": {"type": "ephemeral"}}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
IMAGE_PART = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
USE = {"type": "tool_use", "id": "c1", "name": "read", "input": {"b": "é", "a": 1.5}}
CALLED = {"role": "assistant", "content": "", "tool_calls": [call("read", '{"b":"\\u00e9","a":1.5}')]}


def text(words):
    return {"type": "text", "text": words}


def result(content, **more):
    return {"type": "tool_result", "tool_use_id": "c1", "content": content, **more}


def told(content):
    return {"role": "tool", "tool_call_id": "c1", "content": content}


@pytest.fixture
def api(gateway, engine):
    return Messages(gateway)


@pytest.fixture
def client(gateway, engine):
    with anthropic.Anthropic(base_url=gateway.url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.mark.parametrize(
    ("turns", "chat"),
    [
        ([user([text("a") | MARK])], [user("a")]),
        ([user("a"), user([IMAGE])], [user([text("a"), IMAGE_PART])]),
        ([user("a\ud83d")], [user("a\ufffd")]),
        (
            [user([{"type": "document", "title": "T", "source": {"type": "text", "data": "d"}}])],
            [user([text("Title: T"), text("d")])],
        ),
        (
            [user("q"), assistant([USE]), user([result([text("x"), text("y")]), text("go on")])],
            [user("q"), CALLED, told("x\ny"), user("go on")],
        ),
        (
            [user("q"), assistant([USE]), user([result("no such file", is_error=True)])],
            [user("q"), CALLED, told("Error:\nno such file")],
        ),
        (
            [user("q"), assistant([USE, USE]), user([result([text("x"), IMAGE]), result(None)]), system("s")],
            [
                user("q"),
                CALLED | {"tool_calls": CALLED["tool_calls"] * 2},
                *(told("x"), told(""), user([IMAGE_PART]), system("s")),
            ],
        ),
        (
            [
                user("q"),
                assistant([{"type": "thinking", "thinking": "t", "signature": "x"}, text("a")]),
                user("r"),
            ],
            [user("q"), assistant("a") | {"reasoning": "t"}, user("r")],
        ),
        (
            [user("q"), system("s") | {"clear_at": "next_user_message"}, assistant("a"), user("r")],
            [user("q"), assistant("a"), user("r")],
        ),
    ],
)
def test_turns_become_chat_messages(api, engine, turns, chat):
    api.create(messages=turns)
    assert engine.received[-1].body["messages"] == chat


@pytest.mark.parametrize(
    ("fields", "chat"),
    [
        ({"system": "s"}, {"messages": [system("s"), user("hi")]}),
        ({"tools": [TOOL | MARK], "metadata": {"user_id": "u"}, **MARK}, {"tools": [FUNCTION]}),
        (
            {"tools": [TOOL], "tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tools": [FUNCTION], "tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tools": [TOOL], "tool_choice": {"type": "tool", "name": "read"}},
            {"tools": [FUNCTION], "tool_choice": {"type": "function", "function": {"name": "read"}}},
        ),
        ({"tools": [], "tool_choice": {"type": "auto"}, "thread": None}, {}),
        ({"stop_sequences": ["x"], "top_k": 3, "seed": 1}, {"stop": ["x"], "top_k": 3, "seed": 1}),
        ({"thinking": {"type": "disabled"}}, {"chat_template_kwargs": {"enable_thinking": False}}),
        (
            {"output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}}},
            {
                "reasoning_effort": "low",
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "output", "schema": SCHEMA, "strict": True},
                },
            },
        ),
        ({"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}, {}),
        (
            {"messages": [user("hi"), assistant("{")]},
            {
                "messages": [user("hi"), assistant("{")],
                "continue_final_message": True,
                "add_generation_prompt": False,
            },
        ),
    ],
)
def test_fields_become_chat_fields(api, engine, fields, chat):
    api.create(**fields)
    assert engine.received[-1].body == api.defaults | chat


def test_a_limit_on_the_answer_may_exceed_the_context(api, engine):
    assert api.create(max_tokens=32_000)["stop_reason"] == "end_turn"
    assert len(engine.received) == 1


def test_a_hint_without_effect_is_named(api):
    response = api.post(thinking={"type": "enabled", "budget_tokens": 2000})
    assert response.headers["x-warmline-ignored"] == "thinking.budget_tokens"
    assert "x-warmline-ignored" not in api.post(**MARK).headers


@pytest.mark.parametrize("stream", [False, True])
def test_a_budget_for_thinking_is_sent_until_the_engine_refuses_one(start, stream):
    def refusing(message):
        async def refuse(_):
            raise Refused(message)

        return refuse

    def budgets_sent(status=200, ignored=None):
        engine.received.clear()
        response = api.post(thinking={"type": "enabled", "budget_tokens": 2000}, stream=stream)
        assert (response.status_code, response.headers.get("x-warmline-ignored")) == (status, ignored)
        return [received.body.get("thinking_token_budget") for received in engine.received]

    gateway, engine = start(template="strips_reasoning")
    api = Messages(gateway)
    assert budgets_sent() == [2000]
    engine.script.append(refusing("1 validation error: {'top_k': 'x', 'thinking_token_budget': 2000}"))
    assert budgets_sent(400) == [2000]
    engine.script.append(refusing("thinking_token_budget is set but reasoning_config is not configured."))
    assert budgets_sent(ignored="thinking.budget_tokens") == [2000, None]
    assert budgets_sent(ignored="thinking.budget_tokens") == [None]


def test_thinking_only_between_tools_is_thinking_off(api, engine):
    for kind in ("between_tools", "disabled"):
        api.create(thinking={"type": kind})
    assert engine.received[0].body == engine.received[1].body


def test_a_hosted_anthropic_model_gets_the_thinking_that_was_asked_for(running, tmp_path):
    provider, thinking = running(FakeAnthropic()), {"type": "enabled", "budget_tokens": 1024}
    gateway = running(RunningGateway([], tmp_path, hosted={"far": hosting(provider)}))
    response = Messages(gateway).post(model="far", max_tokens=2000, thinking=thinking)
    assert response.is_success and "x-warmline-ignored" not in response.headers
    assert provider.bodies[-1]["thinking"] == thinking


def test_a_hosted_model_that_reads_a_pdf_gets_it(running, tmp_path):
    provider = running(FakeAnthropic())
    gateway = running(RunningGateway([], tmp_path, hosted={"far": hosting(provider)}))
    source = {"type": "base64", "media_type": "application/pdf", "data": "JVBERi0="}
    document = {"type": "document", "source": source, "title": "Invoice"}
    assert "warmline_removed" not in Messages(gateway).create(model="far", messages=[user([document])])
    assert provider.bodies[-1]["messages"][0]["content"][0].items() >= document.items()


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
        ({"mcp_servers": [{"name": "m"}]}, "mcp_servers"),
        ({"container": "c"}, "container"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"messages": [user([{"type": "document", "source": {"type": "scroll"}}])]}, "content[0].source"),
        ({"messages": [user([{"type": "image", "source": {"type": "film"}}])]}, "`film`"),
        ({"messages": [user("q"), assistant([{"type": "image"}])]}, "`image`"),
        ({"messages": [user([{"type": "text", "text": 1}])]}, "messages[0].content[0]"),
        ({"messages": [user([{"text": "a"}])]}, "needs a `type`"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0]"),
        ({"messages": []}, "messages"),
        ({"max_tokens": ...}, "max_tokens"),
        ({"tool_choice": {"type": "any"}}, "tool_choice"),
        ({"n": 2}, "`n`"),
        ({"chat_template": "x"}, "allow_fields"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(api, engine, fields, named):
    response = api.post(**fields)
    error = anthropic.types.ErrorResponse.model_validate(response.json()).error
    assert (response.status_code, error.type) == (400, "invalid_request_error")
    assert named in error.message and not engine.received


def test_a_thread_gets_the_refusal_that_makes_the_sdk_resend(api):
    response = api.post(thread={"type": "continue", "previous_message_id": "msg_1"}, messages=...)
    assert response.status_code == 400
    assert response.json()["error"]["details"] == {"error_code": "thread_unsupported_request"}


def test_every_error_has_anthropics_shape(start, api):
    keyed, _ = start(settings={"keys": "a:a-0123456789abcdef"})
    too_long = api.post(messages=[user(prose(60_000))])
    responses = {
        "authentication_error": Messages(keyed, {"x-api-key": "wrong"}).post(),
        "permission_error": Messages(api.gateway, {"origin": "http://other.example"}).post(),
        "not_found_error": api.post(model="other"),
        "invalid_request_error": too_long,
    }
    for kind, response in [*responses.items(), ("not_found_error", api.post("/batches"))]:
        assert anthropic.types.ErrorResponse.model_validate(response.json()).error.type == kind
    assert too_long.json()["error"]["message"].startswith("prompt is too long")
    assert Messages(keyed, {"x-api-key": "a-0123456789abcdef"}).create()["content"]


def test_a_stream_builds_the_message_that_a_whole_answer_is(api, client, engine):
    calls = [call("read", '{"b": "x y",\n "a": 1}'), call("read", "", "c2")]
    engine.reply = {"reasoning": "Let me see.", "content": "One moment.", "tool_calls": calls}
    whole = api.create(tools=[TOOL])
    assert whole["content"] == [
        {"type": "thinking", "thinking": "Let me see.", "signature": "unsigned"},
        text("One moment."),
        USE | {"input": {"b": "x y", "a": 1}},
        USE | {"id": "c2", "input": {}},
    ]
    with client.messages.stream(**api.defaults, tools=[TOOL]) as stream:
        streamed = stream.get_final_message()
    assert [block.to_dict(exclude_none=True) for block in streamed.content] == whole["content"]
    assert streamed.stop_reason == whole["stop_reason"] == "tool_use"
    outline = [(e["type"], e.get("index")) for e in api.stream() if e["type"] != "content_block_delta"]
    blocks = [(f"content_block_{edge}", index) for index in range(4) for edge in ("start", "stop")]
    assert outline == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]


def test_arguments_that_are_not_an_object_do_not_pass_for_none(api, client, engine):
    engine.reply = {"tool_calls": [call("read", '{"b": ')]}
    assert api.create()["content"][0]["input"] == {"invalid_json": '{"b": '}
    engine.reply, engine.token_s = {"tool_calls": [call("read", ' "a {b}"')]}, 0.01
    with client.messages.stream(**api.defaults) as stream:
        assert stream.get_final_message().content[0].input == {"invalid_json": ' "a {b}"'}


def test_a_hosted_models_signature_goes_out_and_comes_back(api, client, engine):
    engine.script.append(scripted({"reasoning": "t"}, {"reasoning_signature": "wl1.s"}, {"content": "a"}))
    with client.messages.stream(**api.defaults) as stream:
        content = [block.to_dict() for block in stream.get_final_message().content]
    api.create(messages=[user("hi"), assistant(content), user("more")])
    assert engine.received[-1].body["messages"][1]["reasoning_signature"] == "wl1.s"


@pytest.mark.parametrize(
    ("ending", "reason", "sequence"),
    [
        ({"stop_reason": "END"}, "stop_sequence", "END"),
        ({"stop_reason": 2}, "end_turn", None),
        ({"finish": "length", "usage": {"prompt_tokens": 9, "completion_tokens": 100}}, "max_tokens", None),
        (
            {"finish": "length", "usage": {"prompt_tokens": 9, "completion_tokens": 7}},
            "model_context_window_exceeded",
            None,
        ),
        ({"finish": "content_filter"}, "refusal", None),
    ],
)
def test_stop_reasons(api, engine, ending, reason, sequence):
    engine.script.append(scripted({"content": "a"}, **ending))
    assert api.stream(stop_sequences=["END"])[-2]["delta"] == {
        "stop_reason": reason,
        "stop_sequence": sequence,
    }


@pytest.mark.parametrize("reports", [True, "at the end"])
def test_usage_is_split_and_the_ledger_keeps_the_total(api, client, engine, reports):
    engine.reports_cached = reports
    turns = [user(prose(900, reports))]
    turns += [assistant(api.create(messages=turns)["content"]), user(prose(500))]
    with client.messages.stream(**api.defaults | {"messages": turns}) as stream:
        usage, row = stream.get_final_message().usage, api.gateway.row_of(stream.response)
    sent = engine.received[-1]
    assert usage.cache_read_input_tokens == sent.cached_tokens == row.cached_tokens > 0
    assert usage.cache_creation_input_tokens == sent.created_cache_tokens > 0
    shares = usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens
    assert shares == sent.prompt_tokens == row.input_tokens


def test_cache_writes_are_read_under_openais_name_too(api, engine):
    details = {"cached_tokens": 60, "cache_write_tokens": 30}
    usage = {"prompt_tokens": 100, "completion_tokens": 1, "prompt_tokens_details": details}
    engine.script.append(scripted({"content": "a"}, usage=usage))
    assert list(api.stream()[-2]["usage"].values()) == [10, 60, 30, 1]


def test_a_stream_that_fails_ends_in_an_error_and_no_stop(api, client, engine):
    engine.script += [scripted({"content": "a"}, finish=None, then=b"")] * 2
    events = api.stream()
    assert [event["type"] for event in events[-2:]] == ["content_block_delta", "error"]
    with pytest.raises(anthropic.APIStatusError, match="The call failed"):
        list(client.messages.create(**api.defaults, stream=True))


def test_tokens_are_counted_without_a_call(api, client, engine):
    prompt = {"model": MODEL, "system": prose(2000), "messages": [user(prose(3000))], "tools": [TOOL]}
    counted = client.messages.count_tokens(**prompt).input_tokens
    assert not engine.received
    api.create(**prompt)
    assert counted == pytest.approx(engine.received[-1].prompt_tokens, rel=0.02)
    assert client.messages.count_tokens(model=MODEL, messages=[user(prose(60_000))]).input_tokens > 8192
    with pytest.raises(anthropic.NotFoundError):
        client.messages.count_tokens(**prompt | {"model": "other"})
