"""What the scheduler is told of a call: before it, and after."""

from collections.abc import Collection, Hashable
from enum import Enum
from typing import Literal

from msgspec import Struct

# How an answer comes. The rest is that of a stream which broke off.
Form = Literal["whole", "stream", "rest"]


class Copy(Struct, frozen=True, array_like=True):
    """One sending of a request. All have the same key, whatever their API, and streamed or not."""

    key: bytes
    form: Form
    # For how long the quarantine has held it back.
    held_s: float = 0.0


class SchedulingRequest(Struct, frozen=True):
    # Empty for a call that belongs to none.
    conversation: str
    prompt_tokens: int
    # Where the conversation's previous call went, and how much of that prompt this one starts with.
    warm_on: str | None = None
    warm_tokens: int = 0
    # Replicas that were lately sent this very prompt.
    holders: Collection[str] = ()
    tenant: str = ""
    batch: bool = False
    # Conversations with the same head hold one copy of it on a replica.
    head: Hashable = b""
    head_tokens: int = 0
    # Its id in the conversation tree. Empty for a call of the gateway's own.
    call: str = ""
    copy: Copy | None = None
    # The answers that it asks for, and the limit on each.
    sequences: int = 1
    max_output_tokens: int | None = None


class Sequel(Enum):
    """What follows a call."""

    # The conversation runs a tool and comes back. It keeps a claim.
    ROUND = "round"
    # The turn is over. The conversation stays warm for as long as nothing needs the room.
    TURN = "turn"
    # The call failed, was stopped, or was the gateway's own.
    NOTHING = "nothing"


class Outcome(Struct, frozen=True):
    sequel: Sequel = Sequel.NOTHING
    # The engine's own counts, where it gave them.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    # Whether a round is only inferred, as no tool was called. The last call of a loop then looks the same.
    guessed: bool = False
    # Whether the replica crashed under it.
    has_crashed: bool = False
    # The time that a token took to decode, where the call shows it.
    token_s: float | None = None

    @property
    def is_answered(self) -> bool:
        """Nothing follows a pooling call, but an answered one has a count."""
        return self.sequel is not Sequel.NOTHING or self.prompt_tokens is not None


class GpuShare(Struct, frozen=True, array_like=True):
    """An ended call's part of its replica's busy time, in GPU seconds."""

    prefill_s: float
    decode_s: float
    hour_price: float | None
