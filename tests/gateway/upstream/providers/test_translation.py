"""Chat requests in each provider's terms. Every body is also put to that provider's stand-in."""

import json
from itertools import pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from gateway.config.hosting import Hosting
from gateway.prompt.note import closing_note, with_note
from gateway.protocol.errors import ApiError
from gateway.upstream.providers.job import Job, split_note
from gateway.upstream.providers.thinking import Thinking, Thought, seal
from gateway.upstream.providers.to_anthropic import to_anthropic
from gateway.upstream.providers.to_openai import FIELDS, to_openai
from tests.support.messages import assistant, system, tool_round, user
from tests.support.providers import FakeAnthropic, FakeOpenAI, hosting
from tests.support.sdk_types import Mismatch
from tests.support.talk import TOOLS

OPENAI, ANTHROPIC = FakeOpenAI(), FakeAnthropic()
PNG = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA", "detail": "auto"}, "uuid": "u"}
PDF = {"type": "file", "file": {"file_data": "data:application/pdf;base64,BBBB", "filename": "a.pdf"}}
SCHEMA = {"type": "object", "properties": {"b": {}, "a": {}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA, "strict": True}}
NAMED = {"type": "function", "function": {"name": "read"}}


def raw(value):
    return Raw(msgspec.json.encode(value))


def text(words):
    return {"type": "text", "text": words}


def job_for(provider, messages=(), fields=None, **own):
    own = {"cache_marks": False} | own
    fields = {name: raw(value) for name, value in (fields or {}).items()}
    return Job("far", Hosting(**hosting(provider, **own)), fields, list(map(raw, messages or [user("Hi.")])))


def sent(provider, job):
    body = json.loads(json.dumps(to_openai(job) if provider is OPENAI else to_anthropic(job)[0]))
    provider.admit(body, {"anthropic-version": job.hosting.api_version})
    return body


@pytest.mark.parametrize(
    ("provider", "fields", "expected"),
    [
        (
            OPENAI,
            {"max_tokens": 9, "n": 1, "top_p": 0.5, "seed": None},
            {"max_completion_tokens": 9, "top_p": 0.5},
        ),
        (OPENAI, {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True, "truncation": "auto"}, {}),
        (OPENAI, {"prompt_cache_options": {"comparison_response_id": "r"}, "store": False}, {"store": False}),
        (OPENAI, {"response_format": FORMAT, "n": 2}, {"response_format": FORMAT, "n": 2}),
        (OPENAI, {"chat_template_kwargs": {"enable_thinking": False}}, {"reasoning_effort": "none"}),
        (ANTHROPIC, {"temperature": 1, "n": 1, "logprobs": False, "store": False, "stop": []}, {}),
        (ANTHROPIC, {"max_completion_tokens": 9, "stop": "x"}, {"max_tokens": 9, "stop_sequences": ["x"]}),
        (
            ANTHROPIC,
            {"user": "u", "service_tier": "flex"},
            {"metadata": {"user_id": "u"}, "service_tier": "standard_only"},
        ),
        (
            ANTHROPIC,
            {"response_format": FORMAT},
            {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
        ),
        (
            ANTHROPIC,
            {"reasoning_effort": "minimal"},
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
        ),
        (ANTHROPIC, {"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}),
        (
            ANTHROPIC,
            {"thinking_token_budget": 2000},
            {"thinking": {"type": "enabled", "budget_tokens": 2000}},
        ),
        (ANTHROPIC, {"tools": TOOLS, "tool_choice": "required"}, {"tool_choice": {"type": "any"}}),
        (
            ANTHROPIC,
            {"tools": [NAMED], "tool_choice": NAMED, "parallel_tool_calls": False},
            {"tool_choice": {"type": "tool", "name": "read", "disable_parallel_tool_use": True}},
        ),
    ],
)
def test_fields(provider, fields, expected):
    body = sent(provider, job_for(provider, fields=fields))
    body.pop("tools", None)
    assert body == sent(provider, job_for(provider)) | expected


@pytest.mark.parametrize(
    ("provider", "messages", "fields", "param"),
    [
        (OPENAI, (), {"top_k": 5}, "top_k"),
        (OPENAI, (), {"chat_template_kwargs": {"date": "d"}}, "chat_template_kwargs.date"),
        (OPENAI, (), {"tool_choice": "required"}, "tool_choice"),
        (OPENAI, (), {"tools": [NAMED | {"defer_loading": True}]}, "tools[0].defer_loading"),
        (OPENAI, [user([{"type": "video_url", "video_url": {}}])], {}, "messages[].content[].video_url"),
        (
            OPENAI,
            [user([{"type": "file", "file": {"file_id": "f"}}])],
            {},
            "messages[].content[].file.file_id",
        ),
        (OPENAI, [user([{"type": "image_url", "uuid": "u"}])], {}, "messages[].content"),
        (ANTHROPIC, (), {"temperature": 0}, "temperature"),
        (ANTHROPIC, (), {"n": 2}, "n"),
        (ANTHROPIC, (), {"logprobs": True}, "logprobs"),
        (ANTHROPIC, (), {"response_format": {"type": "json_object"}}, "response_format"),
        (ANTHROPIC, (), {"response_format": "json"}, "response_format"),
        (ANTHROPIC, (), {"reasoning_effort": ["high"]}, "reasoning_effort"),
        (ANTHROPIC, (), {"tools": TOOLS, "tool_choice": {"type": "allowed_tools"}}, "tool_choice"),
        (ANTHROPIC, [user("Hi.") | {"name": "ann"}], {}, "messages[].name"),
        (
            ANTHROPIC,
            [user([{"type": "input_audio", "input_audio": {}}])],
            {},
            "messages[].content[].input_audio",
        ),
        (
            ANTHROPIC,
            [user([PNG | {"image_url": "data:image/bmp;base64,A"}])],
            {},
            "messages[].content[].image_url",
        ),
        (ANTHROPIC, [system([PNG]), user("Hi.")], {}, "messages[].content"),
        (ANTHROPIC, [user("Hi."), assistant("Yes?"), user(" ")], {}, "messages"),
        (ANTHROPIC, [user("Hi."), tool_round("Lost.")[1]], {}, "messages"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(provider, messages, fields, param):
    with pytest.raises(ApiError) as refusal:
        sent(provider, job_for(provider, messages, fields))
    assert (refusal.value.status, refusal.value.param) == (400, param)


def test_the_operator_can_have_a_field_ignored_passed_or_limited():
    fields = {"temperature": 0, "speed": "fast", "max_tokens": 900}
    own = {"ignore_fields": "temperature, name, seed", "pass_fields": "speed", "max_output_tokens": 50}
    job = job_for(ANTHROPIC, [user("Hi.") | {"name": "ann"}], fields, **own)
    body = sent(ANTHROPIC, job)
    assert (body["speed"], body["max_tokens"], job.ignored) == ("fast", 50, {"temperature", "name"})
    older = job_for(ANTHROPIC, fields={"temperature": 0}, api_version="2023-06-01")
    assert sent(ANTHROPIC, older)["temperature"] == 0


@pytest.mark.parametrize(
    ("provider", "own", "is_sent"),
    [
        (OPENAI, {}, True),
        (OPENAI, {"base_url": "https://notopenai.com/v1"}, True),
        (OPENAI, {"base_url": "https://api.openai.com/v1"}, False),
        (ANTHROPIC, {"api_version": "2023-06-01"}, True),
        (ANTHROPIC, {"api_version": "2023-06-01", "base_url": "https://api.anthropic.com"}, False),
    ],
)
def test_plain_sampling_is_left_out_only_where_it_is_known_to_be_the_default(provider, own, is_sent):
    plain = {"temperature": 1, "top_p": 1}
    body = sent(provider, job_for(provider, fields=plain | {"min_p": 0}, **own))
    assert body == sent(provider, job_for(provider)) | (plain if is_sent else {})


THOUGHTS = [
    assistant("Yes.") | {"reasoning": "So."},
    assistant("Yes.") | {"reasoning_content": "So."},
    assistant([{"type": "thinking", "thinking": "So."}, text("Yes.")]),
]


@pytest.mark.parametrize("provider", [OPENAI, ANTHROPIC])
@pytest.mark.parametrize("answer", [*THOUGHTS, assistant("Yes.")])
def test_the_client_is_told_of_reasoning_that_is_not_sent(provider, answer):
    job = job_for(provider, [user("Is it?"), answer, user("Why?")])
    assert "So." not in json.dumps(sent(provider, job))
    assert job.ignored == ({"messages.reasoning"} if answer in THOUGHTS else set())


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("answer", THOUGHTS)
def test_a_server_that_takes_reasoning_back_can_be_sent_it(name, answer):
    job = job_for(OPENAI, [user("Is it?"), answer, user("Why?")], pass_fields=name)
    assert (to_openai(job)["messages"][1][name], job.ignored) == ("So.", set())


def test_the_client_is_told_of_signed_thinking_that_is_left_out():
    answer = assistant("Yes.") | {"reasoning_signature": seal(Thought(Thinking("So.", "s"), "another"))}
    job = job_for(ANTHROPIC, [user("Is it?"), answer, user("Why?")])
    assert "So." in json.dumps(to_anthropic(job)[0]) and not job.ignored
    job.prunes_thinking = True
    assert "So." not in json.dumps(to_anthropic(job)[0]) and job.ignored == {"messages.reasoning"}


@pytest.mark.parametrize(
    ("is_on", "fields", "own", "ignored"),
    [
        (True, {}, {}, {"thinking"}),
        (True, {"reasoning_effort": "low"}, {}, set()),
        (False, {}, {}, set()),
        (False, {}, {"ignore_fields": "reasoning_effort"}, {"thinking"}),
    ],
)
def test_the_client_is_told_of_a_thinking_switch_without_effect(is_on, fields, own, ignored):
    job = job_for(OPENAI, fields=fields | {"chat_template_kwargs": {"enable_thinking": is_on}}, **own)
    sent(OPENAI, job)
    assert job.ignored == ignored


def test_every_field_of_openais_is_known():
    translated = {"model", "messages", "tools", "stream", "stream_options", "prompt_cache_key"}
    translated |= {"max_tokens", "max_completion_tokens"}
    refused = {"audio", "modalities"}
    assert CompletionCreateParamsStreaming.__annotations__.keys() == translated | refused | set(FIELDS)


@pytest.mark.parametrize("provider", [OPENAI, ANTHROPIC])
def test_the_stand_ins_refuse_a_field_that_their_sdk_lacks(provider):
    body = sent(provider, job_for(provider))
    for wrong in ({"cache_salt": "s"}, {"messages": [user([text("Hi.") | {"uuid": "u"}])]}, {"stream": 1}):
        with pytest.raises(Mismatch):
            provider.admit(body | wrong, {"anthropic-version": "2026-10-21"})


def test_media_and_instructions_keep_their_place():
    call, result = tool_round([text("Seen."), PNG])
    call["tool_calls"][0]["function"]["arguments"] = '{"at": '
    messages = [system("A."), system("B."), user([PDF, text("Look.")]), call, result | {"is_error": True}]
    messages += [{"role": "developer", "content": "C."}, user("<system_message>D.")]
    body = sent(ANTHROPIC, job_for(ANTHROPIC, messages))
    question, reply, rest = (turn["content"] for turn in body["messages"])
    assert body["system"] == [text("A."), text("B.")] and reply[0]["input"] == {
        "invalid_arguments": '{"at": '
    }
    assert (question[0]["source"]["data"], question[0]["title"]) == ("BBBB", "a.pdf")
    assert rest[0]["is_error"] and rest[0]["content"][1]["source"]["media_type"] == "image/png"
    assert rest[1:] == [text("<system_message>\nC.\n</system_message>"), text("&lt;system_message>D.")]

    *_, result, media, instruction, _ = sent(OPENAI, job_for(OPENAI, messages))["messages"]
    assert (result["content"], instruction["role"]) == ([text("Seen.")], "developer")
    assert media == user([{"type": "image_url", "image_url": PNG["image_url"]}])


WORDS = st.sampled_from(["", " ", "a", "b\n\n", "<live_note>", "<system_message>"])
CONTENTS = WORDS | st.lists(st.builds(text, WORDS) | st.just(PNG), max_size=3)
IDS = st.sampled_from(["c", "c_2", "c.2", "functions.read:0", "chatcmpl-tool-" + "0" * 32])
INSTRUCTIONS = st.lists(st.builds(system, WORDS), max_size=1)


@st.composite
def steps(draw):
    """A reply, and what the client then adds."""
    if ids := draw(st.lists(IDS, max_size=3)):
        calls = [{"id": name, "function": {"name": "read", "arguments": ""}, "index": 0} for name in ids]
        added = [{"role": "tool", "tool_call_id": name, "content": draw(CONTENTS)} for name in ids]
    else:
        calls, added = None, [user(draw(CONTENTS.filter(lambda content: "'a'" in repr(content))))]
    reply = assistant(draw(WORDS)) | {"tool_calls": calls, "reasoning": "Hm.", "parsed": None}
    return [reply, *added, *draw(INSTRUCTIONS)]


def lasting_blocks(body):
    """Through the last mark, and without the marks."""
    blocks = [(turn["role"], block) for turn in body["messages"] for block in turn["content"]]
    end = max(index for index, (_, block) in enumerate(blocks) if "cache_control" in block)
    assert len(blocks) - end == 2 and blocks[-1][1]["text"].startswith("<live_note>\nNow")
    return [
        (role, {k: v for k, v in block.items() if k != "cache_control"}) for role, block in blocks[: end + 1]
    ]


@settings(max_examples=60)
@given(st.lists(steps(), min_size=1, max_size=4))
def test_any_history_is_taken_and_what_is_marked_is_there_on_the_next_call(history):
    messages, marked = [user("Begin.")], []
    for step in [[], *history]:
        messages += step
        noted = list(map(raw, messages))
        last = max(index for index, message in enumerate(messages) if message["role"] in ("user", "tool"))
        noted[last] = with_note(noted[last], closing_note([f"Now {len(messages)} <live_note>"]))
        jobs = job_for(ANTHROPIC, cache_marks=True), job_for(OPENAI)
        for job in jobs:
            job.messages, job.note = split_note(noted)
        marked.append(lasting_blocks(sent(ANTHROPIC, jobs[0])))
        assert json.dumps(sent(OPENAI, jobs[1])).count("Now ") == 1
    assert all(longer[: len(shorter)] == shorter for shorter, longer in pairwise(marked))
