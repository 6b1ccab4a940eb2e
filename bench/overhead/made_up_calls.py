"""A ledger's worth of calls that were never made, the same ones each time."""

import random
from collections.abc import Iterator
from itertools import accumulate

from gateway.misses.causes import Cause
from gateway.store.entry import Entry
from gateway.store.ledger_tables import DAY_S

DAYS = 90
TENANTS = [f"app-{number:02}" for number in range(40)]
MODELS = ["Qwen/Qwen3-32B", "Qwen/Qwen3-4B-Instruct-2507", "openai/gpt-oss-120b"]
REPLICAS = [f"http://engine-{number}:8000" for number in range(8)]
# The worst cases for the rollups: a system prompt that is new on each call, and one for each user.
HEAD_FOR_EACH_CALL, HEAD_FOR_EACH_CONVERSATION, OBSERVED = TENANTS[2], TENANTS[1:12:4], TENANTS[2:6]
_CHANCE_MISSES: list[Cause] = ["history_edited", "client_window", "cut", "moved", "tools_changed"]
_CHANCE_MISSES += ["evicted"] * 4
_TENANT_WEIGHTS = list(accumulate(1 / rank for rank in range(1, len(TENANTS) + 1)))
_TOKENS_PER_S = 9000


def _conversation(rng: random.Random, at_s: float) -> Iterator[Entry]:
    """Ten calls on average, in three turns."""
    [tenant] = rng.choices(TENANTS, cum_weights=_TENANT_WEIGHTS)
    model, replica, key = rng.choices(MODELS, (6, 3, 1))[0], rng.choice(REPLICAS), rng.randbytes(8).hex()
    prompt = TENANTS.index(tenant) * 3 + rng.randrange(3)
    head = key if tenant in HEAD_FOR_EACH_CONVERSATION else f"{prompt * 0x9E3779B97F4A7C15 % 2**64:016x}"
    head_tokens, name = 400 + prompt * 7919 % 20_000, f"session-{key[:10]}" if rng.random() < 0.5 else None
    policy, chance, seen = "observe" if tenant in OBSERVED else "default", rng.random, 0
    for turn in range(1, 2 + int(rng.expovariate(1 / 2.5))):
        for number in range(1, 2 + int(rng.expovariate(1 / 2.85))):
            at_s += 2 + 10 * chance()
            cause: Cause | None = None if seen else "cold"
            place, lost = None, 0
            if seen and tenant == HEAD_FOR_EACH_CALL:
                cause, place, lost, head = "system_changed", "messages[0]", seen, rng.randbytes(8).hex()
            elif seen and chance() < 0.05:
                cause, lost = rng.choice(_CHANCE_MISSES), int(seen * chance())
                if cause in ("history_edited", "cut"):
                    place = f"messages[{rng.randrange(turn * 6)}]"
            new, luck = 50 + int(2500 * chance() ** 2) + (0 if seen else head_tokens), chance()
            yield Entry(
                request_id=f"{key}{turn:04x}{number:04x}",
                at_s=at_s,
                tenant=tenant,
                model=model,
                kind="summary" if cause == "cut" and luck < 0.3 else "client",
                outcome="ok" if luck < 0.98 else "stopped" if luck < 0.995 else "retried",
                policy=policy,
                conversation=key,
                name=name,
                turn=turn,
                round=number,
                replica=replica,
                response_id=f"chatcmpl-{key}{number}",
                sent_chars=(seen + new) * 4,
                head=head,
                head_tokens=head_tokens,
                input_tokens=seen + new,
                cached_tokens=seen - lost,
                output_tokens=20 + int(400 * chance()),
                estimated=0.98 < luck < 0.985,
                distinct_tokens=new,
                first_token_ms=30 + (new + lost) * 1000 // _TOKENS_PER_S,
                elapsed_ms=2000,
                prefill_s=(new + lost) / _TOKENS_PER_S,
                saved_s=(seen - lost) / _TOKENS_PER_S,
                lost_s=lost / _TOKENS_PER_S,
                cause=cause,
                lost_tokens=lost,
                place=place,
                character=120 if place else None,
                guard="repeats" if number == 20 else None,
                would_save_tokens=lost - 20 if policy == "observe" else None,
            )
            seen += new
        at_s += 60 * chance()


def calls_by_day(count: int, now_s: float) -> Iterator[list[Entry]]:
    rng, start_s = random.Random(0), now_s - DAYS * DAY_S
    for day in range(DAYS):
        wanted, entries = count * (day + 1) // DAYS - count * day // DAYS, list[Entry]()
        while len(entries) < wanted:
            entries += _conversation(rng, start_s + (day + len(entries) / wanted) * DAY_S)
        yield entries[:wanted]
