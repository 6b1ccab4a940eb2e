"""What the gateway changed in a prompt."""

from typing import NamedTuple


class Edits(NamedTuple):
    # Repairs, which remove nothing that the model needs.
    tools_reordered: int = 0
    arguments_reordered: int = 0
    clocks_moved: int = 0
    values_moved: int = 0
    volatile_moved: int = 0
    blocks_moved: int = 0
    lines_reordered: int = 0
    # Messages that the client has dropped or blanked, and that the prompt still holds.
    retained: int = 0
    billing_removed: int = 0
    # Later system messages written into a neighbour, and messages whose text looked like the closing note.
    inlined: int = 0
    escaped: int = 0
    guarded: int = 0
    # Forms of a translated history that the template refuses, rewritten.
    fitted: int = 0
    # Tool results shortened by a cap, and replaced by a placeholder.
    capped: int = 0
    cleared: int = 0
    # Messages left out, and those shortened: the task, or the latest answer at a cut.
    dropped: int = 0
    shortened: int = 0
    # Messages that a written summary covers.
    summarised: int = 0
    # Cuts in the conversation so far. The call on which this rises prefills again, unless it was warmed.
    cuts: int = 0
    tokens_removed: int = 0
    # Left out under any policy, before the prompt was shaped.
    unreadable: int = 0
    hosted_tools: int = 0

    @property
    def removes(self) -> bool:
        return bool(self.capped or self.cleared or self.dropped or self.shortened)

    def plus(self, *others: "Edits") -> "Edits":
        return Edits(*map(sum, zip(self, *others, strict=True))) if any(map(any, others)) else self

    def __str__(self) -> str:
        return ", ".join(f"{name}={n}" for name, n in self._asdict().items() if n) if any(self) else "none"

    @property
    def changes_messages(self) -> bool:
        return any(self) and any(self._replace(tools_reordered=0))
