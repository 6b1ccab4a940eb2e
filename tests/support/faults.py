"""Inject faults of every cause into recorded conversations, and see how the ledger explains them.

    python -m tests.support.faults FILE.jsonl.gz [--conversations N] [--seed N]

The truth comes from the injection and from the fake engines, never from the gateway.
"""

import argparse
import copy
import json
import random
import tempfile
from collections import Counter
from contextlib import ExitStack

from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine, day
from tests.fakes.template import MODEL, render, text_of
from tests.support.gateway import RunningGateway
from tests.support.recording import conversations_in
from tests.support.talk import tool

OTHER_MODEL = "other"
BLOCK_TOKENS = 32
# One conversation in this many is cut by its policy, and one is served by a template that rewrites.
_EVERY = 6
_POLICIES = {"cutting": {"max_messages": 10, "warm_cuts": False}}


class Scene:
    """One conversation. Each method named for a cause injects it before the next call, if it can."""

    FAULTS = (
        *("model_changed", "system_changed", "tools_changed", "parameters_changed", "history_edited"),
        *("client_window", "moved", "evicted", "replica_restarted", "date_changed"),
    )

    def __init__(self, gateway, engines, recorded, rng, model):
        self.gateway, self.engines, self.rng = gateway, engines, rng
        self.body = {"model": model, "tools": copy.deepcopy(recorded["tools"]), "messages": []}
        self.engine = None

    def model_changed(self):
        self.body["model"] = OTHER_MODEL if self.body["model"] == MODEL else MODEL

    def system_changed(self):
        self._edit(self.body["messages"][0])

    def tools_changed(self):
        tools = self.body["tools"]
        if self.rng.random() < 0.5 and len(tools) > 1:
            del tools[self.rng.randrange(len(tools))]
        else:
            tools.insert(self.rng.randrange(len(tools)), tool(f"new{self.rng.random()}", "what"))

    def parameters_changed(self):
        self.body["chat_template_kwargs"] = {"mood": self.rng.random()}

    def history_edited(self):
        self._edit(self.rng.choice([message for message in self.body["messages"][1:] if text_of(message)]))

    def client_window(self):
        messages = self.body["messages"]
        starts = [index for index, message in enumerate(messages) if index > 1 and message["role"] == "user"]
        del messages[1 : self.rng.choice(starts or [1])]

    def moved(self):
        self.engine.healthy = False
        wait_until(lambda: not all(self.gateway.replicas_up()))

    def evicted(self):
        """All of the conversation, or its end."""
        ids = self.engine.received[-1].prompt_ids
        self.engine.evict()
        self.engine.cache.prefill(ids[: self.rng.choice([0, self.rng.randrange(len(ids))])])

    def replica_restarted(self):
        self.gateway.restart(self.engine)

    def date_changed(self):
        dated = [engine for engine in self.engines if engine.template == "dated"]
        self.gateway.set_date(f"{day(0)}, day {int(self.rng.random() * 10**6)}", *dated)

    def _edit(self, message):
        text = text_of(message)
        at = self.rng.randrange(len(text))
        message["content"] = f"{text[:at]} edit {self.rng.random()} {text[at:]}"

    def call(self, news, reply, headers):
        """The response, and the tokens that the engine prefilled a second time."""
        before = self.engine.received[-1].prompt_tokens if self.engine else 0
        self.body["messages"] += copy.deepcopy(news)
        for engine in self.engines:
            engine.reply = reply
        response = self.gateway.http.post("/v1/chat/completions", json=self.body, headers=headers)
        assert response.is_success, response.text
        self.engine = next(e for e in self.engines if e.url == response.headers["x-warmline-replica"])
        received = self.engine.received[-1]
        new_tokens = len(render([message for message in news if message["role"] != "assistant"]))
        reusable_tokens = min(before, received.prompt_tokens - new_tokens) // BLOCK_TOKENS * BLOCK_TOKENS
        return response, max(0, reusable_tokens - received.cached_tokens)


def _play(scene, messages, background):
    """For each call: the response, the fault, and the tokens lost. `background` is a standing cause."""
    headers, start = {"x-warmline-policy": "cutting"} if background == "cut" else {}, 0
    for end in (index for index, message in enumerate(messages) if message["role"] == "assistant"):
        cause = background
        if start and not background and scene.rng.random() < 0.3:
            cause = scene.rng.choice(Scene.FAULTS)
            getattr(scene, cause)()
        response, lost_tokens = scene.call(messages[start:end], messages[end], headers)
        for engine in scene.engines:
            engine.healthy = True
        scene.gateway.wait_for_replicas()
        yield response, cause, lost_tokens
        start = end


def score(conversations, seed=0):
    """By true cause, the tokens lost and those of them that got it; and tokens wrongly said to be lost."""
    rng, played = random.Random(seed), []
    kinds = [(MODEL, "dated")] * 2 + [(OTHER_MODEL, "dated")] * 2 + [("rewriter", "rewrites_tool_loop")]
    with ExitStack() as stack:
        engines = [
            stack.enter_context(FakeEngine(block_tokens=BLOCK_TOKENS, model=model, template=template))
            for model, template in kinds
        ]
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        gateway = RunningGateway([engine.url for engine in engines], folder, policies=_POLICIES)
        stack.enter_context(gateway).wait_for_replicas()
        wait_until(lambda: len(gateway.http.get("/v1/models").json()["data"]) == 3)
        for number, recorded in enumerate(conversations):
            background = {1: "cut", 2: "template_rewrote"}.get(number % _EVERY)
            scene = Scene(gateway, engines, recorded, rng, "rewriter" if number % _EVERY == 2 else MODEL)
            # A row is written once its cause is settled, and the next fault must not come before that.
            played += [
                (gateway.row_of(r), *truth) for r, *truth in _play(scene, recorded["messages"], background)
            ]
    lost, right, invented_tokens = Counter(), Counter(), 0
    for row, cause, lost_tokens in played:
        lost[cause] += lost_tokens
        right[cause] += min(lost_tokens, row.lost_tokens) if row.cause == cause else 0
        invented_tokens += max(0, row.lost_tokens - lost_tokens)
    return {
        "calls": len(played),
        "lost_tokens": lost.total(),
        "right_share": round(right.total() / lost.total(), 4),
        "invented_share": round(invented_tokens / lost.total(), 4),
        "by_cause": {str(cause): [right[cause], tokens] for cause, tokens in lost.items() if tokens},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("file")
    parser.add_argument("--conversations", type=int)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(json.dumps(score(conversations_in(options.file, options.conversations), options.seed)))


if __name__ == "__main__":
    main()
