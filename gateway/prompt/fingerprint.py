"""What is remembered of a prompt: the forms that it took, and enough to tell where another one differs."""

from msgspec import Struct, field

from gateway.prompt.repair.state import RepairState, StoredClocks

MARK_BYTES = 8


class PromptFingerprint(Struct, frozen=True, omit_defaults=True):
    """It holds hashes, orders and counts, and no text."""

    model: str = field(name="model")
    parameters: dict[str, bytes] = field(name="parameters", default_factory=dict)
    # A hash of what the window and the caps were told: the policy, and whether the request turned it off.
    rules: bytes = field(name="rules", default=b"")
    # The leading system messages as the client wrote them, and each as it was sent.
    instructions: bytes = field(name="instructions", default=b"")
    systems: tuple[bytes, ...] = field(name="systems", default=())
    stored_clocks: StoredClocks | None = field(name="watch", default=None)
    tool_set: bytes = field(name="tool_set", default=b"")
    tool_order: bytes = field(name="tool_order", default=b"")
    # A mark of each tool as it was sent, and one that no order of its keys changes.
    tools: tuple[bytes, ...] = field(name="tools", default=())
    tool_meanings: tuple[bytes, ...] = field(name="tool_meanings", default=())
    # For each message of the history: a mark of what it means, one of how it is written, and its key order.
    meanings: bytes = field(name="meanings", default=b"")
    spellings: bytes = field(name="spellings", default=b"")
    argument_orders: list[bytes] = field(name="argument_orders", default_factory=list)
    # How many messages there are up to the latest reply.
    answered: int = field(name="answered", default=0)
    # Hashes of all that cuts have done, and of the messages that the summary stands for.
    cut: bytes = field(name="cut", default=b"")
    summarised: bytes = field(name="summarised", default=b"")
    # How many messages the written summary covers, and each later one that was asked for, newest last.
    written: int = field(name="written", default=0)
    drafts: tuple[int, ...] = field(name="drafts", default=())
    # At the prompt's end, and for this call only: the closing note and what follows it.
    passing_tokens: int = field(name="passing_tokens", default=0)
    edited: bool = field(name="edited", default=False)
    repairs: RepairState | None = field(name="repairs", default=None)
    # A hash of the values at the end of the head.
    head_end: bytes = field(name="head_end", default=b"")

    @property
    def messages(self) -> int:
        return len(self.meanings) // MARK_BYTES

    @property
    def size_bytes(self) -> int:
        orders_bytes = 8 * len(self.argument_orders) + len(self.tool_order)
        marks_bytes = 2 * len(self.meanings) + 50 * (2 * len(self.tools) + len(self.systems))
        return 1000 + marks_bytes + orders_bytes + (self.repairs.size_bytes if self.repairs else 0)


def shared_marks(one: bytes, other: bytes) -> int:
    """How many marks two runs of them have in common at their start."""
    if other.startswith(one):
        return len(one) // MARK_BYTES
    starts = range(0, len(one), MARK_BYTES)
    return next(n for n, at in enumerate(starts) if one[at : at + MARK_BYTES] != other[at : at + MARK_BYTES])
