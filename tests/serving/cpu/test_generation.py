"""The answers are the model's own, whatever the cache and the batch hold."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import GenerationConfig

from serving.cpu.batcher import Batcher
from tests.contract.client import CHAT, COMPLETIONS, cached_tokens, text_of

# Two layers of keys and values, two heads of eight float32 numbers each.
TOKEN_BYTES = 2 * 2 * 2 * 8 * 4
SMALL_CACHE = {"max_model_len": 512, "kv_cache_memory_bytes": 512 * TOKEN_BYTES}


def ids(count, seed):
    return random.Random(seed).choices(range(1000, 40_000), k=count)


def complete(client, prompt, max_tokens=12, **fields):
    answer = client.call(COMPLETIONS, prompt=prompt, max_tokens=max_tokens, **fields)
    return answer["choices"][0]["text"], cached_tokens(answer["usage"])


def test_cold_warm_and_salted_answers_are_all_the_plain_models(tiny, reference):
    prompt = ids(600, seed=1)
    expected = reference(prompt, 12)
    assert complete(tiny, prompt) == (expected, 0)
    assert complete(tiny, prompt) == (expected, 576)
    assert complete(tiny, prompt, cache_salt="other") == (expected, 0)
    assert complete(tiny, prompt, cache_salt="other") == (expected, 576)


def test_generated_tokens_are_cached_too(tiny, tiny_network, reference):
    prompt = ids(60, seed=2)
    [extended] = tiny_network.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=40).tolist()
    complete(tiny, prompt, max_tokens=40)
    assert complete(tiny, extended) == (reference(extended, 12), 96)


def test_prompts_in_one_batch_do_not_see_each_other(tiny, reference):
    prompts = [ids(count, seed=3) for count in (5, 300)] + [ids(count, seed=count) for count in (40, 90)]
    answer = tiny.call(COMPLETIONS, prompt=prompts, max_tokens=8)
    assert list(map(text_of, answer["choices"])) == [reference(prompt, 8) for prompt in prompts]
    assert answer["usage"]["prompt_tokens"] == 435


def test_nothing_is_reused_with_caching_off(serving, reference):
    prompt = ids(100, seed=4)
    with serving(max_model_len=512, enable_prefix_caching=False) as client:
        assert [complete(client, prompt) for _ in range(2)] == [(reference(prompt, 12), 0)] * 2
        assert client.metrics().sample("vllm:cache_config_info").labels["enable_prefix_caching"] == "False"


def test_a_full_cache_gives_up_only_the_tail_of_its_least_recently_used_prompt(serving):
    first, second, third = (ids(192, seed) for seed in (5, 6, 7))
    with serving(**SMALL_CACHE) as client:
        for prompt in (first, second, first, third):
            client.hit_tokens(prompt)
        # Three prompts of six blocks are two more than the cache holds.
        assert client.hit_tokens(second[:161]) == 128
        assert client.hit_tokens(third) == 160


def test_calls_that_together_outgrow_the_cache_all_get_the_right_answer(serving, reference):
    prompts = [ids(64, seed=8) + ids(20 + seed, seed) for seed in range(10, 16)]
    with serving(**SMALL_CACHE) as client, ThreadPoolExecutor(len(prompts)) as pool:
        texts = list(pool.map(lambda prompt: complete(client, prompt, max_tokens=100)[0], prompts))
        assert client.metrics().value("generation_tokens_total") == 600
        assert client.metrics().value("kv_cache_usage_perc") == 0
    assert texts == [reference(prompt, 100) for prompt in prompts]


def test_a_stop_string_ends_the_answer_before_it(tiny, reference):
    prompt = ids(20, seed=9)
    text = reference(prompt, 12)
    stop = text[20:32]
    [choice] = tiny.call(COMPLETIONS, prompt=prompt, max_tokens=500, stop=stop)["choices"]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == (text[:20], "stop", stop)
    *chunks, last = tiny.chunks(
        COMPLETIONS, prompt=prompt, max_tokens=500, stop=[stop], stream_options={"include_usage": True}
    )
    assert "".join(text_of(chunk["choices"][0]) for chunk in chunks) == text[:20]
    assert last["usage"]["completion_tokens"] <= 12


def test_choices_differ_and_a_seed_repeats_them(tiny):
    first, again, other = (
        list(map(text_of, tiny.call(CHAT, n=3, temperature=1, seed=seed)["choices"])) for seed in (1, 1, 50)
    )
    assert first == again
    assert len({*first, *other}) == 6


@pytest.mark.parametrize("narrowing", [{"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}, {"temperature": 1e-30}])
def test_the_narrowest_sampling_is_greedy(tiny, reference, narrowing):
    prompt = ids(10, seed=30)
    assert complete(tiny, prompt, **({"temperature": 2} | narrowing))[0] == reference(prompt, 12)


def test_a_failed_forward_pass_ends_the_stream_with_an_error_and_fails_health(serving, monkeypatch):
    def out_of_memory(_):
        raise MemoryError

    with serving(max_model_len=512) as client:
        monkeypatch.setattr(Batcher, "run", out_of_memory)
        [event] = client.chunks(CHAT)
        assert event["error"]["code"] == 500
        assert client.get("/health").status_code == 503
        assert client.refusal(CHAT, 503)["type"] == "InternalServerError"


def test_the_repetition_penalty_of_the_model_or_the_call_applies(
    tiny_network, tiny_folder, tokenizer, tmp_path, serving
):
    def generated(penalty):
        [whole] = tiny_network.generate(
            torch.tensor([prompt]), do_sample=False, max_new_tokens=12, repetition_penalty=penalty
        ).tolist()
        return tokenizer.decode(whole[len(prompt) :], skip_special_tokens=True).rstrip("\ufffd")

    prompt, folder = ids(40, seed=9), shutil.copytree(tiny_folder, tmp_path / "model")
    # Below 1 it draws the model to repeat itself, which shows even on random weights.
    GenerationConfig(repetition_penalty=0.2).save_pretrained(folder)
    with serving(model=str(folder), max_model_len=256) as client:
        assert complete(client, prompt)[0] == generated(0.2)
        assert complete(client, prompt, repetition_penalty=1)[0] == generated(1.0) != generated(0.2)
