"""Agents that outgrow one real engine's cache: straight to it, and through its gateway, in turns.

python -m tests.support.pressure [--url GATEWAY]
"""

import argparse
import json
import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import fmean

import httpx

from tests.contract.client import Metrics
from tests.support.messages import prose, system, tool_round, user
from tests.support.peer_agents import PAUSE_S

AGENTS, ROUNDS = 12, 10


def play(http, scale):
    """Each arm has its own salt, so it starts cold."""
    model = http.get("/v1/models").json()["data"][0]["id"]
    body = {"model": model, "max_tokens": 4, "ignore_eos": True, "cache_salt": uuid.uuid4().hex}
    # Both arms must prefill the same prompts, however near the context they come.
    body["truncation"] = "disabled"
    usages, calls_s, started_s = [], [], time.monotonic()

    def agent(number):
        rng, messages = random.Random(number), [system(prose(200)), user(prose(round(1200 * scale), number))]
        for step in range(ROUNDS):
            sent_s = time.monotonic()
            response = http.post("/v1/chat/completions", json=body | {"messages": messages})
            usages.append(response.raise_for_status().json()["usage"])
            calls_s.append(time.monotonic() - sent_s)
            messages += tool_round(prose(round(400 * scale), rng.random()), tag=f"r{step}")
            time.sleep(rng.uniform(*PAUSE_S))
        return time.monotonic() - started_s

    with ThreadPoolExecutor(AGENTS) as pool:
        turns_s = list(pool.map(agent, range(AGENTS)))
    sent = [usage["prompt_tokens"] for usage in usages]
    cached = sum((usage["prompt_tokens_details"] or {}).get("cached_tokens", 0) for usage in usages)
    return {
        "final_tokens": AGENTS * max(sent),
        "cached_share": round(cached / sum(sent), 3),
        "all_done_s": round(max(turns_s), 1),
        "mean_turn_s": round(fmean(turns_s), 1),
        "longest_call_s": round(max(calls_s), 1),
    }


def _waited_calls(gateway):
    return Metrics(gateway.get("/metrics").text).sample("warmline_calls_waited_total").value


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="of a gateway with one replica")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="of each task and each tool result")
    options, client = parser.parse_args(), partial(httpx.Client, timeout=600, trust_env=False)
    with client(base_url=options.url) as gateway:
        [replica] = gateway.get("/admin/fleet").json()["replicas"]
        print(json.dumps({name: replica[name] for name in ("kv_tokens", "tiers")}), flush=True)
        with client(base_url=replica["url"]) as direct:
            for _ in range(options.repeats):
                print(json.dumps({"arm": "direct"} | play(direct, options.scale)), flush=True)
                before, played = _waited_calls(gateway), play(gateway, options.scale)
                waited = {"waited_for_a_claim": int(_waited_calls(gateway) - before)}
                print(json.dumps({"arm": "warmline"} | played | waited), flush=True)


if __name__ == "__main__":
    main()
