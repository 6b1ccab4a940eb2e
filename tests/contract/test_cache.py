"""What `cached_tokens` means."""

import pytest

from gateway.upstream.replicas.metrics import read_figures
from tests.contract.client import (
    BLOCK_TOKENS,
    CHAT,
    COMPLETIONS,
    QUESTION,
    cached_tokens,
    fresh_ids,
    fresh_salt,
    text_of,
)


@pytest.mark.parametrize(("prompt_tokens", "hit_tokens"), [(31, 0), (32, 0), (33, 32), (64, 32), (100, 96)])
def test_a_miss_is_zero_and_a_repeat_hits_the_whole_blocks_before_its_last_token(
    engine, prompt_tokens, hit_tokens
):
    ids = fresh_ids(prompt_tokens)
    assert engine.hit_tokens(ids) == 0
    # A RAM tier also supplies the block that a prompt ends with.
    if prompt_tokens % BLOCK_TOKENS == 0 and read_figures(engine.get("/metrics").text).tiers:
        hit_tokens = prompt_tokens
    assert engine.hit_tokens(ids) == hit_tokens


@pytest.mark.parametrize(("earlier_tokens", "hit_tokens"), [(64, 64), (90, 64)])
def test_an_extension_hits_the_whole_blocks_of_the_earlier_prompt(engine, earlier_tokens, hit_tokens):
    ids = fresh_ids(130)
    engine.hit_tokens(ids[:earlier_tokens])
    assert engine.hit_tokens(ids) == hit_tokens


@pytest.mark.parametrize(("position", "hit_tokens"), [(0, 0), (31, 0), (70, 64)])
def test_one_changed_token_loses_its_block_and_all_after_it(engine, position, hit_tokens):
    ids = fresh_ids(130)
    engine.hit_tokens(ids)
    ids[position] += 1
    assert engine.hit_tokens(ids) == hit_tokens


def test_a_second_turn_hits_the_first(engine):
    salt = fresh_salt()
    messages = [{"role": "system", "content": "Answer briefly and politely. " * 15}, *QUESTION]
    first = engine.call(CHAT, messages=messages, cache_salt=salt)
    messages += [
        {"role": "assistant", "content": text_of(first["choices"][0])},
        {"role": "user", "content": "And of France?"},
    ]
    hit_tokens = cached_tokens(engine.call(CHAT, messages=messages, cache_salt=salt)["usage"])
    usage = first["usage"]
    assert usage["prompt_tokens"] // BLOCK_TOKENS * BLOCK_TOKENS <= hit_tokens <= usage["total_tokens"]


def test_each_salt_has_a_cache_of_its_own(engine):
    ids = fresh_ids(70)
    salts = [{}, {"cache_salt": fresh_salt()}, {"cache_salt": fresh_salt()}]
    assert [engine.hit_tokens(ids, **salt) for salt in salts] == [0, 0, 0]
    assert [engine.hit_tokens(ids, **salt) for salt in salts] == [64, 64, 64]


def test_a_salt_adds_no_tokens(engine, path):
    plain, salted = engine.call(path), engine.call(path, cache_salt=fresh_salt())
    assert salted["usage"]["prompt_tokens"] == plain["usage"]["prompt_tokens"]


def test_a_stream_reports_its_hit_in_the_last_chunk(engine):
    ids = fresh_ids(70)
    streams = [
        engine.chunks(COMPLETIONS, prompt=ids, stream_options={"include_usage": True}) for _ in range(2)
    ]
    assert [cached_tokens(chunks[-1]["usage"]) for chunks in streams] == [0, 64]
