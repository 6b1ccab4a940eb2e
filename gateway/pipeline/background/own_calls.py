"""Calls that the gateway makes for itself. Each gets a ledger row, however it ends."""

import math
import time
from dataclasses import dataclass
from typing import Literal

from gateway.cluster.admission import Admission
from gateway.misses.counts import Counts, counts_of, max_count
from gateway.pipeline.meter import Meter
from gateway.prompt.tokens import TokenCounter
from gateway.protocol.errors import ApiError, ReplicaFailed
from gateway.protocol.request import PATHS
from gateway.schedule.request import Outcome
from gateway.schedule.ticket import Lease
from gateway.store.entry import Entry
from gateway.upstream.attempt import Attempt
from gateway.upstream.client import Upstream, read_whole


def own_entry(kind: Literal["summary", "warm"], model: str, of: Entry) -> Entry:
    return Entry(
        of.request_id,
        # Next after its call, so that it is forgotten with that call however late it is made.
        at_s=math.nextafter(of.at_s, math.inf),
        tenant=of.tenant,
        key=of.key,
        model=model,
        kind=kind,
        policy=of.policy,
        conversation=of.conversation,
        name=of.name,
        turn=of.turn,
    )


@dataclass(frozen=True, slots=True)
class OwnCalls:
    upstream: Upstream
    meter: Meter
    admission: Admission

    async def send(
        self, entry: Entry, lease: Lease, attempt: Attempt, body: bytes, counter: TokenCounter
    ) -> bool:
        """Whether the attempt's reply is whole. It ends the lease."""
        attempt.reply.max_count = max_count(attempt.prompt.tokens, counter)
        try:
            async with self.upstream.post(attempt, PATHS["chat"], body) as response:
                await read_whole(response, attempt.reply)
            entry.outcome, attempt.output_s = "ok", time.monotonic()
        except ApiError as error:
            entry.outcome, attempt.accepted = error.code or str(error.status), False
        except ReplicaFailed:
            entry.outcome, attempt.accepted = "replica_failed", False
        finally:
            self.admission.leave(lease, Outcome(), attempt)
            self._record(entry, attempt, counter)
        return attempt.accepted

    def _record(self, entry: Entry, attempt: Attempt, counter: TokenCounter) -> None:
        prompt, reply = attempt.prompt, attempt.reply
        counts = Counts()
        if attempt.accepted:
            counts = counts_of(reply, reply.input_tokens or prompt.tokens, prompt.head_tokens, counter)
        if entry.kind == "warm" and attempt.accepted:
            # The cut's cost is paid here, and the client's next call will show none.
            entry.cause, entry.lost_tokens = "cut", counts.input_tokens - counts.cached_tokens
        entry.elapsed_ms = round((time.monotonic() - attempt.started_s) * 1000)
        self.meter.learn(attempt, counts)
        self.meter.charge(entry, attempt, counts)
        self.meter.write(entry, attempt)
