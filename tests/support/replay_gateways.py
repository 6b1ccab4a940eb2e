"""Replay recorded conversations through one gateway and through four in rotation, and compare the prefill.

    python -m tests.support.replay_gateways FILE.jsonl.gz [--conversations N] [--fault clock|shuffle]
                                            [--context-tokens N] [--kv-tokens N] [--replica URL ...]

It starts a PostgreSQL server of its own. Without --replica it uses the simulator's engines, in real time.
"""

import argparse
import json
import random
import sys
import tempfile
import uuid
from collections import Counter
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

from bench.simulate.profile import Profile
from tests.fakes.background import wait_until
from tests.support.messages import requests_in
from tests.support.postgres import Postgres
from tests.support.recording import Manner, conversations_in
from tests.support.replay import BLOCK_TOKENS, FAULTS, engines_counts, replay
from tests.support.rotation import Rotation
from tests.support.timed_engine import TimedEngine


@dataclass(frozen=True)
class Workload:
    conversations: list
    concurrency: int = 8
    fault: str | None = None
    pause_s: float = 0.0
    context_tokens: int | None = None


def _seed(conversation, call):
    return conversation * 10_000 + call


def timed_engines(workload, count, kv_tokens, token_s):
    """They evict as vLLM does, and give the recorded replies."""
    replies = {
        _seed(number, call): conversation["messages"][len(messages)]
        for number, conversation in enumerate(workload.conversations)
        for call, messages in enumerate(requests_in(conversation["messages"]))
    }
    profile = Profile(step_s=1e-3, token_s=token_s, kv_tokens=kv_tokens, block_tokens=BLOCK_TOKENS)
    return [TimedEngine(profile, replies, manner=Manner(tokens=4)) for _ in range(count)]


def play(workload, gateways, urls, database_url, answers_whole=True, meanwhile=nullcontext):
    """One arm, cold by its salt. Without a database URL, the gateways share nothing."""
    common = {"cache_salt": uuid.uuid4().hex, "max_tokens": None if answers_whole else 1}
    settings = {"context_tokens": workload.context_tokens, "health_interval_s": 2}
    with (
        tempfile.TemporaryDirectory() as folder,
        Rotation(gateways, urls, folder, database_url, **settings) as rotation,
        meanwhile(rotation),
    ):
        before = engines_counts(urls)
        send = partial(
            replay,
            rotation,
            concurrency=workload.concurrency,
            fault=workload.fault,
            # It picks the recorded reply. On vLLM's CPU build, a seed and a long prompt crash the engine.
            fields=lambda *numbers: common | ({"seed": _seed(*numbers)} if answers_whole else {}),
            pause_s=workload.pause_s,
        )
        # The first goes alone, or chance would decide how many start before its fault is learned. It counts.
        runs = send(workload.conversations[:1]) + send(workload.conversations[1:], first=1)
        wait_until(rotation.has_no_background_work, timeout_s=150)
        calls = [call.response for run in runs for call in run]
        counts = {name: now - before[name] for name, now in engines_counts(urls).items()}
        rows = rotation.rows(len(calls)) if database_url else []
    return {
        "prefilled_tokens": counts["input_tokens"] - counts["cached_tokens"],
        "calls": len(calls),
        "failed": sum(not call.is_success for call in calls),
        "conversations_seen": len({call.headers.get("x-warmline-conversation") for call in calls}),
        "waited": sum(gateway.app._admission.waited_calls for gateway in rotation.gateways),
        "causes": Counter(row.cause for row in rows if row.cause),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--conversations", type=int, default=40, help="the first so many of the file")
    parser.add_argument("--messages", type=int, help="the first so many of each")
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--fault", choices=[name for name in FAULTS if name])
    parser.add_argument("--context-tokens", type=int, help="a short one brings cuts")
    parser.add_argument("--pause-s", type=float, default=0.0, help="the mean pause before a call")
    parser.add_argument("--replica", action="append", help="a real engine")
    parser.add_argument("--engines", type=int, default=4, help="how many simulated ones")
    parser.add_argument("--kv-tokens", type=int, default=2**21, help="of each of those")
    parser.add_argument("--token-s", type=float, default=1e-5, help="their prefill time")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="of the first repeat's order of conversations")
    parser.add_argument("--unshared", action="store_true", help="also four gateways with no common store")
    options = parser.parse_args()
    whole = conversations_in(options.file, options.conversations)
    conversations = [each | {"messages": each["messages"][: options.messages]} for each in whole]
    workload = Workload(
        conversations, options.concurrency, options.fault, options.pause_s, options.context_tokens
    )
    arms = {"one": 1, "four": 4} | ({"unshared": 4} if options.unshared else {})
    totals = Counter()
    # The gateways are threads here, and would each wait 5 ms for the interpreter at every message.
    sys.setswitchinterval(2e-4)
    with Postgres() as postgres:
        for seed, (arm, gateways) in product(
            range(options.seed, options.seed + options.repeats), arms.items()
        ):
            # Under pressure, the order in which they start changes the prefill by more than the arms differ.
            workload = replace(
                workload, conversations=random.Random(seed).sample(conversations, len(conversations))
            )
            with ExitStack() as stack:
                count = 0 if options.replica else options.engines
                engines = timed_engines(workload, count, options.kv_tokens, options.token_s)
                urls = options.replica or [stack.enter_context(engine).url for engine in engines]
                database_url = None if arm == "unshared" else postgres.new_database()
                result = play(workload, gateways, urls, database_url, answers_whole=bool(engines))
            totals[arm] += result["prefilled_tokens"]
            print(json.dumps({"seed": seed, "arm": arm} | result), flush=True)
    print(json.dumps({f"{arm}_over_one": round(totals[arm] / totals["one"], 4) for arm in list(arms)[1:]}))


if __name__ == "__main__":
    main()
