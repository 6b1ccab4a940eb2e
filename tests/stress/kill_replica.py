"""Kill the busiest of four real engines under streaming chat, and compare the answers with a calm run's.

python -m tests.stress.kill_replica [MODEL] [ENGINE FLAGS]

It exits with 1 if a call is not answered whole, or if the kill interrupted none. Answers that differ are
only listed: an engine's greedy output depends on what else is in its batch.
"""

import json
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import psutil

from serving.process import Process
from tests.fakes.background import free_port, wait_until
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, user

REPLICAS, CLIENTS, TURNS, MAX_TOKENS = 4, 24, 6, 32
TOPICS = ("rivers", "bread", "the moon", "chess", "bees", "volcanoes", "trains", "sleep")
QUESTIONS = (
    "Tell me about {}.",
    "Write a numbered list of facts about {}.",
    "Write a short poem about {}.",
    "Write a Python function named after {}.",
    "Explain {} to a child.",
    "Écris une phrase en français sur ce sujet : {}.",
)


class Answer(NamedTuple):
    ending: str
    text: str = ""
    tokens: tuple[int, int] | None = None
    request_id: str | None = None


def _answer(response):
    if not response.is_success:
        return Answer(f"failed with {response.status_code}")
    events = [json.loads(line[6:]) for line in response.text.split("\n") if line.startswith("data: {")]
    text = "".join(c["delta"].get("content") or "" for event in events for c in event.get("choices", ()))
    if "error" in events[-1]:
        return Answer("error event", text)
    is_one = len({event["id"] for event in events}) == 1 and response.text.endswith("[DONE]\n\n")
    tokens = events[-1]["usage"]["prompt_tokens"], events[-1]["usage"]["completion_tokens"]
    return Answer("answered" if is_one else "malformed", text, tokens, response.headers["x-request-id"])


def _chat(gateway, fields, number, answers):
    messages = []
    for turn in range(TURNS):
        question = QUESTIONS[(number // len(TOPICS) + turn) % TURNS]
        messages.append(user(question.format(TOPICS[number % len(TOPICS)])))
        answers[number, turn] = answer = _answer(gateway.chat(messages, **fields))
        messages.append(assistant(answer.text))


def _run(gateway, model, name, meanwhile):
    """Gives the answers by client and turn. Each run has a salt, so that it starts with cold caches."""
    fields = {"model": model, "cache_salt": name, "temperature": 0, "max_tokens": MAX_TOKENS}
    fields |= {"stream": True, "stream_options": {"include_usage": True}}
    answers = {}
    with ThreadPoolExecutor(CLIENTS) as pool:
        chats = [pool.submit(_chat, gateway, fields, number, answers) for number in range(CLIENTS)]
        wait_until(lambda: len(answers) >= 2.5 * CLIENTS, timeout_s=1800)
        meanwhile()
    for chat in chats:
        chat.result()
    wait_until(gateway.is_idle)
    return answers


def _kill_busiest(gateway, engines):
    """Once it is writing answers: calls that came together are prefilled together."""

    def streams_on(url):
        return sum(call.has_output for call in [*gateway.app._fleet.replicas[url].hang_detector.open_calls])

    wait_until(lambda: max(map(streams_on, engines)) >= CLIENTS / REPLICAS, timeout_s=600)
    time.sleep(2)
    for process in psutil.Process(engines[max(engines, key=streams_on)].pid).children(recursive=True):
        process.kill()


def _start_engine(stack, folder):
    port = free_port()
    argv = [sys.executable, "-m", "warmline", "engine", *sys.argv[1:], "--port", str(port)]
    engine = Process(argv, {"OMP_NUM_THREADS": "1", **os.environ}, folder / f"{port}.log", grace_s=15)
    return f"http://127.0.0.1:{port}", stack.enter_context(engine)


def main():
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engines = dict(_start_engine(stack, folder) for _ in range(REPLICAS))
        gateway = stack.enter_context(RunningGateway(list(engines), folder, health_interval_s=2))
        wait_until(lambda: all(gateway.replicas_up()), timeout_s=1200)
        model = gateway.http.get("/v1/models").json()["data"][0]["id"]
        calm = _run(gateway, model, "calm", lambda: None)
        answers = _run(gateway, model, "killed", lambda: _kill_busiest(gateway, engines))
        retried = gateway.rows(outcome="retried")
        resumed = {row.request_id: row.output_tokens for row in retried if row.output_tokens}
        result = {
            "endings": Counter(answer.ending for answer in answers.values()),
            "retried": len(retried),
            "resumed_after_tokens": sorted(resumed.values()),
            "same_text": sum(answer.text == calm[call].text for call, answer in answers.items()),
            "same_usage": sum(answer.tokens == calm[call].tokens for call, answer in answers.items()),
            "conversations": len({row.conversation for row in gateway.rows()}),
            "causes": Counter(row.cause for row in gateway.rows(outcome="ok") if row.cause),
        }
        print(json.dumps(result))
        for call, answer in sorted(answers.items()):
            if answer[:3] != calm[call][:3]:
                print(call, "resumed" if answer.request_id in resumed else "", calm[call][:3], answer[:3])
    if failed := sum(answer.ending != "answered" for answer in [*calm.values(), *answers.values()]):
        sys.exit(f"{failed} calls were not answered whole")
    if not retried:
        sys.exit("The kill interrupted no call, so nothing was tested")


if __name__ == "__main__":
    main()
