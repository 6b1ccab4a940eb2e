"""One try of a call."""

import time
from dataclasses import dataclass, field

from gateway.prompt.composer import Prompt
from gateway.protocol.reply import Reply
from gateway.schedule.tiers import NO_REACH, Reach


@dataclass(slots=True)
class Attempt:
    """One request to an engine. Times are monotonic."""

    replica: str
    prompt: Prompt
    reply: Reply
    streamed: bool
    # The calls that the gateway already had running there.
    other_calls: int = 0
    started_s: float = field(default_factory=time.monotonic)
    output_s: float | None = None
    ended_s: float = 0.0
    # False once it is known that the engine did no work on it.
    accepted: bool = True
    # How much of the prompt a provider now holds in its cache, where that is known.
    held_tokens: int | None = None
    # Where a replica with KV tiers is thought to have the prompt.
    reach: Reach = NO_REACH

    def end(self, has_failed: bool) -> None:
        self.ended_s = time.monotonic()
        if has_failed:
            self.accepted = self.reply.has_output or self.reply.input_tokens is not None
