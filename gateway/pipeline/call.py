"""One client call as it passes through the gateway."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from gateway.ledger.entry import Entry
from gateway.misses.trace import Trace
from gateway.pipeline.client import Client
from gateway.pipeline.shape import PromptBuilder
from gateway.protocol.errors import ApiError, ReplicaFailed
from gateway.protocol.request import Request
from gateway.state.conversations import Identity
from gateway.upstream.attempt import Attempt
from gateway.upstream.model import ServedModel


@dataclass(slots=True)
class Call:
    tenant: str
    # Before and after it was scoped to its tenant.
    as_sent: Request
    request: Request
    client: Client
    entry: Entry
    started_s: float
    model: ServedModel
    builder: PromptBuilder
    identity: Identity
    # Whether it goes after interactive calls, and how long it has waited for a replica.
    batch: bool = False
    waited_s: float = 0.0
    attempts: list[Attempt] = field(default_factory=list)
    output_to_fit: bool = False
    # What the client was told, where that is not the engine's own reply.
    answer: Sequence[bytes] | None = None
    # What the call leaves for the next one, from its first output on.
    trace: Trace | None = None

    @contextmanager
    def trying(self, attempt: Attempt) -> Iterator[None]:
        """Add an attempt and the headers that describe it, and note how it ends."""
        self.attempts.append(attempt)
        shadow, headers = self.builder.shadow, self.client.response_headers
        headers |= {"x-warmline-replica": attempt.replica, "x-warmline-edits": str(attempt.prompt.edits)}
        if shadow:
            headers["x-warmline-observed"] = str(shadow.edits)
        if attempt.prompt.trip:
            headers["x-warmline-guard"] = str(attempt.prompt.trip)
        try:
            yield
        except (ApiError, ReplicaFailed):
            attempt.accepted = attempt.reply.has_output or attempt.reply.input_tokens is not None
            raise
        finally:
            attempt.ended_s = time.monotonic()

    def replies(self) -> Sequence[bytes]:
        if self.answer is not None:
            return self.answer
        reply = self.attempts[-1].reply if self.attempts else None
        return reply.messages() if reply and reply.has_output else ()
