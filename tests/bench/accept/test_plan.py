"""The sizes of a full run, and the time that they take on the simulator."""

import pytest
from msgspec.structs import replace

from bench.accept import plan
from bench.simulate.profile import PROFILES
from bench.simulate.run import Run
from bench.simulate.script import Call
from bench.simulate.workload import Arrival
from bench.workloads import synthetic
from tests.bench.benching import source

GIB = 2**30
H100 = PROFILES["h100-8b"]


@pytest.mark.parametrize(
    ("default_gib", "default_tokens", "bound_gib"),
    [(70, 450_000, 8), (None, None, 8), (70, None, 8), (10, 70_000, 5), (64, 3_200_000, 2)],
)
def test_the_cache_to_outgrow_is_bounded_in_bytes_and_in_tokens(default_gib, default_tokens, bound_gib):
    bounds = plan.cache_bounds(plan.FULL, default_gib and default_gib * GIB, default_tokens)
    assert bounds == [bound_gib * GIB // share for share in (1, 2, 4)]


def tokens_of(call):
    return sum(len(message["content"].split()) for message in call.messages)


@pytest.mark.parametrize(("context_tokens", "agents"), [(131_072, 12), (8_192, 24)])
def test_the_agents_end_at_their_total_whatever_the_context(context_tokens, agents):
    workload = synthetic.outgrowing(source(plan.FULL.sizes, context_tokens), 12, 150_000)
    last = [list(workload.calls(number))[-1] for number in range(workload.size)]
    assert (workload.size, sum(map(tokens_of, last))) == (agents, pytest.approx(150_000, rel=0.03))
    assert max(map(tokens_of, last)) < 0.8 * context_tokens


def simulated_s(workload, profile, policy="session-hashing", is_cached=True):
    arrivals = []
    for number in range(workload.size):
        script = []
        for index, call in enumerate(workload.calls(number)):
            tokens, owner = tokens_of(call), number if is_cached else index
            blocks = [owner << 32 | n for n in range(tokens // profile.block_tokens)]
            pause_s = call.pause_s if workload.size > 1 else 0
            sequel = (index - 1, script[-1].prompt_tokens) if script else ()
            script.append(Call(blocks, tokens, call.output_tokens, pause_s, not call.ends_turn, *sequel))
        arrivals.append(Arrival(str(number), 0, script, 0))
    return Run(policy, 1, profile).play(arrivals).done_s


def test_on_a_simulated_h100_the_arms_take_under_four_minutes():
    """The model has twice the default one's weights. The repaired clock is counted as if it were not."""
    [turn] = synthetic.agent(full := source(plan.FULL.sizes))
    turns_s = simulated_s(turn, H100) + 3 * simulated_s(turn, H100, is_cached=False)
    cache_tokens = plan.cache_bounds(plan.FULL, 70 * GIB, 450_000)[0] // 2**17
    agents = synthetic.outgrowing(full, plan.AGENTS, round(plan.CACHE_MULTIPLE * cache_tokens))
    tier, tier_gateway, plain, plain_gateway = (
        simulated_s(agents, replace(H100, kv_tokens=cache_tokens, cpu_tokens=multiple * cache_tokens), policy)
        for multiple in (4, 0)
        for policy in ("session-hashing", "warmline")
    )
    assert tier_gateway == pytest.approx(tier, rel=0.05)
    assert tier < plain_gateway < plain
    assert turns_s + tier + tier_gateway + plain + plain_gateway < 210
