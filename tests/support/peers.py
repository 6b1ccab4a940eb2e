"""Play the same agents through Warmline, vllm-router and smg, each in front of two cold timed engines.

    python -m tests.support.peers FILE.jsonl.gz --vllm-router PATH --smg PATH [--scenario S] [--arm A]

It prints JSON for each arm, then a table. Seconds are the profile's: those of the wall clock times --speed.
"""

import argparse
import asyncio
import gc
import json
import math
import os
import sqlite3
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from statistics import fmean

import httpx
import msgspec

from bench.simulate.profile import load_profile
from gateway.store.ledger_tables import calls
from serving.process import Process
from tests.contract.client import Metrics
from tests.fakes.background import free_port
from tests.support import peer_routers
from tests.support.peer_agents import PAUSE_S, play
from tests.support.recording import Manner, alone_s, exchanges, final_tokens, floor_tokens, load_agents
from tests.support.timed_engine import add_workload_options

REPLICAS, PRESSURE = 2, 2.5
SCENARIOS = ("pressure", "roomy")
# Each with the option that names its program.
ARMS = {"warmline": None, "hashing": "vllm_router", "programs": "vllm_router", "smg": "smg"}
COLUMNS = {
    "arm": "Arm",
    "excess_prefill": "Excess prefill",
    "cached_percent": "Cached, %",
    "all_done_s": "All done, s",
    "mean_turn_s": "Mean turn, s",
    "p95_turn_s": "p95 turn, s",
    "longest_first_token_s": "Longest first token, s",
    "waited_calls": "Waited in the gateway",
    "failed_calls": "Failed",
    "late_percent": "Late, %",
}
_START_S = 180


@contextmanager
def running(command, log):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("WARMLINE_")}
    process = Process(list(map(str, command)), environment, log, grace_s=15)

    def wait_for(answers):
        deadline_s = time.monotonic() + _START_S
        while process.exit_code is None and time.monotonic() < deadline_s:
            with suppress(httpx.TransportError):
                if answers():
                    return
            time.sleep(0.2)
        sys.exit(f"{command[0]} did not come up:\n{log.read_text(errors='replace')[-2000:]}")

    with process:
        yield wait_for


def engine_command(options, port, kv_tokens):
    names = ("agents", "rounds", "profile", "speed", "reply_tokens")
    given = [f"--{name.replace('_', '-')}={value}" for name in names if (value := getattr(options, name))]
    module = [sys.executable, "-m", "tests.support.timed_engine"]
    return [
        *module,
        options.file,
        *given,
        *["--plain"] * options.plain,
        "--port",
        port,
        "--kv-tokens",
        kv_tokens,
    ]


def router_command(arm, options, profile, port, urls, folder):
    if arm == "warmline":
        return peer_routers.warmline(port, urls, folder / "data")
    if arm == "smg":
        return peer_routers.smg(options.smg, port, urls)
    if arm == "hashing":
        return peer_routers.session_hashing(options.vllm_router, port, urls)
    settings = peer_routers.program_settings(profile, options.speed) | options.program_settings
    return peer_routers.program_scheduling(options.vllm_router, port, urls, settings)


def has_every_replica(http, arm, url):
    if arm == "warmline":
        return http.get(f"{url}/ready").json()["replicas_up"] == REPLICAS
    workers = http.get(f"{url}/workers")
    return workers.is_success and sum(each["is_healthy"] for each in workers.json()["workers"]) == REPLICAS


def run_arm(arm, options, profile, agents, folder):
    """The agents' turns, each engine's figures, and Warmline's metrics."""
    *engine_ports, port = [free_port() for _ in range(REPLICAS + 1)]
    *urls, url = [f"http://127.0.0.1:{each}" for each in (*engine_ports, port)]
    with ExitStack() as stack:
        http = stack.enter_context(httpx.Client(trust_env=False, timeout=30))
        for each in engine_ports:
            command = engine_command(options, each, profile.kv_tokens)
            wait_for = stack.enter_context(running(command, folder / f"engine-{each}.log"))
        wait_for(lambda: all(http.get(f"{each}/health").is_success for each in urls))
        command = router_command(arm, options, profile, port, urls, folder)
        wait_for = stack.enter_context(running(command, folder / "router.log"))
        wait_for(lambda: has_every_replica(http, arm, url))
        header = None if arm == "warmline" else peer_routers.SESSION_HEADER
        turns = asyncio.run(play(url, agents, options.seed, options.speed, header))
        page = Metrics(http.get(f"{url}/metrics").text) if arm == "warmline" else None
        return turns, [http.get(f"{each}/figures").json() for each in urls], page


def figures(turns, engines, floor, speed):
    def total(name):
        return sum(engine[name] for engine in engines)

    turns_s = sorted(turn.turn_s * speed for turn in turns)
    late_s = [s for engine in engines for s in engine["late_s"]] + [s for turn in turns for s in turn.late_s]
    failures = [failure for turn in turns for failure in turn.failures]
    first_tokens_s = [s * speed for turn in turns for s in turn.first_tokens_s]
    return {
        "excess_prefill": round(total("prefilled_tokens") / floor, 2),
        "cached_percent": round(100 * total("cached_tokens") / max(1, total("prompt_tokens")), 1),
        "all_done_s": round(turns_s[-1], 1),
        "mean_turn_s": round(fmean(turns_s), 1),
        "p95_turn_s": round(turns_s[math.ceil(0.95 * len(turns_s)) - 1], 1),
        "longest_first_token_s": round(max(first_tokens_s, default=math.nan), 1),
        "failed_calls": len(failures),
        "first_failure": next(iter(failures), None),
        # The share of the agents' time that the engines and the agents themselves lost to a busy machine.
        "late_percent": round(100 * sum(late_s) * speed / sum(turns_s), 1),
        "latest_wall_ms": round(1000 * max(late_s, default=0)),
        "preemptions": total("preemptions"),
        "output_tokens": total("output_tokens"),
        "replica_calls": [len(engine["late_s"]) for engine in engines],
        "replica_busy_s": [round(engine["busy_s"]) for engine in engines],
    }


def ledger_figures(data_dir, speed):
    [path] = data_dir.glob("*.db")
    with closing(sqlite3.connect(path)) as ledger:
        query = (
            f"SELECT count(*), total(queue_ms > 0), max(queue_ms), total(edits != 'none') FROM {calls.name}"
        )
        rows, waited, longest_ms, edited = ledger.execute(f"{query} WHERE kind = 'client'").fetchone()
        causes = ledger.execute(
            f"SELECT cause, count(*) FROM {calls.name} WHERE cause NOT NULL GROUP BY 1"
        ).fetchall()
    return {
        "ledger_rows": rows,
        "queued_rows": int(waited),
        "longest_queue_s": round((longest_ms or 0) * speed / 1000, 1),
        "edited_calls": int(edited),
        "causes": dict(causes),
    }


def verdicts(scenario, results):
    """Warmline against its targets. The best peer is chosen anew for each figure."""
    own = next((each for each in results if each["arm"] == "warmline"), None)
    peers = [each for each in results if each is not own and not each["failed_calls"]]
    if not own or not peers:
        return []

    def over_best(name):
        return own[name] / min(peer[name] for peer in peers)

    targets = {
        "pressure": [
            ("excess prefill", own["excess_prefill"], 1.5),
            ("time until all are done, over the best peer's", over_best("all_done_s"), 0.8),
        ],
        "roomy": [
            ("calls that waited", own["waited_calls"], 0),
            ("mean turn time, over the best peer's", over_best("mean_turn_s"), 1.03),
        ],
    }
    return [
        f"{'met' if value <= most else 'MISSED'}: {name}: {value:.4g} (at most {most})"
        for name, value, most in [*targets[scenario], ("failed calls", own["failed_calls"], 0)]
    ]


def table(results):
    rows = [COLUMNS.values(), ["---", *["--:"] * (len(COLUMNS) - 1)]]
    rows += [[str(result.get(name, "")) for name in COLUMNS] for result in results]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def run_scenario(scenario, options, agents, out):
    profile, size = load_profile(options.profile), sum(map(final_tokens, agents))
    if scenario == "pressure":
        profile = msgspec.structs.replace(profile, kv_tokens=round(size / PRESSURE / REPLICAS))
    manner = Manner(options.reply_tokens, options.plain)
    floor = floor_tokens(agents, profile.block_tokens, manner)
    outputs = [len(output) for agent in agents for _, output in exchanges(agent, manner)]
    slowest_s = max(alone_s(a, profile, manner) + (len(a) - 1) * fmean(PAUSE_S) for a in agents)
    print(
        f"\n{scenario}: {len(outputs)} calls generate {sum(outputs):,} tokens and end at {size:,}, "
        f"{size / REPLICAS / profile.kv_tokens:.2f} times {REPLICAS} caches of {profile.kv_tokens:,}. "
        f"The floor is {floor:,} tokens, and the slowest agent takes {slowest_s:.0f} s alone. "
        f"Simulated engines: {profile.source}.",
        flush=True,
    )
    gc.freeze()
    results = []
    for arm in options.arm:
        folder = Path(tempfile.mkdtemp(prefix=f"{scenario}-{arm}-", dir=out))
        turns, engines, page = run_arm(arm, options, profile, agents, folder)
        result = figures(turns, engines, floor, options.speed)
        if not result["failed_calls"] and result["output_tokens"] < sum(outputs):
            sys.exit(f"{arm} drew shorter replies than the recorded ones: does it pass `seed` on?")
        if page:
            # The ledger's queue time also counts a millisecond that the machine took away.
            result["waited_calls"] = int(page.sample("warmline_calls_waited_total").value)
            result |= ledger_figures(folder / "data", options.speed)
        results.append({"scenario": scenario, "arm": arm} | result)
        print(json.dumps(results[-1]), flush=True)
    print(table(results), *verdicts(scenario, results), sep="\n", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add_workload_options(parser)
    parser.add_argument("--vllm-router", metavar="PATH")
    parser.add_argument("--smg", metavar="PATH")
    parser.add_argument("--scenario", action="append", choices=SCENARIOS, help="by default, both")
    parser.add_argument("--arm", action="append", choices=ARMS, help="by default, all whose path is given")
    parser.add_argument("--seed", type=int, default=0, help="of the pauses and the session ids")
    parser.add_argument("--program-settings", type=json.loads, default={}, help="JSON, over the tuned ones")
    parser.add_argument(
        "--keep", metavar="FOLDER", help="leave the logs and Warmline's ledger in this folder"
    )
    options = parser.parse_args()
    possible = [arm for arm, path in ARMS.items() if not path or getattr(options, path)]
    options.arm = options.arm or possible
    if lacking := [arm for arm in options.arm if arm not in possible]:
        parser.error(f"the arm {lacking[0]} needs --{ARMS[lacking[0]].replace('_', '-')}")
    agents = load_agents(options.file, options.agents, options.rounds)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(options.keep or scratch)
        out.mkdir(parents=True, exist_ok=True)
        for scenario in options.scenario or SCENARIOS:
            run_scenario(scenario, options, agents, out)


if __name__ == "__main__":
    main()
