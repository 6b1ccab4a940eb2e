"""Replay recorded conversations through a gateway and report its excess prefill.

    python -m tests.support.replay FILE.jsonl.gz [--context-tokens N] [--replica URL ...]

Each line of the file is {"tools": [...], "messages": [...]}. Without --replica it uses four fake engines.
"""

import argparse
import gzip
import json
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass

import httpx

from tests.fakes.blocks import BlockCache
from tests.fakes.engine import FakeEngine
from tests.support.gateway import RunningGateway
from tests.support.messages import holds, is_well_formed, requests_in

BLOCK_TOKENS = 32


@dataclass
class Replayed:
    body: dict
    response: httpx.Response


def replay(gateway, conversations, concurrency=8):
    """Each conversation's calls, with no session header. `user` tags a call so that `figures` can find it."""
    model = gateway.http.get("/v1/models").json()["data"][0]["id"]

    def run(numbered):
        number, conversation = numbered
        common = {"model": model, "max_tokens": 1, "tools": conversation.get("tools")}
        bodies = [
            {**common, "messages": messages, "user": f"{number}.{call}"}
            for call, messages in enumerate(requests_in(conversation["messages"]))
        ]
        return [Replayed(body, gateway.http.post("/v1/chat/completions", json=body)) for body in bodies]

    with ThreadPoolExecutor(concurrency) as pool:
        return list(pool.map(run, enumerate(conversations)))


def floor_tokens(engine_url, calls):
    """What one endless cache would prefill for the unedited requests, tokenized by the engine."""
    cache, tokens = BlockCache(BLOCK_TOKENS), 0
    with httpx.Client(timeout=300, trust_env=False) as http:
        for call in calls:
            body = {name: call.body[name] for name in ("model", "messages", "tools")}
            ids = http.post(f"{engine_url}/tokenize", json=body).raise_for_status().json()["tokens"]
            tokens += len(ids) - cache.prefill(ids)
    return tokens


def figures(runs, engine_url, fakes=()):
    calls = [call for run in runs for call in run]
    answered = [call for call in calls if call.response.is_success]
    usages = [call.response.json()["usage"] for call in answered]
    prefilled = sum(
        usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"] for usage in usages
    )
    floor = floor_tokens(engine_url, calls)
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
    }
    if not fakes:
        return result
    arrived = {call.body["user"]: call.body for fake in fakes for call in fake.received}
    prompts = [(arrived[call.body["user"]]["messages"], call.body["messages"]) for call in answered]
    return result | {
        "engine_refusals": sum(len(fake.received) for fake in fakes) - len(answered),
        "changed_unannounced": sum(arrived[call.body["user"]] != call.body for call in unedited),
        "malformed": sum(not is_well_formed(prompt) for prompt, _ in prompts),
        "without_task": sum(
            not holds(p, next(m for m in sent if m["role"] == "user")) for p, sent in prompts
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--context-tokens", type=int, default=131_072, help="of the fake engines")
    parser.add_argument(
        "--replica", action="append", help=f"a cold engine with blocks of {BLOCK_TOKENS} tokens"
    )
    parser.add_argument("--concurrency", type=int, default=8)
    options = parser.parse_args()
    with gzip.open(options.file, "rt", encoding="utf-8") as lines:
        conversations = [json.loads(line) for line in lines]
    with ExitStack() as stack:
        fakes = [FakeEngine(options.context_tokens, BLOCK_TOKENS) for _ in range(0 if options.replica else 4)]
        urls = options.replica or [stack.enter_context(fake).url for fake in fakes]
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        gateway = stack.enter_context(RunningGateway(urls, folder, health_interval_s=2)).wait_for_replicas()
        print(json.dumps(figures(replay(gateway, conversations, options.concurrency), urls[0], fakes)))


if __name__ == "__main__":
    main()
