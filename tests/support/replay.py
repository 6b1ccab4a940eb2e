"""Replay recorded conversations through a gateway and report its excess prefill.

    python -m tests.support.replay FILE.jsonl.gz [--fault HABIT] [--format N|all] [--warm-up N] [--limit N]
                                   [--policy NAME] [--replica URL ...] [--calls N] [--chars N]

Each line of the file is {"tools": [...], "messages": [...]}. Without --replica it uses four fake engines.
It prints a line for each format of the habit, from a fresh gateway and a cold cache.
"""

import argparse
import json
import random
import re
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import httpx

from bench.replay.arrival import lacks_text
from bench.workloads.faults import chosen_faults, with_fault
from bench.workloads.model import Call, Workload
from tests.contract.client import Metrics
from tests.fakes.background import wait_until
from tests.fakes.blocks import BlockCache
from tests.fakes.engine import FakeEngine
from tests.fakes.template import text_of
from tests.support.gateway import RunningGateway
from tests.support.messages import holds, is_well_formed, requests_in
from tests.support.recording import conversations_in

BLOCK_TOKENS = 32
FAULTS = ("clock:2", "shuffled-tools:2")
# The command prints these even when they are zero.
_MAIN_FIGURES = ("excess_prefill", "cached_share", "causes", "split", "moved", "text_missing", "changed")
_TIME = re.compile(r"[\d-]{10}T[\d:]{8}\.\d{3}\+00:00")


@dataclass
class Replayed:
    # As a well-behaved client would send it, and as it was sent.
    body: dict
    sent: dict
    response: httpx.Response
    habit_call: Call


def replay(
    gateway,
    conversations,
    concurrency=8,
    fault=None,
    first=0,
    fields=lambda *_: {},
    pause_s=0.0,
):
    """Each conversation's calls, with no session header. `user` tags a call so that `figures` can find it.

    `fault` names a habit. `fields` gives more of a body, from the numbers of its conversation and call.
    """
    model = gateway.http.get("/v1/models").json()["data"][0]["id"]

    def send(call, number, position):
        common = {"model": model, "max_tokens": 1, "user": f"{number}.{position}", **fields(number, position)}
        time.sleep(pause_s * random.Random(common["user"]).uniform(0.5, 1.5))
        sent, tidy = ({"tools": c.tools or None, "messages": c.messages} | common for c in (call, call.tidy))
        return Replayed(tidy, sent, gateway.http.post("/v1/chat/completions", json=sent), call)

    def run(numbered):
        number, conversation = numbered
        if number - first < concurrency:
            time.sleep((number - first) * pause_s)
        tidy = (
            Call(each, conversation.get("tools") or (), 1) for each in requests_in(conversation["messages"])
        )
        calls = with_fault(Workload("", "", lambda _: tidy), fault or "none").calls(number)
        return [send(call, number, position) for position, call in enumerate(calls)]

    with ThreadPoolExecutor(concurrency) as pool:
        return list(pool.map(run, enumerate(conversations, first)))


def floor_tokens(engine_url, calls, warm_up_calls, fake=None):
    """What one endless cache would prefill for the well-behaved requests, tokenized by the engine."""
    cache, tokens = BlockCache(BLOCK_TOKENS), []
    with httpx.Client(timeout=300, trust_env=False) as http:
        for call in [*warm_up_calls, *calls]:
            body = {name: call.body.get(name) for name in ("model", "messages", "tools")}
            if fake:
                ids = fake.prompt_ids(body)
            else:
                ids = http.post(f"{engine_url}/tokenize", json=body).raise_for_status().json()["tokens"]
            tokens.append(len(ids) - cache.prefill(ids))
    return sum(tokens[len(warm_up_calls) :])


class KeptFloor:
    """`floor_tokens`, computed again only when the tidy bodies differ from the last ones."""

    def __init__(self):
        self._bodies, self._tokens = None, 0

    def __call__(self, engine_url, calls, warm_up_calls, fake=None):
        bodies = [[call.habit_call.tidy for call in part] for part in (warm_up_calls, calls)]
        if bodies != self._bodies:
            self._bodies, self._tokens = bodies, floor_tokens(engine_url, calls, warm_up_calls, fake)
        return self._tokens


def engines_counts(urls):
    """The engines' own totals, under the ledger's names."""
    names = {
        "input_tokens": "prompt_tokens_total",
        "cached_tokens": "prompt_tokens_cached_total",
        "output_tokens": "generation_tokens_total",
    }
    pages = [Metrics(httpx.get(f"{url}/metrics", trust_env=False).text) for url in urls]
    return {name: int(sum(page.value(metric) for page in pages)) for name, metric in names.items()}


def figures(gateway, runs, engine_url, fakes=(), warm_up_runs=(), floor_of=floor_tokens):
    calls = [call for run in runs for call in run]
    answered = [call for call in calls if call.response.is_success]
    gateway.row_of(calls[-1].response)
    wait_until(gateway.has_no_background_work)
    # From the ledger, so that what the gateway prefilled ahead of a call counts too.
    ids = {call.response.headers["x-request-id"] for call in calls}
    rows = [row for row in gateway.rows() if row.request_id in ids]
    prefilled = sum(row.input_tokens - row.cached_tokens for row in rows)
    input_tokens = sum(row.input_tokens for row in rows if row.kind == "client")
    warm_up_calls = [call for run in warm_up_runs for call in run]
    floor = floor_of(engine_url, calls, warm_up_calls, fakes[0] if fakes else None)
    replicas = Counter(call.response.headers["x-warmline-replica"] for call in answered)
    unedited = [call for call in answered if call.response.headers["x-warmline-edits"] == "none"]
    result = {
        "calls": len(calls),
        "untidy_calls": sum(call.sent != call.body for call in calls),
        "failed": len(calls) - len(answered),
        "edited": len(answered) - len(unedited),
        "prefilled_tokens": prefilled,
        "floor_tokens": floor,
        "excess_prefill": round(prefilled / floor, 3),
        "cached_share": round(1 - prefilled / input_tokens, 3),
        "busiest_share": round(max(replicas.values()) / len(answered), 3),
        "split": _runs_with_several(runs, "x-warmline-conversation"),
        "moved": _runs_with_several(runs, "x-warmline-replica"),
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
        "text_missing": sum(
            lacks_text(arrived[call.body["user"]]["messages"], call.habit_call) for call in answered
        ),
        "changed": sum(prompt != sent for prompt, sent in prompts),
        "engine_refusals": sum(not call.prompt_tokens for call in received),
        "changed_unannounced": sum(arrived[call.body["user"]] != call.sent for call in unedited),
        "malformed": sum(not is_well_formed(prompt) for prompt, _ in prompts),
        "without_task": sum(not _holds_task(prompt, sent) for prompt, sent in prompts),
        "without_the_time": sum(_times_in(prompt) != _times_in(sent) for prompt, sent in prompts),
    }


def _runs_with_several(runs, header):
    return sum(len({call.response.headers.get(header) for call in run} - {None}) > 1 for run in runs)


def _holds_task(prompt, sent):
    task = next((message for message in sent if message["role"] == "user"), None)
    return task is None or holds(prompt, task)


def _times_in(messages):
    return [time for message in messages for time in _TIME.findall(text_of(message))]


def shortened(conversation, calls=None, chars=None):
    """Its first so many calls, with so many characters of each message."""
    messages = conversation["messages"]
    ends = [end for end, message in enumerate(messages, 1) if message["role"] == "assistant"][:calls]
    messages = messages[: max(ends, default=0)]
    if chars:
        messages = [m | {"content": text_of(m)[:chars]} if m.get("content") else m for m in messages]
    return conversation | {"messages": messages}


def measure(conversations, options, fault, floor_of):
    with ExitStack() as stack:
        fakes = [FakeEngine(options.context_tokens, BLOCK_TOKENS) for _ in range(0 if options.replica else 4)]
        urls = options.replica or [stack.enter_context(fake).url for fake in fakes]
        folder, before = stack.enter_context(tempfile.TemporaryDirectory()), engines_counts(urls)
        gateway = RunningGateway(urls, folder, health_interval_s=2, policy=options.policy)
        stack.enter_context(gateway).wait_for_replicas()
        salt = {"cache_salt": uuid.uuid4().hex} if options.replica else {}
        play = partial(
            replay,
            gateway,
            concurrency=options.concurrency,
            fault=fault,
            fields=lambda *_: salt,
        )
        warm_up = play(conversations[: options.warm_up])
        runs = play(conversations[options.warm_up :], first=options.warm_up)
        result = figures(gateway, runs, urls[0], fakes, warm_up, floor_of)
        total = gateway.http.get("/admin/usage").json()["total"]
        counted = {name: [total[name], now - before[name]] for name, now in engines_counts(urls).items()}
    for fake in fakes:
        # Hundreds of megabytes on long runs, which would otherwise wait for the cycle collector.
        fake.received.clear()
    return result | {"ledger_and_engines": counted}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--context-tokens", type=int, default=131_072, help="of the fake engines")
    parser.add_argument("--replica", action="append", help=f"an engine with blocks of {BLOCK_TOKENS} tokens")
    parser.add_argument("--concurrency", type=int, default=8)
    parser.add_argument("--fault", default="none", help="the client's habit")
    parser.add_argument("--limit", type=int, help="the first so many conversations, warm-up included")
    parser.add_argument("--calls", type=int, help="the first so many of each conversation")
    parser.add_argument("--chars", type=int, help="the first so many of each recorded message")
    parser.add_argument(
        "--warm-up", type=int, default=0, help="conversations that are played but not counted"
    )
    parser.add_argument("--policy", default="default")
    options = parser.parse_args()
    recorded = conversations_in(options.file, options.limit)
    if len(recorded) <= options.warm_up:
        parser.error(f"--warm-up leaves none of the {len(recorded)} conversations to count")
    conversations = [shortened(each, options.calls, options.chars) for each in recorded]
    floor_of = KeptFloor()
    for fault in chosen_faults([options.fault]):
        result = measure(conversations, options, fault, floor_of)
        line = {"fault": fault}
        line |= {name: result[name] for name in _MAIN_FIGURES if name in result}
        line |= {name: value for name, value in result.items() if value}
        print(json.dumps(line, separators=(",", ":")), flush=True)


if __name__ == "__main__":
    main()
