"""What the repairs remember of a conversation from one call to the next. It holds no text."""

from typing import Any

from msgspec import Struct, field

from gateway.prompt.repair.blocks import BlockWatch
from gateway.prompt.repair.scan import Scan
from gateway.prompt.repair.values import ValueKind
from gateway.prompt.repair.watch import Watch


class RepairState(Struct, frozen=True, omit_defaults=True):
    # A mark of the history as the client sent it, which tells a retry from a further call.
    request: bytes = field(name="request", default=b"")
    head: Watch | None = field(name="head", default=None)
    question: Watch | None = field(name="question", default=None)
    blocks: BlockWatch | None = field(name="blocks", default=None)
    # The anchors of the values that are at the end of the head, each with an id's length.
    fixed: dict[int, int] = field(name="fixed", default_factory=dict)

    @property
    def size_bytes(self) -> int:
        watches = self.head, self.question, self.blocks
        return 200 + 100 * len(self.fixed) + sum([watch.size_bytes for watch in watches if watch])


class StoredClocks(Struct, frozen=True):
    """In store format 1, what was known of a head's times."""

    clocks: frozenset[bytes] = frozenset()
    # One for each time, in order. Each opens with the anchor that `clocks` knows it by.
    readings: tuple[list[Any], ...] = ()

    def anchors_in(self, scan: Scan) -> list[int]:
        times = [value.anchor for value in scan.values if value.reading.kind is ValueKind.TIME]
        if len(times) != len(self.readings):
            return []
        clocks = list(self.clocks)
        return [anchor for anchor, old in zip(times, self.readings, strict=True) if old and old[0] in clocks]
