"""Guards: notice a tool loop that runs too long or goes round in circles."""

from collections.abc import Sequence
from itertools import islice
from typing import Literal, NamedTuple

from gateway.conversation.outline import opens_round, running_turn
from gateway.prompt.policy import Policy
from gateway.protocol.message import Message

_ANSWER_NOW = "Do not call a tool again. Answer the user now with what you have, and say what is left undone."


class Trip(NamedTuple):
    guard: Literal["rounds", "repeats"]
    rounds: int
    enforced: bool

    @property
    def note_line(self) -> str:
        if self.guard == "rounds":
            return f"You have used all {self.rounds} rounds of tool calls for this turn. {_ANSWER_NOW}"
        return f"Your last {self.rounds} rounds made the same calls and got the same results. {_ANSWER_NOW}"

    def __str__(self) -> str:
        return self.guard if self.enforced else f"{self.guard}_reported"


def tripped(history: Sequence[Message], policy: Policy, may_enforce: bool) -> Trip | None:
    """`may_enforce` is false when the request requires a tool call, or rules one out by itself."""
    starts, enforced = running_turn(history), may_enforce and policy.guards == "enforce"
    if 0 < policy.max_rounds <= sum([opens_round(history[start]) for start in starts]):
        return Trip("rounds", policy.max_rounds, enforced)
    # Steering among them gives the model something new to go on.
    steps = zip(reversed(starts), [len(history), *reversed(starts)], strict=False)
    spoken = (history[start:stop] for start, stop in steps if history[start].role != "system")
    rounds = [step for step in islice(spoken, policy.max_repeats) if opens_round(step[0])]
    if 0 < policy.max_repeats == len(rounds) and len(set(map(_outcome, rounds))) == 1:
        return Trip("repeats", policy.max_repeats, enforced)
    return None


def _outcome(step: Sequence[Message]) -> tuple[bytes, ...]:
    """A round's calls and results, in whatever order and with whatever remark the model made them."""
    return step[0].calls_digest, *sorted(message.digest for message in step if message.role == "tool")
