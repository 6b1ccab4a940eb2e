from itertools import pairwise

import pytest

from bench.errors import BenchError
from bench.text import Filler
from bench.workloads import CPU_SIZES, GPU_SIZES, agent_turn, long_chat
from tests.fakes import template


def prompts(workload):
    return [template.render(request["messages"], request.get("tools")) for request in workload.requests]


@pytest.mark.parametrize("build", [agent_turn, long_chat])
def test_a_seed_fixes_the_requests_and_each_extends_the_last(build):
    workload = build(CPU_SIZES, Filler("one"))
    assert workload == build(CPU_SIZES, Filler("one")) != build(CPU_SIZES, Filler("two"))
    for earlier, later in pairwise(prompts(workload)):
        assert later[: len(earlier)] == earlier
    assert {(request["max_tokens"], request["ignore_eos"]) for request in workload.requests} == {(4, True)}


def test_text_is_sized_for_the_tokenizer():
    assert len(Filler("seed", tokens_per_word=1.25).text(1000).split()) == 800


@pytest.mark.parametrize("context_tokens", [2048, 8192, 32_768, 65_536])
@pytest.mark.parametrize("build", [agent_turn, long_chat])
def test_workloads_shrink_to_fit_the_context(build, context_tokens):
    longest = prompts(build(GPU_SIZES.fitted(context_tokens), Filler("seed")))[-1]
    assert len(longest) <= context_tokens * 7 / 8


def test_workloads_that_fit_are_left_alone():
    assert GPU_SIZES.fitted(81_920) == GPU_SIZES
    assert CPU_SIZES.fitted(4096) == CPU_SIZES


def test_a_context_too_short_for_any_workload():
    with pytest.raises(BenchError, match="context of 256 tokens is too short"):
        CPU_SIZES.fitted(256)
