import random

import pytest

from bench.errors import BenchError
from bench.simulate.engine import Engine
from bench.simulate.profile import Profile, load_profile


def engine_of(**changes):
    figures = {"step_s": 1.0, "token_s": 0.1, "kv_tokens": 40, "block_tokens": 4, "batch_tokens": 100}
    return Engine(Profile(**figures | changes))


def chain(name, blocks):
    return [(name, block) for block in range(blocks)]


def drain(engine):
    steps = []
    while engine.busy:
        steps.append(engine.step())
    return steps


def cached(engine, name, prompt_tokens, output_tokens=1):
    engine.add(name, chain(name, 10), prompt_tokens, output_tokens)
    return drain(engine)[-1].tokens[0].cached_tokens


def test_only_full_blocks_hit_and_the_last_token_is_recomputed():
    engine = engine_of()
    assert [cached(engine, "a", tokens) for tokens in (10, 12, 12, 13)] == [0, 8, 8, 12]


def test_generated_tokens_are_cached_too():
    engine = engine_of()
    cached(engine, "a", 4, output_tokens=9)
    assert cached(engine, "a", 20) == 12


def test_the_least_recently_freed_goes_first_and_its_tail_before_its_head():
    engine = engine_of()
    for name in "aba":
        cached(engine, name, 17)
    cached(engine, "c", 16)
    assert cached(engine, "b", 13) == 8
    assert cached(engine, "c", 17) == 16


def test_the_cpu_tier_gives_back_what_the_gpu_evicted_and_takes_time():
    engine = engine_of(cpu_tokens=400, load_s=0.01)
    for name in "ab":
        cached(engine, name, 37)
    engine.add("a", chain("a", 9), 37, 1)
    (step,) = drain(engine)
    assert step.tokens[0].cached_tokens == 36
    assert step.duration_s == pytest.approx(1 + 0.1 + 36 * 0.01)


def test_a_long_prefill_is_chunked_beside_a_decode():
    engine = engine_of(batch_tokens=8)
    engine.add("a", [], 4, 5)
    engine.step()
    engine.add("b", [], 16, 1)
    steps = drain(engine)
    assert [[token.request for token in step.tokens] for step in steps] == [["a"], ["a"], ["a", "b"], ["a"]]
    assert [step.duration_s for step in steps] == pytest.approx([1.8, 1.8, 1.3, 1.1])


def test_the_newest_request_is_preempted_and_recomputed():
    engine = engine_of()
    for name in "ab":
        engine.add(name, chain(name, 10), 16, 20)
    tokens = [token for step in drain(engine) for token in step.tokens]
    assert [token.request for token in tokens if token.last] == ["a", "b"]
    assert len(tokens) == 40 and sum(token.first for token in tokens) == 2
    assert engine.totals.preemptions == 1 and engine.totals.prefilled_tokens == 32 + 17


def test_a_request_that_can_never_fit_is_refused():
    with pytest.raises(ValueError, match="41 tokens"):
        engine_of().add("a", [], 40, 1)


@pytest.mark.parametrize("seed", range(20))
def test_coasting_changes_nothing_and_every_block_comes_back(seed):
    def play(coasts):
        rng, now_s, ends = random.Random(seed), 0.0, []
        engine = engine_of(kv_tokens=160, batch_tokens=32, context_s=0.003, attention_s=0.001, cpu_tokens=240)
        for number in range(60):
            tokens = rng.randint(1, 90)
            engine.add(number, chain(rng.randrange(6), tokens // 4), tokens, rng.randint(1, 50))
            if rng.random() < 0.2:
                engine.abort(rng.randint(0, number))
            until_s = now_s + (rng.uniform(0, 80) if number < 59 else 1e9)
            while engine.busy and now_s < until_s:
                if coasts and engine.coast_s():
                    now_s += engine.coast(until_s - now_s)
                    continue
                step = engine.step()
                now_s += step.duration_s
                ends += [(token, round(now_s, 4)) for token in step.tokens if token.first or token.last]
        assert engine.kv_usage == 0
        return ends

    assert play(coasts=True) == play(coasts=False)


def test_a_profile_is_read_from_a_file_and_a_bad_one_names_its_field(tmp_path):
    path = tmp_path / "profile.json"
    path.write_text('{"step_s": 0.01, "token_s": 1e-4,\r\n"kv_tokens": 9000}', "utf-8-sig")
    assert load_profile(str(path)).kv_tokens == 9000
    path.write_text('{"step_s": 0.01, "token_s": -1, "kv_tokens": 9000}')
    with pytest.raises(BenchError, match="token_s"):
        load_profile(str(path))
    with pytest.raises(BenchError, match="h100-8b"):
        load_profile("h100")
