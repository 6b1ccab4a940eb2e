"""Replay recorded conversations through a gateway and report its excess prefill.

    python -m tests.support.replay FILE.jsonl.gz [--context-tokens N] [--replica URL ...]
                                   [--fault clock|shuffle] [--warm-up N] [--policy NAME]

Each line of the file is {"tools": [...], "messages": [...]}. Without --replica it uses four fake engines.
"""

import argparse
import json
import random
import re
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import httpx

from tests.contract.client import Metrics
from tests.fakes.background import wait_until
from tests.fakes.blocks import BlockCache
from tests.fakes.engine import FakeEngine
from tests.fakes.template import text_of
from tests.support.gateway import RunningGateway
from tests.support.messages import holds, is_well_formed, requests_in
from tests.support.recording import conversations_in
from tests.support.talk import shuffled_tools

BLOCK_TOKENS = 32
_TIME = re.compile(r"[\d-]{10}T[\d:]{8}\.\d{3}\+00:00")


@dataclass
class Replayed:
    # As a well-behaved client would send it, and as it was sent.
    body: dict
    sent: dict
    response: httpx.Response


def with_clock(body):
    rules, *history = body["messages"]
    now = f"Current time: {datetime.now(UTC).isoformat(timespec='milliseconds')}"
    return body | {"messages": [rules | {"content": f"{now}\n{rules['content']}"}, *history]}


def with_shuffled_tools(body):
    return body | {"tools": shuffled_tools(body["tools"], random.Random(body["user"]))}


FAULTS = {None: lambda body: body, "clock": with_clock, "shuffle": with_shuffled_tools}


def replay(gateway, conversations, concurrency=8, fault=None, first=0, fields=lambda *_: {}, pause_s=0.0):
    """Each conversation's calls, with no session header. `user` tags a call so that `figures` can find it.

    `fields` gives more of a body, from the numbers of its conversation and call.
    """
    model = gateway.http.get("/v1/models").json()["data"][0]["id"]

    def call(body):
        time.sleep(pause_s * random.Random(body["user"]).uniform(0.5, 1.5))
        sent = FAULTS[fault](body)
        return Replayed(body, sent, gateway.http.post("/v1/chat/completions", json=sent))

    def run(numbered):
        number, conversation = numbered
        if number - first < concurrency:
            time.sleep((number - first) * pause_s)
        common = {"model": model, "max_tokens": 1, "tools": conversation.get("tools")}
        return [
            call({**common, "messages": messages, "user": f"{number}.{position}", **fields(number, position)})
            for position, messages in enumerate(requests_in(conversation["messages"]))
        ]

    with ThreadPoolExecutor(concurrency) as pool:
        return list(pool.map(run, enumerate(conversations, first)))


def floor_tokens(engine_url, calls, warm_up_calls):
    """What one endless cache would prefill for the well-behaved requests, tokenized by the engine."""
    cache, tokens = BlockCache(BLOCK_TOKENS), []
    with httpx.Client(timeout=300, trust_env=False) as http:
        for call in [*warm_up_calls, *calls]:
            body = {name: call.body[name] for name in ("model", "messages", "tools")}
            ids = http.post(f"{engine_url}/tokenize", json=body).raise_for_status().json()["tokens"]
            tokens.append(len(ids) - cache.prefill(ids))
    return sum(tokens[len(warm_up_calls) :])


def engines_counts(urls):
    """The engines' own totals, under the ledger's names."""
    names = {
        "input_tokens": "prompt_tokens_total",
        "cached_tokens": "prompt_tokens_cached_total",
        "output_tokens": "generation_tokens_total",
    }
    pages = [Metrics(httpx.get(f"{url}/metrics", trust_env=False).text) for url in urls]
    return {name: int(sum(page.value(metric) for page in pages)) for name, metric in names.items()}


def figures(gateway, runs, engine_url, fakes=(), warm_up_runs=()):
    calls = [call for run in runs for call in run]
    answered = [call for call in calls if call.response.is_success]
    gateway.row_of(calls[-1].response)
    wait_until(gateway.has_no_background_work)
    # From the ledger, so that what the gateway prefilled ahead of a call counts too.
    ids = {call.response.headers["x-request-id"] for call in calls}
    rows = [row for row in gateway.rows() if row.request_id in ids]
    prefilled = sum(row.input_tokens - row.cached_tokens for row in rows)
    floor = floor_tokens(engine_url, calls, [call for run in warm_up_runs for call in run])
    replicas = Counter(call.response.headers["x-warmline-replica"] for call in answered)
    unedited = [call for call in answered if call.response.headers["x-warmline-edits"] == "none"]
    result = {
        "calls": len(calls),
        "failed": len(calls) - len(answered),
        "edited": len(answered) - len(unedited),
        "prefilled_tokens": prefilled,
        "floor_tokens": floor,
        "excess_prefill": round(prefilled / floor, 3),
        "busiest_share": round(max(replicas.values()) / len(answered), 3),
        "moved": sum(
            len({call.response.headers.get("x-warmline-replica") for call in run}) > 1 for run in runs
        ),
        "causes": Counter(row.cause for row in rows if row.cause),
        # Excess prefill is over the requests' floor, so it falls when text is removed.
        "removed_tokens": sum(row.capped_tokens + row.cut_tokens for row in rows),
        "shortened_calls": sum(row.capped_tokens + row.cut_tokens > 0 for row in rows),
        "would_save_tokens": sum(row.would_save_tokens or 0 for row in rows),
        "would_remove_tokens": sum(row.would_remove_tokens for row in rows),
    }
    if not fakes:
        return result
    received = [call for fake in fakes for call in fake.received if "user" in call.body]
    arrived = {call.body["user"]: call.body for call in received}
    prompts = [(arrived[call.body["user"]]["messages"], call.sent["messages"]) for call in answered]
    return result | {
        "engine_refusals": sum(not call.prompt_tokens for call in received),
        "changed_unannounced": sum(arrived[call.body["user"]] != call.sent for call in unedited),
        "malformed": sum(not is_well_formed(prompt) for prompt, _ in prompts),
        "without_task": sum(
            not holds(p, next(m for m in sent if m["role"] == "user")) for p, sent in prompts
        ),
        "without_the_time": sum(_times_in(prompt) != _times_in(sent) for prompt, sent in prompts),
    }


def _times_in(messages):
    return [time for message in messages for time in _TIME.findall(text_of(message))]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--context-tokens", type=int, default=131_072, help="of the fake engines")
    parser.add_argument(
        "--replica", action="append", help=f"a cold engine with blocks of {BLOCK_TOKENS} tokens"
    )
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--fault", choices=[name for name in FAULTS if name])
    parser.add_argument(
        "--warm-up", type=int, default=0, help="conversations that are played but not counted"
    )
    parser.add_argument("--policy", default="default")
    options = parser.parse_args()
    conversations = conversations_in(options.file)
    with ExitStack() as stack:
        fakes = [FakeEngine(options.context_tokens, BLOCK_TOKENS) for _ in range(0 if options.replica else 4)]
        urls = options.replica or [stack.enter_context(fake).url for fake in fakes]
        folder, before = stack.enter_context(tempfile.TemporaryDirectory()), engines_counts(urls)
        gateway = RunningGateway(urls, folder, health_interval_s=2, policy=options.policy)
        stack.enter_context(gateway).wait_for_replicas()
        play = partial(replay, gateway, concurrency=options.concurrency, fault=options.fault)
        warm_up = play(conversations[: options.warm_up])
        runs = play(conversations[options.warm_up :], first=options.warm_up)
        result = figures(gateway, runs, urls[0], fakes, warm_up)
        total = gateway.http.get("/admin/usage").json()["total"]
        counted = {name: [total[name], now - before[name]] for name, now in engines_counts(urls).items()}
        print(json.dumps(result | {"ledger_and_engines": counted}))


if __name__ == "__main__":
    main()
