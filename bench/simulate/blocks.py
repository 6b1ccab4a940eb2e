"""vLLM's pool of KV blocks, and the CPU tier behind it."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence


class BlockPool:
    """A block is empty, or in use, or idle and still cached. Only a full block has a hash."""

    def __init__(self, blocks: int, cpu_blocks: int = 0) -> None:
        self.blocks, self._cpu_blocks = blocks, cpu_blocks
        self._empty = blocks
        self._users: dict[Hashable, int] = {}
        # Both in the order of eviction. The CPU tier keeps copies of what the GPU holds too.
        self._idle: OrderedDict[Hashable, None] = OrderedDict()
        self._cpu: OrderedDict[Hashable, None] = OrderedDict()

    @property
    def free_blocks(self) -> int:
        return self._empty + len(self._idle)

    def match(self, hashes: Sequence[Hashable]) -> tuple[int, int, int]:
        """How many leading blocks are in use, are on the GPU, and are on either tier."""
        count, ends = 0, []
        for tier in (self._users, self._idle, self._cpu):
            # Whoever uses a block uses those before it, and a tail is evicted before its head.
            while count < len(hashes) and hashes[count] in tier:
                count += 1
            ends.append(count)
        return ends[0], ends[1], ends[2]

    def share(self, hashes: Sequence[Hashable]) -> None:
        """Use blocks that are on the GPU."""
        users, idle = self._users, self._idle
        for block in hashes:
            if block in users:
                users[block] += 1
            else:
                del idle[block]
                users[block] = 1

    def take(self, count: int) -> None:
        """Use `count` of the free blocks, to be filled."""
        for _ in range(count - self._empty):
            self._idle.popitem(last=False)
        self._empty = max(0, self._empty - count)

    def fill(self, hashes: Sequence[Hashable]) -> None:
        """Give taken blocks their hashes. A second copy of a block is merged with the first."""
        for block in hashes:
            if block in self._users or block in self._idle:
                self.share([block])
                self._empty += 1
            else:
                self._users[block] = 1

    def free(self, hashes: Sequence[Hashable], unfilled: int) -> None:
        self._empty += unfilled
        users, idle, cpu = self._users, self._idle, self._cpu
        for block in reversed(hashes):
            if others := users.pop(block) - 1:
                users[block] = others
            else:
                idle[block] = None
        if self._cpu_blocks:
            for block in reversed(hashes):
                cpu[block] = None
                cpu.move_to_end(block)
            for _ in range(len(cpu) - self._cpu_blocks):
                cpu.popitem(last=False)
