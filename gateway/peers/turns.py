"""One gateway decides at a time, and knows all that the others had done when it asked.

A gateway asks for a turn, and each other one agrees, unless its own request is ahead in the channel's order:
then it agrees after its turn. An agreement follows all that its sender had to tell. No lock is held, so a
gateway that freezes holds up the others only once, and briefly.
"""

import asyncio
import logging
from collections.abc import Callable, Collection

from msgspec import Struct

log = logging.getLogger(__name__)

PATIENCE_S = 1.0


class Ask(Struct, array_like=True):
    number: int


class Agree(Struct, array_like=True):
    gateway: str
    number: int


class Turns:
    def __init__(self, name: str, others: Collection[str], tell: Callable[[Struct], None]) -> None:
        """`others` is a live view."""
        self._name, self._others, self._tell = name, others, tell
        self._number = 0
        # The work that this turn is for, and that which came after it was asked for.
        self._current: list[Callable[[], None]] = []
        self._next: list[Callable[[], None]] = []
        # None until the request has come back through the channel.
        self._awaited: set[str] | None = None
        self._owed: list[Agree] = []
        # Those that let a turn run out of patience. None waits for them until they are heard again.
        self._silent: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def are_needed(self) -> bool:
        return len(self._others) > len(self._silent)

    @property
    def silent(self) -> Collection[str]:
        return self._silent

    def take(self, work: Callable[[], None]) -> None:
        if not self.are_needed:
            work()
            return
        if not self._next and not self._current:
            asyncio.get_running_loop().call_soon(self._ask)
        self._next.append(work)

    def asked(self, gateway: str, ask: Ask) -> None:
        if gateway == self._name:
            if self._current and ask.number == self._number:
                self._awaited = set(self._others) - self._silent
                self._go_if_agreed()
        elif self._awaited is None:
            self._tell(Agree(gateway, ask.number))
        else:
            self._owed.append(Agree(gateway, ask.number))

    def agreed(self, gateway: str, agree: Agree) -> None:
        if self._awaited and (agree.gateway, agree.number) == (self._name, self._number):
            self._awaited.discard(gateway)
            self._go_if_agreed()

    def heard(self, gateway: str) -> None:
        self._silent.discard(gateway)

    def parted(self, gateway: str) -> None:
        self._silent.discard(gateway)
        if self._awaited:
            self._awaited.discard(gateway)
        self._go_if_agreed()

    def _ask(self) -> None:
        if self._current or not self._next:
            return
        self._current, self._next = self._next, []
        self._number += 1
        self._timer = asyncio.get_running_loop().call_later(PATIENCE_S, self._give_up)
        self._tell(Ask(self._number))
        self._go_if_agreed()

    def _give_up(self) -> None:
        self._silent.update(self._awaited or self._others)
        self._go()

    def _go_if_agreed(self) -> None:
        if self._current and (self._awaited == set() or not self.are_needed):
            self._go()

    def _go(self) -> None:
        if self._timer:
            self._timer.cancel()
        for work in self._current:
            try:
                work()
            except Exception:
                log.exception("a decision failed")
        for agree in self._owed:
            self._tell(agree)
        self._current, self._awaited, self._owed = [], None, []
        self._ask()
