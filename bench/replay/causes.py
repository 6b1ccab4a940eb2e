"""Misses of known causes, to see whether the ledger names them rightly.

The truth comes from what was injected and from the stand-in engines, never from the gateway.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import date
from random import Random
from typing import Any, NamedTuple

import httpx

from bench.errors import BenchError
from bench.floor import EndlessCache
from bench.launcher import replicas_up, wait_until
from bench.measure.client import Answer
from bench.measure.target import http_client
from bench.replay.engine import BLOCK_TOKENS, MODEL, Arrived, Encoder, StandIn
from bench.replay.figures import Causes
from bench.replay.fleet import gateway_urls, serving
from bench.replay.ledger import Receipt, rows_of
from bench.replay.prompts import rendered
from bench.replay.trial import Trial
from bench.workloads.faults.edits import questions, split
from bench.workloads.model import TOOLS, Call, Message, Tool, Workload, text_of

_OTHER_MODEL = "other"
# By a conversation's number, one in six has each of these causes throughout. A model is named for it.
_STANDING = (None, "cut", "template_rewrote", None, None, None)
_SETTINGS: dict[str, Any] = {
    "policies": {"cutting": {"max_messages": 10, "warm_cuts": False}},
    "model_policies": {"cut": "cutting"},
    "health_interval_s": 0.1,
}
_BY_CLIENT = (
    *("model_changed", "system_changed", "tools_changed", "parameters_changed"),
    *("history_edited", "client_window"),
)
_BY_FLEET = ("moved", "evicted", "replica_restarted", "date_changed")
_INJECTED_SHARE = 0.3


class _Planned(NamedTuple):
    call: Call
    cause: str | None
    # Its messages that no earlier prompt held, but for the replies.
    news: Sequence[Message]


class _Client:
    """One conversation's requests. A change that it makes stays in all later ones."""

    def __init__(self, tools: Sequence[Tool], model: str, rng: Random) -> None:
        self.messages, self.tools, self._rng = list[Message](), list(tools), rng
        self.fields: dict[str, Any] = {"model": model}

    def inject(self, cause: str) -> None:
        """It does nothing where the conversation leaves no way to."""
        messages, tools, rng = self.messages, self.tools, self._rng
        start = len(split(messages)[0])
        if cause == "model_changed":
            self.fields["model"] = _OTHER_MODEL if self.fields["model"] == MODEL else MODEL
        elif cause == "parameters_changed":
            self.fields["chat_template_kwargs"] = {"mood": rng.random()}
        elif cause == "tools_changed" and len(tools) > 1 and rng.random() < 0.5:
            del tools[rng.randrange(len(tools))]
        elif cause == "tools_changed":
            function = TOOLS[0]["function"] | {"name": f"tool_{rng.getrandbits(32)}"}
            tools.insert(rng.randrange(len(tools) or 1), TOOLS[0] | {"function": function})
        elif cause == "system_changed":
            self._edit(range(start))
        elif cause == "history_edited":
            self._edit(range(start, len(messages)))
        elif cause == "client_window":
            del messages[start : rng.choice(questions(messages)[1:] or [start])]

    def _edit(self, places: range) -> None:
        if written := [place for place in places if text_of(self.messages[place])]:
            text = text_of(message := self.messages[place := self._rng.choice(written)])
            at = self._rng.randrange(len(text))
            self.messages[place] = message | {"content": f"{text[:at]} edit {self._rng.random()} {text[at:]}"}


def _plan(calls: Iterator[Call], number: int) -> Iterator[_Planned]:
    """Up to the first call that does not extend the one before, which would miss for a cause of its own."""
    rng, standing, previous = Random(number), _STANDING[number % len(_STANDING)], None
    for call in calls:
        cause, start = standing, len(previous.messages) if previous else 0
        if not previous:
            client = _Client(call.tools, standing or MODEL, rng)
        elif (call.tools, call.messages[:start]) != (previous.tools, previous.messages):
            return
        elif not standing and rng.random() < _INJECTED_SHARE:
            client.inject(cause := rng.choice([*_BY_CLIENT, *_BY_FLEET]))
        client.messages += call.messages[start:]
        sent = call._replace(messages=[*client.messages], tools=[*client.tools], fields={**client.fields})
        yield _Planned(sent, cause, [each for each in call.messages[start:] if each["role"] != "assistant"])
        previous = call


class _Saboteur:
    """After each call it notes what the engine lost, and then does to the fleet what the next is to meet."""

    def __init__(self, http: httpx.Client, url: str, engines: Sequence[StandIn], encoder: Encoder) -> None:
        self._http, self._url, self._engines, self._encoder = http, url, engines, encoder
        self._rng, self._plans, self._previous_tokens = Random(0), dict[int, list[_Planned]](), 0
        # By request id, the cause and the tokens that were prefilled a second time.
        self.truths: dict[str, tuple[str | None, int]] = {}

    def calls(self, workload: Workload, number: int) -> Iterator[Call]:
        self._plans = {number: list(_plan(workload.calls(number), number))}
        self._previous_tokens = 0
        return (planned.call for planned in self._plans[number])

    def after(self, number: int, index: int, answer: Answer, arrived: Arrived | None) -> None:
        assert arrived
        planned, *later = self._plans[number][index:]
        new_tokens = len(self._encoder.ids(rendered(planned.news, None)))
        reusable_tokens = min(self._previous_tokens, len(arrived.ids) - new_tokens)
        lost_tokens = max(0, reusable_tokens // BLOCK_TOKENS * BLOCK_TOKENS - arrived.cached_tokens)
        receipt = Receipt(
            self._url, answer.headers["x-warmline-conversation"], answer.headers["x-request-id"]
        )
        self.truths[receipt.request_id] = planned.cause, lost_tokens
        if planned.cause in _BY_FLEET:
            # Settling this cause takes a look at the replica, which must not find the next fault.
            rows_of(self._http, [receipt])
        self._previous_tokens = len(arrived.ids)
        self._mend()
        if later and later[0].cause in _BY_FLEET:
            engine = next(each for each in self._engines if each.url == answer.headers["x-warmline-replica"])
            self._inject(later[0].cause, engine, arrived)

    def _inject(self, cause: str | None, engine: StandIn, arrived: Arrived) -> None:
        if cause == "evicted":
            # All of the conversation, or its end.
            kept_tokens = self._rng.choice([0, self._rng.randrange(len(arrived.ids))])
            engine.cache = EndlessCache(BLOCK_TOKENS)
            engine.cache.prefill(arrived.ids[: kept_tokens + 1], arrived.salt)
        elif cause == "date_changed":
            dated, today = [each for each in self._engines if each.today], _today(self._rng.getrandbits(20))
            for each in dated:
                each.today = today
            # A check that began before the change does not count, nor one that has not ended.
            checks = [(each, each.health_checks + 3) for each in dated]
            wait_until(lambda: all(each.health_checks >= n for each, n in checks), "check its replicas")
        else:
            engine.is_healthy = False
            wait_until(lambda: replicas_up(self._http, self._url) < len(self._engines), "miss a replica")
            if cause == "replica_restarted":
                engine.restart()
                self._mend()

    def _mend(self) -> None:
        if down := [each for each in self._engines if not each.is_healthy]:
            down[0].is_healthy = True
            wait_until(
                lambda: replicas_up(self._http, self._url) == len(self._engines), "take a replica back"
            )


def _today(number: int) -> str:
    """The gateway takes only a day near its own for the date."""
    return f"{date.today():%d %b %Y}, day {number}"


def check_causes(workload: Workload, conversations: int, encoder: Encoder, context_tokens: int) -> Causes:
    models = [MODEL, MODEL, _OTHER_MODEL, _OTHER_MODEL, "cut", "template_rewrote"]
    stand_ins = [StandIn(encoder, context_tokens, model, model == "template_rewrote") for model in models]
    for each in stand_ins[:4]:
        each.today = _today(0)
    with (
        serving(stand_ins, encoder, context_tokens) as engines,
        gateway_urls(engines, **_SETTINGS) as urls,
        http_client() as http,
    ):
        saboteur = _Saboteur(http, urls[0], stand_ins, encoder)
        trial = Trial(engines, urls, observer=saboteur.after)
        injected = replace(workload, calls=lambda number: saboteur.calls(workload, number))
        figures = trial.play(injected, range(conversations))
    if figures.failures or figures.ledger_prefilled_tokens is None:
        raise BenchError(
            f"{figures.failures.total():,} calls failed, and their causes are unknown; raise --context-tokens"
            if figures.failures
            else "the gateway's ledger lacks some of the calls"
        )
    causes = Causes(figures.calls)
    for request_id, (cause, lost_tokens) in saboteur.truths.items():
        row = trial.rows[request_id]
        causes.invented_tokens += max(0, row.lost_tokens - lost_tokens)
        if lost_tokens:
            causes.lost_tokens[cause or "unknown"] += lost_tokens
            causes.right_tokens[cause or "unknown"] += min(lost_tokens, row.lost_tokens) * (
                row.cause == cause
            )
    return causes
