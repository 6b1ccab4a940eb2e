"""What a call left in an engine's cache, as the next call of its conversation needs to know it."""

from msgspec import Struct

from gateway.prompt.sketch import Sketch


class Seat(Struct, frozen=True, array_like=True):
    """A replica at one moment. `boot` and `rendering` are 0 when unknown."""

    replica: str
    boot: int = 0
    rendering: int = 0


class Trace(Struct, frozen=True, omit_defaults=True):
    """It holds no text."""

    sketch: Sketch
    seat: Seat
    input_tokens: int
    turn: int = 1
    # By model, the replica that last served the conversation.
    homes: dict[str, str] = {}
    # When it was answered, and whether with a tool call.
    ended_s: float = 0.0
    called: bool = False
    # The cut that was prefilled after it, as in a sketch.
    warmed_cut: bytes | None = None
    # Under an observing policy: the prompt that would have been sent, and its size.
    shadow: Sketch | None = None
    shadow_tokens: int = 0
    # How much of its prompt a provider took into its cache, where that is known.
    held_tokens: int | None = None

    @property
    def left_tokens(self) -> int:
        """The start of its prompt that a later one can share."""
        return max(0, self.input_tokens - self.sketch.passing_tokens)

    def as_shadow(self) -> "Trace":
        return Trace(self.shadow, self.seat, self.shadow_tokens) if self.shadow else self

    @property
    def size_bytes(self) -> int:
        return 600 + self.sketch.size_bytes + (self.shadow.size_bytes if self.shadow else 0)
