"""One workload through some gateways, with each call judged as it ends."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from bench.floor import EndlessCache
from bench.measure.arms import WARMLINE, Arm, Requests
from bench.measure.client import Answer, CallFailed
from bench.measure.load import Load
from bench.measure.play import Instruments, Player
from bench.measure.target import http_client
from bench.replay.arrival import lacks_text
from bench.replay.engine import Arrived
from bench.replay.figures import Figures
from bench.replay.fleet import Engines
from bench.replay.ledger import Receipt, Row, rows_of
from bench.replay.names import DEFINITIONS, names_lost, names_taken
from bench.workloads.model import Call, Message, Workload

# Hears of each answered call, after the numbers of its conversation and of the call.
Observer = Callable[[int, int, Answer, Arrived | None], None]

_ERROR_CODE = re.compile(r'"code":\s*"(\w+)"')


@dataclass(frozen=True)
class _AsRecorded(Requests):
    """With no session id and no added line, so that the gateway gets only what the client sent."""

    def body(self, call: Call) -> dict[str, Any]:
        return {**super().body(call), "messages": call.messages, **call.fields}

    def headers(self, conversation: int) -> dict[str, str]:
        return dict(self.arm.headers)


class Trial:
    """It starts cold, by a salt of its own. Each call of a conversation goes to the next gateway."""

    def __init__(
        self,
        engines: Engines,
        gateway_urls: Sequence[str],
        policy: str | None = None,
        api_key: str | None = None,
        observer: Observer | None = None,
    ) -> None:
        self._engines, self._api_key, self._observer = engines, api_key, observer
        self._arm = Arm(WARMLINE, gateway_urls, headers={"x-warmline-policy": policy} if policy else {})
        self._requests = _AsRecorded(self._arm, engines.model, window=0, is_vllm=True)
        self._floor = EndlessCache(engines.block_tokens)
        # Of the latest play, by request id.
        self.rows: dict[str, Row] = {}

    def play(self, workload: Workload, numbers: range, concurrency: int = 1) -> Figures:
        """What earlier plays left in the caches stays there, the floor's included."""
        figures, counters = Figures(), self._engines.counters
        self._figures, self._receipts = figures, list[tuple[int, str, Receipt]]()

        def calls(number: int) -> Iterator[Call]:
            # A stand-in files what it gets under the request's `user`.
            for index, call in enumerate(workload.calls(numbers[number])):
                yield call._replace(fields={**call.fields, "user": f"{numbers[number]}.{index}"})

        before, stand_ins_before = counters.read() if counters else None, self._stand_ins_tokens()
        instruments, load = Instruments(watch=self._judge), Load(concurrency=concurrency)
        player = Player(replace(workload, calls=calls), load, self._requests, instruments, lambda _: None)
        answered = len(player.play(len(numbers), 0, self._api_key).samples)
        if counters and before:
            figures.prefilled_tokens = counters.after(before, answered).since(before).tokens or 0
        else:
            figures.prefilled_tokens = self._stand_ins_tokens() - stand_ins_before
        self._sum_up()
        return figures

    def _stand_ins_tokens(self) -> int:
        return sum(each.prefilled_tokens for each in self._engines.stand_ins)

    def _judge(self, number: int, index: int, call: Call, outcome: Answer | CallFailed) -> None:
        figures, user = self._figures, call.fields["user"]
        taken = [each.arrived.pop(user) for each in self._engines.stand_ins if user in each.arrived]
        figures.calls += 1
        if isinstance(outcome, CallFailed):
            code = _ERROR_CODE.search(outcome.reason)
            figures.failures[code[1] if code else str(outcome.status)] += 1
            # Or a policy could keep every name by refusing the calls that need one.
            self._count_names(call, [])
            return
        headers, arrived = outcome.headers, taken[-1] if taken else None
        edits = outcome.edits or "none"
        self._count_tokens(call, outcome, edits)
        if arrived:
            self._count_names(call, arrived.messages)
            is_changed = edits == "none" and arrived.messages != call.messages
            figures.untold_calls += is_changed or (not _removes(edits) and lacks_text(arrived.messages, call))
        conversation, request_id = headers.get("x-warmline-conversation", ""), headers.get("x-request-id", "")
        receipt = Receipt(self._arm.url(number, index), conversation, request_id)
        self._receipts.append((number, headers.get("x-warmline-replica", ""), receipt))
        if self._observer:
            self._observer(number, index, outcome, arrived)

    def _count_tokens(self, call: Call, answer: Answer, edits: str) -> None:
        figures, tokenize = self._figures, self._engines.tokenize
        tidy_ids = tokenize(call.tidy)
        figures.floor_tokens += self._floor.prefill(tidy_ids)
        figures.prompt_tokens += answer.sent_tokens
        figures.edited_calls += edits != "none"
        request_tokens = answer.sent_tokens
        if edits != "none":
            request_tokens = len(tokenize(call) if call.injected else tidy_ids)
        figures.request_tokens += request_tokens
        if _removes(edits) and request_tokens > answer.sent_tokens:
            figures.shortened_calls += 1
            figures.removed_tokens += request_tokens - answer.sent_tokens

    def _count_names(self, call: Call, prompt: Sequence[Message]) -> None:
        """Only a stand-in shows the prompt that it got."""
        for kind, definition in DEFINITIONS.items() if self._engines.stand_ins else ():
            names = names_taken(call, definition)
            self._figures.names[kind] += len(names)
            self._figures.names_lost[kind] += len(names_lost(names, prompt, definition))

    def _sum_up(self) -> None:
        figures = self._figures
        replicas, conversations = defaultdict[int, set[str]](set), defaultdict[int, set[str]](set)
        for number, replica, receipt in self._receipts:
            figures.calls_by_replica[replica] += 1
            replicas[number].add(replica)
            conversations[number].add(receipt.conversation)
        figures.moved_conversations = sum(len(each) > 1 for each in replicas.values())
        figures.split_conversations = sum(len(each) > 1 for each in conversations.values())
        figures.cached_tokens = max(0, figures.prompt_tokens - figures.prefilled_tokens)
        with http_client(self._api_key) as http:
            rows = rows_of(http, [receipt for _, _, receipt in self._receipts])
        self.rows = rows or {}
        if rows is not None:
            figures.ledger_prefilled_tokens = sum(
                row.input_tokens - row.cached_tokens for row in rows.values()
            )
        for row in self.rows.values():
            if row.cause:
                figures.misses[row.cause] += 1
                figures.lost_tokens[row.cause] += row.lost_tokens


def _removes(edits: str) -> bool:
    return any(f"{edit}=" in edits for edit in ("capped", "cleared", "dropped", "shortened"))
