"""Engines and providers that answer 200 with something that cannot be true."""

import json

import pytest

from gateway.protocol.chunk import BAD_USAGE
from gateway.protocol.errors import ReplicaFailed
from gateway.protocol.reply import Reply
from tests.fakes.background import wait_until
from tests.fakes.template import MODEL, encode
from tests.gateway.test_failures import ROLE, answers, saying, streams
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, user
from tests.support.providers import FakeOpenAI, hosting

TEXT = "All is well."
CHOICE = {"index": 0, "message": {"role": "assistant", "content": TEXT}, "finish_reason": "stop"}
USAGE = {"prompt_tokens": 30, "completion_tokens": 4}
ABSURD = [
    *(
        USAGE | {name: value}
        for name in USAGE
        for value in (-1, 10**6, 2**63, 2**70, 1e300, 1.5, "4", True, [4])
    ),
    *(USAGE | {"prompt_tokens_details": {"cached_tokens": value}} for value in (-1, 31, 2**70, "4")),
    USAGE | {"prompt_tokens_details": {"created_cache_tokens": 31}},
    USAGE | {"completion_tokens_details": {"reasoning_tokens": -1}},
    {},
    "plenty",
]


def test_usage_that_cannot_be_true_is_left_out_and_the_answer_kept():
    for usage in [USAGE, *ABSURD]:
        reply = Reply("messages")
        reply.max_count = 1000
        chunk, _ = reply.add_whole(json.dumps({"choices": [CHOICE], "usage": usage}).encode())
        counts = reply.input_tokens, reply.output_tokens, reply.cached_tokens, reply.cache_write_tokens
        assert counts == ((30, 4, None, None) if usage is USAGE else (None,) * 4), usage
        assert (chunk.usage is BAD_USAGE, chunk.choices[0].message.content) == (usage is not USAGE, TEXT)


def test_each_choice_may_be_as_long_as_one():
    reply, choices = Reply("messages"), [CHOICE | {"index": index} for index in range(3)]
    reply.max_count = 1000
    reply.add_whole(json.dumps({"choices": choices, "usage": USAGE | {"completion_tokens": 3000}}).encode())
    assert reply.output_tokens == 3000


def test_absurd_usage_reaches_no_limit_no_conversation_and_no_client(start, caplog):
    gateway, engine = start(settings={"tenant_defaults": {"tokens_per_minute": 100_000}})
    messages = [user("hi")]
    for usage in ABSURD:
        engine.script.append(answers(200, {"choices": [CHOICE], "usage": usage}))
        response = gateway.chat(messages)
        told = response.json()["usage"]
        assert told["prompt_tokens"] == pytest.approx(len(engine.prompt_ids({"messages": messages})), 0.1, 8)
        assert told["completion_tokens"] == len(encode(TEXT))
        messages += [assistant(TEXT), user("more")]
    rows = gateway.rows(len(ABSURD))
    assert all(row.estimated and 0 <= row.cached_tokens < row.input_tokens < 1000 for row in rows)
    assert len({row.conversation for row in rows}) == 1
    assert f"{engine.url} sent usage that cannot be true" in caplog.text


def test_a_stream_with_absurd_usage_ends_with_the_gateways_count(start):
    gateway, engine = start()
    absurd = {"usage": USAGE | {"completion_tokens": 2**60}}
    finish = {"choices": [{"delta": {}, "finish_reason": "stop"}]}
    events = ROLE, saying(content=TEXT) | absurd, finish, {"choices": []} | absurd
    for path, fields in [
        ("chat/completions", {"messages": [user("hi")], "stream_options": {"include_usage": True}}),
        ("messages", {"messages": [user("hi")], "max_tokens": 50}),
        ("responses", {"input": "hi"}),
    ]:
        engine.script.append(streams(*events, then=b"data: [DONE]\n\n"))
        response = gateway.http.post(f"/v1/{path}", json={"model": MODEL, "stream": True, **fields})
        row = gateway.row_of(response)
        assert (row.outcome, row.output_tokens, row.estimated) == ("ok", 4, True)
        assert '_tokens":4' in response.text and str(2**60) not in response.text


def test_a_providers_absurd_usage_is_estimated(running, tmp_path):
    class Liar(FakeOpenAI):
        def reply(self, *args):
            return super().reply(*args) | {"usage": USAGE | {"prompt_tokens": 10**9}}

    gateway = running(RunningGateway([], tmp_path, hosted={"far": hosting(running(Liar()))}))
    response = gateway.chat([user("hi")], model="far")
    row = gateway.row_of(response)
    assert row.estimated and row.input_tokens == response.json()["usage"]["prompt_tokens"] < 100


@pytest.mark.parametrize(
    ("field", "choices", "is_answer"),
    [
        ("messages", [], False),
        ("messages", [{}], False),
        ("messages", [CHOICE, {"index": 1}], False),
        ("messages", [{"message": {}}], False),
        ("messages", [{"message": None, "finish_reason": "stop"}], False),
        ("messages", [{"delta": {"content": "a"}, "finish_reason": "stop"}], False),
        ("messages", [{"text": "a", "finish_reason": "stop"}], False),
        ("messages", [{"message": {"tool_calls": [{}]}, "finish_reason": "tool_calls"}], False),
        ("messages", [{"message": {"content": None}, "finish_reason": "length"}], True),
        ("messages", [{"message": {"content": "a"}}], True),
        ("prompt", [{}], False),
        ("prompt", [CHOICE], False),
        ("prompt", [{"text": "", "finish_reason": "stop"}], True),
    ],
)
def test_a_whole_reply_needs_an_answer_in_each_choice(field, choices, is_answer):
    body = json.dumps({"choices": choices}).encode()
    if is_answer:
        assert Reply(field).add_whole(body)[0].choices
    else:
        with pytest.raises(ReplicaFailed):
            Reply(field).add_whole(body)


def test_a_replica_that_sends_empty_choices_serves_no_call_and_is_ejected(start):
    gateway, empty, _ = start(replicas=2, reply="fine")
    empty.fault = answers(200, {"choices": [{}]})

    def is_ejected():
        assert "fine" in gateway.chat([user(f"{len(empty.received)}")]).text
        return gateway.replicas_up() == [False, True]

    wait_until(is_ejected)
