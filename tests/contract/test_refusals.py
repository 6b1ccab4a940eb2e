"""Errors that the gateway recognises or passes on, and the edge of the context."""

import pytest

from tests.contract.client import CHAT, COMPLETIONS, CONTEXT_TOKENS, error_of, fresh_ids

OVERFLOW = f"This model's maximum context length is {CONTEXT_TOKENS} tokens."


def test_an_unknown_model_is_a_404(engine, path):
    error = engine.refusal(path, 404, model="absent")
    assert (error["type"], error["param"]) == ("NotFoundError", "model")
    assert error["message"].startswith("The model `absent` does not exist.")


def test_broken_json_is_a_400(engine, path):
    response = engine.post(path, content=b'{"model": ', headers={"content-type": "application/json"})
    error = error_of(response, 400)
    assert error["type"] == "Bad Request"
    assert error["message"].startswith("1 validation error:")


def test_a_chat_without_messages_is_a_400(engine):
    error = error_of(engine.post(CHAT, json={"model": engine.model}), 400)
    assert error["type"] == "Bad Request"
    assert error["message"].startswith("1 validation error:")
    assert "messages" in error["message"]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("temperature", -1),
        ("max_tokens", "many"),
        ("max_tokens", 0),
        ("stream_options", {"include_usage": True}),
        ("cache_salt", ""),
        ("cache_salt", "tenant/1"),
        ("cache_salt", "s" * 129),
    ],
    ids=[
        "temperature",
        "wrong-type",
        "no-output",
        "options-without-stream",
        "empty-salt",
        "slash",
        "long-salt",
    ],
)
def test_a_bad_value_is_a_400_that_names_its_field(engine, field, value):
    assert field in engine.refusal(CHAT, **{field: value})["param"]


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_an_overflow_is_refused_before_any_stream_begins(engine, stream):
    messages = [{"role": "user", "content": " word" * CONTEXT_TOKENS}]
    error = engine.refusal(CHAT, messages=messages, stream=stream)
    assert (error["type"], error["param"]) == ("BadRequestError", "input_tokens")
    assert error["message"].startswith(OVERFLOW)


def test_a_giant_prompt_is_an_overflow_too(engine):
    messages = [{"role": "user", "content": " word" * 80_000}]
    assert engine.refusal(CHAT, messages=messages)["message"].startswith(OVERFLOW)


def test_one_token_more_than_the_context_is_an_overflow(engine):
    assert engine.refusal(COMPLETIONS, prompt=fresh_ids(CONTEXT_TOKENS + 1))["message"].startswith(OVERFLOW)


def test_a_prompt_that_fills_the_context_leaves_no_room_to_answer(engine):
    error = engine.refusal(COMPLETIONS, prompt=fresh_ids(CONTEXT_TOKENS))
    assert error["message"].startswith("max_tokens must be at least 1, got 0.")


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_an_output_limit_above_the_context_is_refused(engine, field):
    error = engine.refusal(CHAT, **{field: CONTEXT_TOKENS + 1})
    assert error["message"].startswith(f"{field}={CONTEXT_TOKENS + 1} cannot be greater than max_model_len")


def test_output_is_clamped_to_what_the_prompt_leaves(engine):
    answer = engine.call(COMPLETIONS, prompt=fresh_ids(CONTEXT_TOKENS - 3), max_tokens=500)
    assert answer["usage"]["completion_tokens"] == 3
    assert answer["choices"][0]["finish_reason"] == "length"
