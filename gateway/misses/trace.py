"""What a call left in an engine's cache, as the next call of its conversation needs to know it."""

from msgspec import Struct, field

from gateway.prompt.fingerprint import PromptFingerprint


class CacheId(Struct, frozen=True, array_like=True):
    """A replica at one moment. Each number is 0 when unknown."""

    replica: str
    boot: int = 0
    rendering: int = 0
    # A hash of the date that its template wrote into the prompt.
    date: int = 0

    def has_other_date(self, other: "CacheId") -> bool:
        return bool(self.date and other.date) and self.date != other.date


class Trace(Struct, frozen=True, omit_defaults=True, tag_field="version", tag=1):
    """It holds no text."""

    fingerprint: PromptFingerprint = field(name="sketch")
    cache: CacheId = field(name="seat")
    input_tokens: int = field(name="input_tokens")
    turn: int = field(name="turn", default=1)
    # By model, the replica that last served the conversation.
    homes: dict[str, str] = field(name="homes", default_factory=dict)
    # When it was answered, and whether with a tool call.
    ended_s: float = field(name="ended_s", default=0.0)
    called: bool = field(name="called", default=False)
    # The cut that was prefilled after it, as in a fingerprint.
    warmed_cut: bytes | None = field(name="warmed_cut", default=None)
    # Under an observing policy: the prompt that would have been sent, and its size.
    shadow: PromptFingerprint | None = field(name="shadow", default=None)
    shadow_tokens: int = field(name="shadow_tokens", default=0)
    # How much of its prompt a provider took into its cache, where that is known.
    held_tokens: int | None = field(name="held_tokens", default=None)
    # As `shadow`, with the eager repairs too.
    eager_shadow: PromptFingerprint | None = field(name="eager_shadow", default=None)
    eager_shadow_tokens: int = field(name="eager_shadow_tokens", default=0)
    # A mark of its reply, if the model reasoned before it.
    reasoned: bytes = field(name="reasoned", default=b"")

    @property
    def left_tokens(self) -> int:
        """The start of its prompt that a later one can share."""
        return max(0, self.input_tokens - self.fingerprint.passing_tokens)

    def as_shadow(self, is_eager: bool = False) -> "Trace":
        if is_eager and self.eager_shadow:
            return Trace(self.eager_shadow, self.cache, self.eager_shadow_tokens)
        return Trace(self.shadow, self.cache, self.shadow_tokens) if self.shadow else self

    @property
    def size_bytes(self) -> int:
        return 600 + sum(
            [each.size_bytes for each in (self.fingerprint, self.shadow, self.eager_shadow) if each]
        )
