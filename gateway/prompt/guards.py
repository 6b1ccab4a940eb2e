"""Guards: notice a tool loop that runs too long or goes round in circles."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from gateway.conversation.message import Message
from gateway.conversation.outline import Kind, Step, running_turn
from gateway.prompt.policy import Policy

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
    steps = [step for step in running_turn(history) if step.kind is not Kind.SYSTEM]
    enforced = may_enforce and policy.guards == "enforce"
    rounds = sum(step.kind is Kind.ROUND for step in steps)
    if 0 < policy.max_rounds <= rounds:
        return Trip("rounds", policy.max_rounds, enforced)
    # Steering among them gives the model something new to go on.
    latest = steps[-policy.max_repeats :]
    all_rounds = 0 < policy.max_repeats == sum(step.kind is Kind.ROUND for step in latest)
    if all_rounds and len({_outcome(history, step) for step in latest}) == 1:
        return Trip("repeats", policy.max_repeats, enforced)
    return None


def _outcome(history: Sequence[Message], step: Step) -> tuple[bytes, ...]:
    """A round's calls and results, in whatever order and with whatever remark the model made them."""
    results = sorted(history[index].digest for index in step.messages if history[index].role == "tool")
    return history[step.messages.start].calls_digest, *results
