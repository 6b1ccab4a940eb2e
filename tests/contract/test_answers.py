"""The shape of answers, whole and streamed."""

from tests.contract.client import CHAT, COMPLETIONS, MODEL, QUESTION, text_of

USAGE = {"include_usage": True}
RUNNING_USAGE = USAGE | {"continuous_usage_stats": True}


def test_a_whole_answer(engine, path):
    answer = engine.call(path, max_tokens=3)
    [choice] = answer["choices"]
    usage = answer["usage"]
    assert answer["object"] == {CHAT: "chat.completion", COMPLETIONS: "text_completion"}[path]
    assert answer["model"] == MODEL
    assert (choice["index"], choice["finish_reason"]) == (0, "length")
    assert text_of(choice)
    assert (usage["completion_tokens"], usage["total_tokens"]) == (3, usage["prompt_tokens"] + 3)


def test_a_chat_answer_ends_by_itself(engine):
    [choice] = engine.call(CHAT, ignore_eos=False, max_tokens=100)["choices"]
    assert (choice["message"]["role"], choice["finish_reason"]) == ("assistant", "stop")
    assert "<|im_end|>" not in choice["message"]["content"]


def test_ignore_eos_runs_past_the_natural_end(engine):
    natural_tokens = engine.call(CHAT, ignore_eos=False, max_tokens=100)["usage"]["completion_tokens"]
    assert (
        engine.call(CHAT, max_tokens=natural_tokens + 3)["usage"]["completion_tokens"] == natural_tokens + 3
    )


def test_max_completion_tokens_outranks_max_tokens(engine):
    assert engine.call(CHAT, max_tokens=5, max_completion_tokens=2)["usage"]["completion_tokens"] == 2


def test_unknown_fields_are_ignored(engine):
    messages = [QUESTION[0] | {"cache_control": {"type": "ephemeral"}}]
    extended = engine.call(CHAT, messages=messages, prompt_cache_key="abc", no_such_field=1)
    assert extended["usage"]["prompt_tokens"] == engine.call(CHAT)["usage"]["prompt_tokens"]


def test_a_stream_has_one_id_ends_once_and_has_no_usage_unasked(engine, path):
    chunks = engine.chunks(path)
    *reasons, last_reason = [chunk["choices"][0]["finish_reason"] for chunk in chunks]
    kind = {CHAT: "chat.completion.chunk", COMPLETIONS: "text_completion"}[path]
    assert {(chunk["id"], chunk["object"], chunk["model"]) for chunk in chunks} == {
        (chunks[0]["id"], kind, MODEL)
    }
    assert (any(reasons), last_reason) == (False, "length")
    assert "".join(text_of(chunk["choices"][0]) for chunk in chunks)
    assert not any(chunk.get("usage") for chunk in chunks)


def test_a_chat_stream_opens_with_the_role_and_no_text(engine):
    assert engine.chunks(CHAT)[0]["choices"][0]["delta"] == {"role": "assistant", "content": ""}


def test_include_usage_adds_a_last_chunk_without_choices(engine, path):
    *chunks, last = engine.chunks(path, stream_options=USAGE)
    whole = engine.call(path)["usage"]
    assert last["choices"] == []
    for count in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert last["usage"][count] == whole[count]
    assert not any(chunk.get("usage") for chunk in chunks)


def test_continuous_usage_puts_running_totals_on_every_chunk(engine, path):
    usages = [chunk["usage"] for chunk in engine.chunks(path, max_tokens=6, stream_options=RUNNING_USAGE)]
    counts = [usage["completion_tokens"] for usage in usages]
    assert counts == sorted(counts)
    assert counts[-2:] == [6, 6]
    assert len({usage["prompt_tokens"] for usage in usages}) == 1


def test_running_totals_within_a_stream_have_no_cache_details(engine, path):
    _, *within, last = engine.chunks(path, max_tokens=6, stream_options=RUNNING_USAGE)
    assert not any(chunk["usage"].get("prompt_tokens_details") for chunk in within)
    assert "cached_tokens" in last["usage"]["prompt_tokens_details"]


def test_continuous_usage_needs_include_usage(engine, path):
    chunks = engine.chunks(path, stream_options={"continuous_usage_stats": True})
    assert not any(chunk.get("usage") for chunk in chunks)


def test_several_choices_are_charged_for_the_prompt_once(engine, path):
    answer = engine.call(path, n=3, temperature=1)
    assert [choice["index"] for choice in answer["choices"]] == [0, 1, 2]
    assert answer["usage"]["completion_tokens"] == 12
    assert answer["usage"]["prompt_tokens"] == engine.call(path)["usage"]["prompt_tokens"]


def test_running_totals_are_each_choices_own_and_the_last_is_their_sum(engine, path):
    *chunks, last = engine.chunks(path, n=2, temperature=1, stream_options=RUNNING_USAGE)
    ends = [
        (choice["index"], chunk["usage"]["completion_tokens"])
        for chunk in chunks
        for choice in chunk["choices"]
        if choice["finish_reason"]
    ]
    assert sorted(ends) == [(0, 4), (1, 4)]
    assert last["usage"]["completion_tokens"] == 8
