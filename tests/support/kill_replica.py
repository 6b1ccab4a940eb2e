"""Kill the busiest of four real engines while clients chat through a gateway, and count how their calls end.

python -m tests.support.kill_replica [MODEL] [ENGINE FLAGS]
"""

import json
import os
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import psutil

from serving.process import Process
from tests.fakes.background import free_port, wait_until
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, prose, user

REPLICAS, CLIENTS, TURNS = 4, 24, 6


def _ending(response):
    if not response.is_success:
        return f"failed with {response.status_code}"
    if "event-stream" not in response.headers["content-type"]:
        return "answered"
    events = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    choices = [choice for event in events for choice in event.get("choices", [])]
    if "error" in events[-1]:
        shown = any(choice["delta"].get("content") for choice in choices)
        return f"error event after {'output' if shown else 'no output'}"
    return "answered" if choices[-1]["finish_reason"] else "cut off without an error"


def _chat(gateway, model, number, endings):
    """Gives how often the conversation moved. Every other client streams."""
    messages, replicas = [], []
    for turn in range(TURNS):
        messages.append(user(prose(400, f"{number}.{turn}")))
        response = gateway.chat(
            messages, model=model, stream=bool(number % 2), max_tokens=200, ignore_eos=True
        )
        messages.append(assistant(prose(100, f"{turn}.{number}")))
        endings.append(_ending(response))
        replicas.append(response.headers.get("x-warmline-replica"))
    return sum(before != after for before, after in pairwise(replicas))


def _start_engine(stack, folder):
    port = free_port()
    argv = [sys.executable, "-m", "warmline", "engine", *sys.argv[1:], "--port", str(port)]
    engine = Process(argv, {"OMP_NUM_THREADS": "1", **os.environ}, folder / f"{port}.log", grace_s=15)
    return f"http://127.0.0.1:{port}", stack.enter_context(engine)


def main():
    with ExitStack() as stack:
        folder, endings = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        engines = dict(_start_engine(stack, folder) for _ in range(REPLICAS))
        gateway = stack.enter_context(RunningGateway(list(engines), folder, health_interval_s=2))
        wait_until(lambda: all(gateway.replicas_up()), timeout_s=600)
        model = gateway.http.get("/v1/models").json()["data"][0]["id"]
        with ThreadPoolExecutor(CLIENTS) as pool:
            chats = [pool.submit(_chat, gateway, model, number, endings) for number in range(CLIENTS)]
            wait_until(lambda: len(endings) >= 2.5 * CLIENTS, timeout_s=600)
            busiest = max(gateway.loads()["replicas"], key=lambda replica: replica["running_calls"])
            for process in psutil.Process(engines[busiest["url"]].pid).children(recursive=True):
                process.kill()
        wait_until(gateway.is_idle)
        result = {
            "calls_on_the_killed": busiest["running_calls"],
            "endings": Counter(endings),
            "retried": len(gateway.rows(outcome="retried")),
            "conversations_by_moves": Counter(chat.result() for chat in chats),
        }
        print(json.dumps(result))


if __name__ == "__main__":
    main()
