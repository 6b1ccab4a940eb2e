"""Streams whose replica dies in mid-answer, over real sockets."""

import json

import anthropic
import openai
import pytest
from aiohttp import web

from gateway.protocol.request import decode_request
from gateway.protocol.sampling import can_resume
from gateway.tenants.limits import charged_tokens
from tests.fakes.answers import Answer
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine, Received, event
from tests.fakes.template import MODEL, encode
from tests.gateway.test_failures import answers
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, prose, user
from tests.support.talk import TOOLS, calling

# Each word is one token, as the fake engine counts them.
TEXT = "One two three four five six seven eight."
ASKED = [user(prose(600))]
USAGE = {"stream_options": {"include_usage": True}}


def begun(body):
    if "prompt" in body:
        return body["prompt"].partition("\n")[2]
    return body["messages"][-1]["content"] if body.get("continue_final_message") else ""


class Mortal(FakeEngine):
    """It goes on with `text`. `deaths`, which engines share, has how many chunks the next calls get."""

    def __init__(self, deaths):
        super().__init__(reply=lambda body: self.text.removeprefix(self._read(body)))
        self.deaths, self.text, self.tail = deaths, TEXT, b""
        # What its template does to an answer that is begun.
        self.rewrite = str

    def _read(self, body):
        return self.rewrite(begun(body))

    def prompt_ids(self, body):
        if body.get("continue_final_message"):
            body = body | {"messages": [*body["messages"][:-1], assistant(self._read(body))]}
        return super().prompt_ids(body)

    async def _answer(self, request, call):
        if not (self.deaths and call.body.get("stream")):
            return await super()._answer(request, call)
        ids, max_tokens = self._admit(call.body)
        answer = Answer(Received(call.body, {}, len(ids)), self.reply(call.body), max_tokens, "at the end")
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"".join(map(event, [*answer.chunks()][: self.deaths.pop(0)])) + self.tail)
        # The body ends, but the stream has no [DONE].
        return response


class Fleet:
    def __init__(self, running, folder):
        self.deaths = []
        self.engines = [running(Mortal(self.deaths)) for _ in range(3)]
        urls, limits = [engine.url for engine in self.engines], {"tokens_per_minute": 10**6}
        self.gateway = running(RunningGateway(urls, folder, tenant_defaults=limits))
        self.gateway.wait_for_replicas()

    def set(self, *deaths, **attributes):
        """Each death is after the opening chunk and this many words."""
        self.deaths[:] = [1 + words for words in deaths]
        for engine in self.engines:
            vars(engine).update(attributes)

    def stream(self, messages=ASKED, **fields):
        self.response = self.gateway.chat(messages, stream=True, **USAGE | fields)
        self.events = events_in(self.response)
        return "".join(c["delta"].get("content", "") for e in self.events for c in e.get("choices", ()))

    def rows(self):
        self.gateway.row_of(self.response)
        found = self.gateway.rows(request_id=self.response.headers["x-request-id"])
        return sorted(found, key=lambda row: (row.outcome != "retried", row.input_tokens))

    @property
    def bodies(self):
        return [call.body for engine in self.engines for call in engine.received]


def events_in(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


@pytest.fixture
def fleet(running, tmp_path):
    fleet = Fleet(running, tmp_path)
    yield fleet
    wait_until(fleet.gateway.is_idle)


@pytest.mark.parametrize("deaths", [[3], [2, 3]], ids=["once", "twice"])
def test_a_broken_stream_is_one_answer_and_its_conversation_goes_on(fleet, monkeypatch, deaths):
    charges, quotas = [], fleet.gateway.app._pipeline.quotas
    close = quotas.close
    monkeypatch.setattr(quotas, "close", lambda *given: (charges.append(given[2]), close(*given)))
    fleet.set(*deaths)
    assert fleet.stream() == TEXT and fleet.response.text.endswith("data: [DONE]\n\n")
    assert len({each["id"] for each in fleet.events}) == fleet.response.text.count('"role"') == 1
    tokens, usage = len(fleet.engines[0].prompt_ids({"messages": ASKED})), fleet.events[-1]["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]) == (
        tokens,
        8,
        tokens + 8,
    )

    *broken, last = rows = fleet.rows()
    assert [(row.outcome, row.output_tokens) for row in broken] == [("retried", words) for words in deaths]
    assert (last.outcome, last.input_tokens, last.distinct_tokens) == ("ok", tokens + sum(deaths), tokens)
    assert sum(row.output_tokens for row in rows) == 8 and len({row.replica for row in rows}) == len(rows)
    assert {row.response_id for row in rows} == {fleet.events[0]["id"]}
    assert sum(row.first_token_ms is not None for row in rows) == 1
    assert wait_until(lambda: charges) == [tokens + 8] == [charged_tokens(last)]

    # A twin with another reply shows that the whole reply tells the two apart.
    fleet.set(text="One two three.")
    fleet.gateway.chat(ASKED)
    after = fleet.gateway.row_of(fleet.gateway.chat([*ASKED, assistant(TEXT), user("And?")]))
    assert (after.conversation, after.replica, after.cause) == (last.conversation, last.replica, None)
    assert after.cached_tokens > tokens - 16


def test_the_other_apis_get_one_answer_through_their_sdks(fleet, sdk, running):
    tokens = len(fleet.engines[0].prompt_ids({"messages": ASKED}))
    fleet.set(3)
    client = running(anthropic.Anthropic(base_url=fleet.gateway.url, api_key="unused", max_retries=0))
    with client.messages.stream(
        model=MODEL, messages=ASKED, max_tokens=99, metadata={"user_id": "a"}
    ) as stream:
        message = stream.get_final_message()
    usage = message.usage
    assert ([block.text for block in message.content], usage.output_tokens) == ([TEXT], 8)
    assert usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens == tokens

    fleet.set(3)
    with sdk(fleet.gateway).responses.stream(model=MODEL, input=ASKED) as stream:
        response = stream.get_final_response()
    assert (response.output_text, response.usage.input_tokens, response.usage.output_tokens) == (
        TEXT,
        tokens,
        8,
    )
    assert sdk(fleet.gateway).responses.retrieve(response.id).output_text == TEXT

    fleet.set(2)
    body = {"model": MODEL, "prompt": "Count:\n", "stream": True, **USAGE}
    *chunks, last = events_in(fleet.gateway.http.post("/v1/completions", json=body))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == TEXT
    assert (last["usage"]["prompt_tokens"], last["usage"]["completion_tokens"]) == (
        len(encode("Count:\n")),
        8,
    )
    # What is left of the default limit.
    assert [body.get("max_tokens") for body in fleet.bodies if "prompt" in body and begun(body)] == [13]


def test_the_rest_keeps_within_the_limit_and_follows_the_clients_own_start(fleet):
    fleet.set(2)
    fields = {"continue_final_message": True, "add_generation_prompt": False, "max_completion_tokens": 5}
    assert fleet.stream([*ASKED, assistant("One")], min_tokens=3, **fields) == " two three four five six"
    assert fleet.events[-2]["choices"][0]["finish_reason"] == "length"
    [rest] = [body for body in fleet.bodies if begun(body) == "One two three"]
    assert (rest["max_tokens"], rest["min_tokens"], len(rest["messages"])) == (3, 1, 2)


def test_a_call_that_offers_tools_may_go_on_to_call_one(fleet):
    def reply(body):
        return calling(path="a") | {"content": TEXT.removeprefix(begun(body))}

    fleet.set(3, reply=reply)
    assert fleet.stream(tools=TOOLS, tool_choice="auto") == TEXT
    assert fleet.events[-2]["choices"][0]["finish_reason"] == "tool_calls"


def test_a_break_inside_a_character_loses_nothing(fleet):
    # An engine counts a character's first token, and shows nothing of it yet.
    held = {"choices": [{"delta": {"content": ""}}], "usage": {"prompt_tokens": 99, "completion_tokens": 3}}
    cut = event({"choices": [{"delta": {"content": " 🙂"}}]}).partition(b"\x99")[0]
    fleet.set(2, text="One two 🙂 four.", tail=event(held) + cut)
    assert fleet.stream() == "One two 🙂 four."
    assert fleet.events[-1]["usage"]["completion_tokens"] == 4


@pytest.mark.parametrize(
    ("rewrite", "goes_on", "told"),
    [
        (str.rstrip, "\n\n three.", "One two\n\n three."),
        (str.rstrip, ", three.", None),
        (str, ", three.", "One two\n\nThree."),
    ],
    ids=["said again", "trimmed and not said again", "kept and not said again"],
)
def test_white_space_at_the_break_is_neither_lost_nor_doubled(fleet, rewrite, goes_on, told):
    rests = {"": "One two\n\n three.", "One two": goes_on, "One two\n\n": "Three."}
    fleet.set(2, rewrite=rewrite, reply=lambda body: rests[rewrite(begun(body))])
    assert fleet.stream() == (told or "One two\n\n")
    assert ("error" in fleet.events[-1]) == (told is None)


@pytest.mark.parametrize("fields", [{"seed": 1}, {"max_tokens": 8}], ids=["finished", "at its limit"])
def test_a_stream_that_lacks_only_its_end_needs_no_replica(fleet, fields):
    if "seed" in fields:
        fleet.set(8)
    else:
        usage = {"prompt_tokens": 99, "completion_tokens": 8}
        fleet.set(7, tail=event({"choices": [{"delta": {"content": " eight."}}], "usage": usage}))
    assert fleet.stream(**fields) == TEXT and fleet.response.text.endswith("data: [DONE]\n\n")
    assert fleet.events[-2]["choices"][0]["finish_reason"] == ("stop" if "seed" in fields else "length")
    assert fleet.events[-1]["usage"]["completion_tokens"] == 8
    # The cache's share was still to come.
    assert [(row.outcome, row.output_tokens, row.estimated) for row in fleet.rows()] == [("ok", 8, True)]


@pytest.mark.parametrize(
    ("attributes", "fields"),
    [
        pytest.param({}, {"presence_penalty": 1}, id="a penalty"),
        pytest.param({"rewrite": lambda text: f"<think></think>{text}"}, {}, id="another opening"),
        pytest.param({"tokenizes": False}, {}, id="no way to check"),
    ],
)
def test_what_would_not_be_exact_ends_with_the_error_event(fleet, attributes, fields):
    fleet.set(3, **attributes)
    assert fleet.stream(**fields) == "One two three"
    assert (fleet.events[-1]["error"]["code"], len(fleet.bodies)) == ("replica_failed", 1)


def test_a_rest_that_is_refused_is_the_replicas_failure_and_what_was_seen_can_be_continued(fleet, sdk):
    def dies_then_refuses(body):
        for engine in fleet.engines:
            engine.fault = answers(400, {"error": {"message": "maximum context length"}})
        return TEXT

    fleet.set(3, reply=dies_then_refuses)
    with pytest.raises(openai.APIError, match="no other could go on"):
        [*sdk(fleet.gateway).chat.completions.create(model=MODEL, messages=ASKED, stream=True)]
    [failed] = fleet.gateway.rows(1, outcome="replica_failed")
    fleet.set(fault=None, reply="Fine.")
    after = fleet.gateway.chat([*ASKED, assistant("One two three"), user("Go on.")])
    assert after.headers["x-warmline-conversation"] == failed.conversation


def decoded(**fields):
    body = {"model": "m", **({} if "prompt" in fields else {"messages": ASKED}), **fields}
    return decode_request("completions" if "prompt" in fields else "chat", json.dumps(body).encode(), {}, ())


@pytest.mark.parametrize(
    ("fields", "resumes"),
    [
        ({"temperature": 0.7, "top_p": 0.9, "user": "a", "seed": None}, True),
        ({"n": 1, "presence_penalty": 0.0, "stop": [], "response_format": {"type": "text"}}, True),
        *(({name: 1}, False) for name in ("frequency_penalty", "presence_penalty", "never_heard_of")),
        *(({name: 0}, False) for name in ("seed", "prompt_logprobs")),
        *(({name: True}, False) for name in ("logprobs", "echo", "return_token_ids")),
        ({"n": 2}, False),
        ({"stop": "."}, False),
        ({"include_reasoning": False}, False),
        ({"tools": [{"function": {"name": "a"}}], "tool_choice": "required"}, False),
        ({"response_format": {"type": "json_object"}}, False),
        ({"structured_outputs": {"regex": "a+"}}, False),
        ({"prompt": "a"}, True),
        ({"prompt": "a", "logprobs": 0}, False),
        ({"prompt": ["a", "b"]}, False),
    ],
)
def test_which_requests_can_be_resumed(fields, resumes):
    assert can_resume(decoded(**fields)) == resumes


def test_choices_are_counted_over_all_prompts():
    prompts = "a", [1, 2, 3], ["a", "b"], [[1], [2], [3]]
    assert [decoded(prompt=prompt, n=2).sequences for prompt in prompts] == [2, 2, 4, 6]
