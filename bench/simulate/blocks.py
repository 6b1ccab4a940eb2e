"""vLLM's pool of KV blocks, and the tiers behind it."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import NamedTuple


class Tier(OrderedDict[Hashable, None]):
    """Copies of blocks, in the order of eviction."""

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.blocks = blocks

    def store(self, hashes: Sequence[Hashable]) -> None:
        if self.blocks:
            for block in reversed(hashes):
                self[block] = None
                self.move_to_end(block)
            for _ in range(len(self) - self.blocks):
                self.popitem(last=False)


class Match(NamedTuple):
    """Counts of a prompt's leading blocks. Each includes those before it."""

    in_use: int
    on_gpu: int
    in_memory: int
    cached: int


class BlockPool:
    """A block is empty, or in use, or idle and still cached. Only a full block has a hash."""

    def __init__(self, blocks: int, cpu_blocks: int, disk: Tier) -> None:
        self.blocks, self._cpu, self._disk = blocks, Tier(cpu_blocks), disk
        self._empty = blocks
        self._users: dict[Hashable, int] = {}
        # In the order of eviction.
        self._idle: OrderedDict[Hashable, None] = OrderedDict()

    @property
    def free_blocks(self) -> int:
        return self._empty + len(self._idle)

    def match(self, hashes: Sequence[Hashable]) -> Match:
        count, ends = 0, []
        for tier in (self._users, self._idle, self._cpu, self._disk):
            # Whoever uses a block uses those before it, and a tail is evicted before its head.
            while count < len(hashes) and hashes[count] in tier:
                count += 1
            ends.append(count)
        # The disk is read through the RAM tier, and vLLM loads all of what it has or none.
        found = Match(*ends)
        return (
            found
            if found.cached - found.on_gpu <= self._cpu.blocks
            else found._replace(cached=found.in_memory)
        )

    def offload(self, hashes: Sequence[Hashable]) -> None:
        self._cpu.store(hashes)
        self._disk.store(hashes)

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
        users, idle = self._users, self._idle
        for block in reversed(hashes):
            if others := users.pop(block) - 1:
                users[block] = others
            else:
                idle[block] = None
