"""A profile fitted to timed trials, and the simulator's prediction for another."""

import random
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

from msgspec.structs import replace
from simpy import Environment

from bench.simulate.profile import Profile
from bench.simulate.replica import Process, Replica

_TERMS = ("step_s", "token_s", "attention_s", "context_s")
_SWEEPS = 2000
# Ids that every vocabulary has and none reserves.
_TOKEN_IDS = range(1000, 20_000)


class Client(NamedTuple):
    """Sends ever longer starts of its text, each as soon as the last is answered."""

    text: list[int]
    prompts_tokens: list[int]
    output_tokens: int


# Clients that run at the same time.
Trial = list[Client]


class Result(NamedTuple):
    seconds: float
    cached_share: float


def fitting_trials(longest_tokens: int, rng: random.Random) -> list[Trial]:
    """Each stresses one term, and none fills the cache."""
    long, short = longest_tokens, max(16, longest_tokens // 16)
    shapes = [
        (1, [long], 1),
        (1, [long // 4], 1),
        (1, [long // 2, long], 1),
        (1, [short], 48),
        (1, [long // 2], 48),
        (6, [short], 32),
        (2, [long // 3, long // 2], 16),
    ]
    return [[_client(prompts, output, rng) for _ in range(clients)] for clients, prompts, output in shapes]


def pressure_trial(kv_tokens: int, longest_tokens: int, rng: random.Random) -> Trial:
    """Unequal agents that end at one and a half times the cache, so that some calls hit and some miss."""
    agents = list[Client]()
    while sum(len(agent.text) for agent in agents) < 1.5 * kv_tokens:
        rounds = [rng.uniform(0.04, 0.14) for _ in range(rng.randint(4, 6))]
        prompts = [round(share * longest_tokens) for share in accumulate(rounds, initial=0.15)]
        agents.append(_client(prompts, rng.randint(4, 12), rng))
    return agents


def predict(profile: Profile, trial: Trial) -> Result:
    clock, size, cached = Environment(), profile.block_tokens, []
    replica = Replica(clock, profile)

    def play(number: int, client: Client) -> Process:
        for tokens in client.prompts_tokens:
            answer = replica.send(
                [number << 32 | n for n in range(tokens // size)], tokens, client.output_tokens
            )
            cached.append((yield answer.first_token))
            yield answer.finished

    clock.run(clock.all_of([clock.process(play(*each)) for each in enumerate(trial)]))
    return Result(clock.now, sum(cached) / sent_tokens(trial))


def fit(shape: Profile, trials: Sequence[Trial], seconds: Sequence[float]) -> Profile:
    """`shape` with the times that give the least squared relative error, none negative."""
    free = replace(shape, **dict.fromkeys(_TERMS, 0.0) | {"step_s": 1.0})

    def counts(trial: Trial) -> list[float]:
        # A trial's steps do not depend on how long they take, so its time is linear in each term.
        steps = predict(free, trial).seconds
        return [steps, *(predict(replace(free, **{term: 1.0}), trial).seconds - steps for term in _TERMS[1:])]

    rows = [
        [count / took_s for count in counts(trial)] for trial, took_s in zip(trials, seconds, strict=True)
    ]
    times_s = [0.0 for _ in _TERMS]
    for _ in range(_SWEEPS):
        for i in range(len(_TERMS)):
            pull = sum(row[i] * (1 - sum(map(mul, row, times_s))) for row in rows)
            times_s[i] = max(0.0, times_s[i] + pull / sum(row[i] ** 2 for row in rows))
    # A step that took no time would stop the clock.
    return replace(shape, **dict(zip(_TERMS, times_s, strict=True)) | {"step_s": max(1e-6, times_s[0])})


def sent_tokens(trial: Trial) -> int:
    return sum(sum(client.prompts_tokens) for client in trial)


def _client(prompts_tokens: list[int], output_tokens: int, rng: random.Random) -> Client:
    return Client(rng.choices(_TOKEN_IDS, k=max(prompts_tokens)), prompts_tokens, output_tokens)
