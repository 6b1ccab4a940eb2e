"""What the engine cannot do is refused by name, and no body harms it."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from serving.cpu.schema import ChatRequest, CompletionRequest
from tests.contract.client import CHAT, COMPLETIONS, error_of

IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}]


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        (CHAT, {"messages": IMAGE}, "image_url"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "f"}}}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"logprobs": True}, "logprobs"),
        (CHAT, {"frequency_penalty": 0.5}, "frequency_penalty"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template"),
        (CHAT, {"stop": [""]}, "stop"),
        (COMPLETIONS, {"logprobs": 0}, "logprobs"),
        (COMPLETIONS, {"echo": True}, "echo"),
        (COMPLETIONS, {"prompt": ""}, "empty"),
        (COMPLETIONS, {"prompt": []}, "empty"),
        (COMPLETIONS, {"prompt": [5, -1]}, "vocabulary"),
        (COMPLETIONS, {"prompt": [5, 2**70]}, "vocabulary"),
    ],
)
def test_a_refusal_names_its_cause(tiny, path, fields, named):
    assert named in tiny.refusal(path, **fields)["message"]


def test_values_that_ask_for_nothing_are_accepted(tiny):
    neutral = {"logprobs": False, "frequency_penalty": 0.0, "response_format": {"type": "text"}, "tools": []}
    assert tiny.call(CHAT, **neutral, logit_bias=None)["choices"] == tiny.call(CHAT)["choices"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, "/tokenize"])
@pytest.mark.parametrize(
    "content",
    [b"", b"[]", b"\xff\xfe", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"messages": [{"role": NaN}]}'],
    ids=["empty", "array", "not-utf-8", "deep", "lone-surrogate", "nan"],
)
def test_an_unreadable_body_is_a_400(tiny, path, content):
    assert error_of(tiny.post(path, content=content), 400)["type"] == "Bad Request"


KEYS = st.sampled_from(["role", "content", "type", "text", "function", "name", "tool_calls", "include_usage"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 4) | st.just(2**80) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)
FIELDS = sorted((ChatRequest.model_fields | CompletionRequest.model_fields).keys() - {"max_tokens"})


@settings(max_examples=400, derandomize=True, deadline=None)
@given(st.sampled_from([CHAT, COMPLETIONS]), st.dictionaries(st.sampled_from(FIELDS), VALUES, max_size=2))
def test_no_field_value_gives_a_500(tiny, path, fields):
    response = tiny.post(path, content=json.dumps(tiny.body(path, **fields)))
    assert response.status_code in (200, 400, 404)
    assert tiny.is_healthy()
