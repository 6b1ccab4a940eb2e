"""Tool calls and usage as servers other than vLLM write them, read by the SDKs' own accumulators."""

import json

import anthropic
import openai
import pytest
from aiohttp import web

from gateway.protocol.reply import Reply
from tests.fakes.engine import FakeEngine, event
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.messages import user

A, B = '{"path":"a"}', '{"path":"b"}'
NAMES, SCHEMA = ("read", "write", "list"), {"type": "object"}
USAGE = {"prompt_tokens": 31, "completion_tokens": 7, "total_tokens": 38}
FRAME = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": MODEL}


def piece(index=None, call_id=None, name=None, arguments=None):
    function = {
        key: value for key, value in {"name": name, "arguments": arguments}.items() if value is not None
    }
    given = {"index": index, "id": call_id, "function": function}
    return {key: value for key, value in given.items() if value is not None}


TWO_READS, READ_AND_WRITE = [("read", A), ("read", B)], [("read", A), ("write", B)]
# The pieces of a stream, and the calls that they mean.
STREAMS = {
    "one index": ([piece(0, "c1", "read", A), piece(0, "c2", "read", B)], TWO_READS),
    "no ids": ([piece(0, None, "read", A), piece(0, None, "write", B)], READ_AND_WRITE),
    "no ids, one tool": ([piece(0, "", "read", A), piece(0, "", "read", B)], TWO_READS),
    "no ids, the same call twice": ([piece(0, None, "read", A)] * 2, [("read", A)] * 2),
    "no ids, names first": (
        [
            piece(0, None, "read", ""),
            piece(0, arguments=A),
            piece(0, None, "read", ""),
            piece(0, arguments=B),
        ],
        TWO_READS,
    ),
    "no ids, no arguments": (
        [piece(0, None, "list", ""), piece(0, None, "read", A)],
        [("list", ""), ("read", A)],
    ),
    "one id": ([piece(0, "c", "read", A), piece(0, "c", "read", B)], TWO_READS),
    "one id, two indexes": ([piece(0, "c", "read", A), piece(1, "c", "read", B)], TWO_READS),
    "no index": (
        [piece(None, "c1", "read", A[:4]), piece(arguments=A[4:]), piece(None, "c2", "write", B)],
        READ_AND_WRITE,
    ),
    "counted from 1": ([piece(1, "c1", "read", A), piece(3, "c2", "write", B)], READ_AND_WRITE),
    "interleaved by id": (
        [piece(0, "c1", "read"), piece(0, "c2", "write"), piece(0, "c1", None, A), piece(0, "c2", None, B)],
        READ_AND_WRITE,
    ),
    "ids before names": (
        [piece(0, "c1"), piece(0, None, "read", A), piece(0, "c2"), piece(0, None, "read", B)],
        TWO_READS,
    ),
    "id and name on each piece": (
        [piece(0, "c1", "read", text) for text in ("", '{"a":', '{"b":1}', "}", "")],
        [("read", '{"a":{"b":1}}')],
    ),
    "a new id on each piece": (
        [piece(0, "c1", "read"), piece(0, "c2", None, A[:4]), piece(0, "c3", None, A[4:]), piece(0, "c4")],
        [("read", A)],
    ),
    "the whole call again": (
        [piece(0, "c1", "read", A[:4]), piece(0, arguments=A[4:]), piece(0, "c1", "read", A)],
        [("read", A)],
    ),
    "a name in parts": ([piece(0, "c1", "re"), piece(0, None, "ad"), piece(0, arguments=A)], [("read", A)]),
}


def chunk(delta, finish_reason=None, **more):
    return FRAME | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}], **more}


def streaming(*chunks):
    async def handler(_):
        body = b"".join(map(event, chunks)) + b"data: [DONE]\n\n"
        return web.Response(body=body, content_type="text/event-stream")

    return handler


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """One server, as a replica and as the hosted model `far`."""
    with FakeEngine() as engine:
        hosted = {"far": {"provider": "openai", "base_url": engine.url, "context_tokens": 9000}}
        with (
            RunningGateway([engine.url], tmp_path_factory.mktemp("data"), hosted=hosted) as gateway,
            openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0) as one,
            anthropic.Anthropic(base_url=gateway.url, api_key="unused", max_retries=0) as other,
        ):
            yield gateway.wait_for_replicas(), engine, one, other


def by_chat(sdk, _, model):
    tools = [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in NAMES]
    options = {"tools": tools, "stream_options": {"include_usage": True}}
    with sdk.chat.completions.stream(model=model, messages=[user("hi")], **options) as stream:
        answer = stream.get_final_completion()
    calls = answer.choices[0].message.tool_calls
    assert {call.type for call in calls} == {"function"}
    return [
        (call.id, call.function.name, call.function.arguments) for call in calls
    ], answer.usage.total_tokens


def by_responses(sdk, _, model):
    tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in NAMES]
    with sdk.responses.stream(model=model, input="hi", tools=tools, store=False) as stream:
        answer = stream.get_final_response()
    return [(item.call_id, item.name, item.arguments) for item in answer.output], answer.usage.total_tokens


def by_messages(_, sdk, model):
    tools = [{"name": name, "input_schema": SCHEMA} for name in NAMES]
    with sdk.messages.stream(model=model, messages=[user("hi")], tools=tools, max_tokens=99) as stream:
        answer = stream.get_final_message()
    calls = [(block.id, block.name, json.dumps(block.input)) for block in answer.content]
    return calls, answer.usage.input_tokens + answer.usage.output_tokens


@pytest.mark.parametrize("model", [MODEL, "far"], ids=["replica", "hosted"])
@pytest.mark.parametrize("ask", [by_chat, by_responses, by_messages])
def test_each_call_arrives_by_itself_and_so_does_usage_on_the_finish(shared, ask, model):
    _, engine, *sdks = shared
    for kind, (pieces, meant) in STREAMS.items():
        deltas = [{"role": "assistant"}, *({"tool_calls": [each]} for each in pieces)]
        engine.script.append(streaming(*map(chunk, deltas), chunk({}, "tool_calls", usage=USAGE)))
        calls, tokens = ask(*sdks, model)
        parsed = [(name, json.loads(arguments or "{}")) for _, name, arguments in calls]
        assert parsed == [(name, json.loads(arguments or "{}")) for name, arguments in meant], kind
        ids = [call_id for call_id, *_ in calls]
        assert all(ids) and len(set(ids)) == len(ids), kind
        assert kind not in ("one index", "ids before names", "interleaved by id") or ids == ["c1", "c2"]
        assert tokens == USAGE["total_tokens"], kind


def test_calls_of_a_whole_reply_get_ids_and_keep_unknown_fields(shared):
    gateway, engine, _, sdk = shared
    calls = [piece(0, None, "read", text) | {"extra_content": {"signature": "s"}} for text in (A, B)]

    async def whole(_):
        choice = {
            "index": 0,
            "message": {"role": "assistant", "tool_calls": calls},
            "finish_reason": "tool_calls",
        }
        return web.json_response(FRAME | {"choices": [choice], "usage": USAGE})

    engine.script.extend([whole, whole])
    one, other = gateway.chat([user("hi")]).json()["choices"][0]["message"]["tool_calls"]
    assert one.pop("id") != other.pop("id")
    assert one == {"type": "function", "function": calls[0]["function"], "extra_content": {"signature": "s"}}
    blocks = sdk.messages.create(model=MODEL, messages=[user("hi")], max_tokens=9).content
    assert [block.input["path"] for block in blocks] == ["a", "b"]


@pytest.mark.parametrize(
    "ending",
    [
        [chunk({}, "stop", usage=USAGE)],
        [chunk({}, "stop"), chunk({"content": ""}, usage=USAGE)],
        [chunk({}, "stop", usage=USAGE | {"completion_tokens": 6}), FRAME | {"choices": [], "usage": USAGE}],
        [chunk({}, "stop"), FRAME | {"usage": USAGE}],
    ],
    ids=["on the finish", "on a choice after it", "running, then closing", "closing, without choices"],
)
def test_usage_comes_once_in_a_closing_chunk_and_only_if_asked_for(shared, ending):
    gateway, engine, *_ = shared
    for is_asked in (True, False):
        engine.script.append(streaming(chunk({"content": "Hi"}), *ending))
        text = gateway.chat([user("hi")], stream=True, stream_options={"include_usage": is_asked}).text
        chunks = [json.loads(line.removeprefix("data: ")) for line in text.split("\n\n")[:-2]]
        told = [each for each in chunks if "usage" in each]
        assert told == ([FRAME | {"choices": [], "usage": USAGE}] if is_asked else [])
        assert not is_asked or told == chunks[-1:]


def test_pieces_in_openais_form_pass_as_they_came():
    reply = Reply("messages")
    for index in range(2):
        for each in (piece(index, f"c{index}", "read") | {"type": "function"}, piece(index, arguments=A)):
            data = json.dumps(chunk({"tool_calls": [each]})).encode()
            assert reply.add(data)[1] is data


def test_choices_count_their_calls_apart():
    reply = Reply("messages")
    for call_id in ("c1", "c2"):
        choices = [{"index": n, "delta": {"tool_calls": [piece(0, call_id, "read", A)]}} for n in range(2)]
        reply.add(json.dumps({"choices": choices}).encode())
    ids = [[call["id"] for call in json.loads(message)["tool_calls"]] for message in reply.messages()]
    assert ids == [["c1", "c2"]] * 2
