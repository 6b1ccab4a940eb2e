"""Agents that outgrow one real engine's cache: straight to it, under a limit on calls, and through a gateway.

python -m tests.support.pressure --replica URL
"""

import argparse
import json
import random
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import httpx

from gateway.replicas.metrics import read_figures
from tests.support.gateway import RunningGateway
from tests.support.messages import prose, system, tool_round, user
from tests.support.peer_agents import PAUSE_S

AGENTS, ROUNDS = 12, 10


def play(http, most_calls=AGENTS):
    """Each arm has its own salt, so it starts cold."""
    model, slots = http.get("/v1/models").json()["data"][0]["id"], threading.Semaphore(most_calls)
    body = {"model": model, "max_tokens": 4, "ignore_eos": True, "cache_salt": uuid.uuid4().hex}
    usages, calls_s, started_s = [], [], time.monotonic()

    def agent(number):
        rng, messages = random.Random(number), [system(prose(200)), user(prose(1200, number))]
        for step in range(ROUNDS):
            sent_s = time.monotonic()
            with slots:
                response = http.post("/v1/chat/completions", json=body | {"messages": messages})
            usages.append(response.raise_for_status().json()["usage"])
            calls_s.append(time.monotonic() - sent_s)
            messages += tool_round(prose(400, rng.random()), tag=f"r{step}")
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--replica", required=True)
    url = parser.parse_args().replica
    with (
        httpx.Client(base_url=url, timeout=600, trust_env=False) as direct,
        tempfile.TemporaryDirectory() as folder,
    ):
        print(json.dumps({"kv_tokens": read_figures(direct.get("/metrics").text).kv_tokens}), flush=True)
        print(json.dumps({"arm": "direct"} | play(direct)), flush=True)
        print(json.dumps({"arm": "four calls at once"} | play(direct, most_calls=4)), flush=True)
        with RunningGateway([url], folder, health_interval_s=2) as gateway:
            print(json.dumps({"arm": "warmline"} | play(gateway.wait_for_replicas().http)))


if __name__ == "__main__":
    main()
