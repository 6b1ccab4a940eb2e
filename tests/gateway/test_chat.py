"""What an app developer sees."""

import json
import logging

import pytest
from aiohttp import web

from tests.fakes.engine import event
from tests.fakes.template import MODEL
from tests.support.logs import logged_calls
from tests.support.messages import assistant, prose, system, user

TOOLS = [
    {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
]


def chunks_of(response):
    *events, done = [line.removeprefix("data: ") for line in response.text.split("\n\n") if line]
    assert done == "[DONE]"
    return [json.loads(data) for data in events]


@pytest.mark.parametrize("stream", [False, True])
def test_conversations_that_open_alike_spread_stay_and_hit_the_cache(start, sdk, stream):
    gateway, *_ = start(replicas=2)
    create = sdk(gateway).chat.completions.with_raw_response.create
    options = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    chats = [{"messages": [system(prose(3000)), user("hi")], "seen": set(), "tokens": 0} for _ in range(4)]
    for turn in range(3):
        for chat in reversed(chats) if turn % 2 else chats:
            raw = create(model=MODEL, messages=chat["messages"], **options)
            *chunks, last = raw.parse() if stream else [raw.parse()]
            text = "".join(c.choices[0].delta.content for c in chunks) or last.choices[0].message.content
            assert last.usage.prompt_tokens_details.cached_tokens >= chat["tokens"] // 16 * 16
            chat["tokens"] = last.usage.prompt_tokens
            chat["seen"].add((raw.headers["x-warmline-conversation"], raw.headers["x-warmline-replica"]))
            chat["messages"] += [assistant(text), user("go on")]
    assert all(len(chat["seen"]) == 1 for chat in chats)
    conversations, replicas = zip(*(chat["seen"].pop() for chat in chats), strict=True)
    assert len(set(conversations)) == 4
    assert replicas.count(replicas[0]) == 2


def test_a_request_that_needs_no_edit_arrives_byte_for_byte_without_the_clients_headers(start):
    gateway, engine = start()
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}, "uuid": "u"}
    fields = {
        "model": f'"{MODEL}"',
        "messages": f'[ {{"content":  {json.dumps([image])}, "role": "user", "vendor": 1.50}} ]',
        "tools": json.dumps(TOOLS, indent=1),
        "cache_salt": '"abc"',
        "unheard_of": '{"b": 1e2, "a": "\\u00e9"}',
    }
    body, arrived = ("{" + ",".join(f'"{name}":{raw}' for name, raw in fields.items()) + "}").encode(), []

    async def note(request):
        arrived.append(await request.read())
        return web.json_response({"choices": [{"message": {"content": "ok"}}], "vendor": 2})

    engine.script.append(note)
    sent_headers = {"authorization": "Bearer mine", "cookie": "a=b", "x-vllm-priority": "-5"}
    response = gateway.http.post("/v1/chat/completions", content=body, headers=sent_headers)
    assert arrived == [body]
    assert not set(sent_headers) & {name.lower() for name in engine.received[0].headers}
    assert response.json()["vendor"] == 2
    assert (response.headers["x-warmline-edits"], response.headers["x-warmline-policy"]) == (
        "none",
        "default",
    )


@pytest.mark.parametrize(
    ("options", "with_usage"),
    [
        (None, []),
        ({"include_usage": False}, []),
        ({"include_usage": True}, [3]),
        ({"include_usage": True, "continuous_usage_stats": True}, [0, 1, 2, 3]),
    ],
)
def test_a_stream_carries_only_the_usage_that_was_asked_for(start, options, with_usage):
    gateway, engine = start(reply="two words")
    response = gateway.chat([user("hi")], stream=True, stream_options=options)
    chunks = chunks_of(response)
    assert [index for index, chunk in enumerate(chunks) if "usage" in chunk] == with_usage
    assert len(chunks) == 3 + bool(with_usage)
    assert response.headers["x-accel-buffering"] == "no"
    assert engine.received[0].body["stream_options"] == {
        "include_usage": True,
        "continuous_usage_stats": True,
    }


@pytest.mark.parametrize("stream", [False, True])
def test_each_of_n_choices_can_be_continued(start, sdk, stream):
    gateway, _ = start(reply="an answer")
    create = sdk(gateway).chat.completions.with_raw_response.create
    raw = create(model=MODEL, messages=[user("hi")], n=3, stream=stream)
    assert {c.index for chunk in (raw.parse() if stream else [raw.parse()]) for c in chunk.choices} == {
        0,
        1,
        2,
    }
    for question in ("why?", "how?"):
        response = gateway.chat([user("hi"), assistant("an answer"), user(question)])
        assert response.headers["x-warmline-conversation"] == raw.headers["x-warmline-conversation"]


def test_a_tool_call_streamed_a_byte_at_a_time_reaches_the_sdk_and_is_recognised(start, sdk):
    gateway, engine = start()
    pieces = [{"id": "c1", "type": "function", "function": {"name": "look"}}]
    pieces += [{"function": {"arguments": text}} for text in ('{"city": ', '"東京🙂"}')]
    deltas = [{"role": "assistant"}, *({"tool_calls": [{"index": 0, **piece}]} for piece in pieces), {}]

    async def call_a_tool(request):
        response = web.StreamResponse()
        await response.prepare(request)
        frame = {"id": "x", "object": "chat.completion.chunk", "created": 0, "model": MODEL}
        choices = [{"index": 0, "delta": d, "finish_reason": None if d else "tool_calls"} for d in deltas]
        for byte in (
            b"".join(event(frame | {"choices": [choice]}) for choice in choices) + b"data: [DONE]\n\n"
        ):
            await response.write(bytes([byte]))
        return response

    gateway.chat([user("weather?")], tools=TOOLS)
    engine.script.append(call_a_tool)
    with sdk(gateway).chat.completions.stream(
        model=MODEL, messages=[user("weather?")], tools=TOOLS
    ) as stream:
        message = stream.get_final_completion().choices[0].message
        conversation = stream._response.headers["x-warmline-conversation"]
    assert json.loads(message.tool_calls[0].function.arguments) == {"city": "東京🙂"}
    result = {"role": "tool", "tool_call_id": "c1", "content": "sunny"}
    response = gateway.chat([user("weather?"), message.model_dump(), result], tools=TOOLS)
    assert response.headers["x-warmline-conversation"] == conversation


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The SDK deprecates this API.
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("shared", "more"), [(prose(2000), "x"), ([7] * 600, [8])], ids=["text", "ids"])
def test_raw_prompts_spread_and_stay(start, sdk, stream, shared, more):
    gateway, *engines = start(replicas=2)
    create = sdk(gateway).completions.with_raw_response.create
    ends = ("a", "b") if isinstance(shared, str) else ([1], [2])

    def replica(prompt):
        raw = create(model=MODEL, prompt=prompt, stream=stream)
        assert "".join(part.choices[0].text for part in (raw.parse() if stream else [raw.parse()]))
        return raw.headers["x-warmline-replica"]

    first = [replica(shared + end) for end in ends]
    assert set(first) == {engine.url for engine in engines}
    assert [replica(shared + end + more * 900) for end in reversed(ends)] == first[::-1]


def test_models_are_listed_with_their_context(start, sdk):
    gateway, *_ = start(replicas=2, context_tokens=4096)
    client = sdk(gateway)
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(MODEL, 4096)]
    assert client.models.retrieve(MODEL).id == MODEL


@pytest.mark.parametrize(
    ("headers", "fields", "name"),
    [
        ({"x-session-id": "s-1"}, {"prompt_cache_key": "k"}, "s-1"),
        ({"x-session-affinity": "s-2"}, {}, "s-2"),
        ({"x-claude-code-session-id": "s-3"}, {}, "s-3"),
        ({"session-id": "s-4"}, {}, "s-4"),
        ({}, {"prompt_cache_key": "app:7"}, "app:7"),
    ],
)
def test_a_session_id_names_the_conversation_but_does_not_pin_strangers_together(
    start, headers, fields, name
):
    gateway, *_ = start(replicas=2)
    responses = [gateway.chat([user(f"task {n}")], headers, **fields) for n in range(2)]
    assert [response.headers["x-warmline-conversation"] for response in responses] == [name, name]
    assert len({response.headers["x-warmline-replica"] for response in responses}) == 2


def test_no_text_of_a_users_reaches_a_header_or_the_log(start, caplog):
    caplog.set_level(logging.INFO, "gateway")
    gateway, _ = start(reply="private answer")
    response = gateway.chat([user("private question")], prompt_cache_key="private\r\nset-cookie: 名")
    assert response.headers["x-warmline-conversation"].isalnum()
    [call] = logged_calls(caplog)
    assert (call["outcome"], call["cached_tokens"], call["output_tokens"]) == ("ok", 0, 2)
    assert "private" not in caplog.text + str(call)


@pytest.mark.parametrize(
    ("written", "arrives"),
    [(r"a\ud83d", "a\ufffd"), (r"\ude42\ud83d\ude42", "\ufffd🙂"), (r"\\ud83d \uD83D!", "\\ud83d \ufffd!")],
)
def test_a_lone_surrogate_and_a_byte_order_mark_are_accepted(start, written, arrives):
    gateway, engine = start()
    body = f'\ufeff{{"model": "{MODEL}",\r\n"messages": [{{"role": "user", "content": "{written}"}}]}}'
    assert gateway.http.post("/v1/chat/completions", content=body.encode()).status_code == 200
    assert engine.received[0].body["messages"] == [user(arrives)]
