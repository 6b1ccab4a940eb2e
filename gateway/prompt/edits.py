"""What the gateway changed in a prompt."""

from typing import NamedTuple


class Edits(NamedTuple):
    # Tool results shortened by a cap, and replaced by a placeholder.
    capped: int = 0
    cleared: int = 0
    # Messages left out, and user messages shortened (the task, when it is over its budget).
    dropped: int = 0
    shortened: int = 0
    # Cuts in the conversation so far. The call on which this rises prefills again.
    cuts: int = 0
    tokens_removed: int = 0

    def __str__(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._asdict().items() if value) or "none"
