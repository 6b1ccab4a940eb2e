"""A history as steps: the pieces that can be kept or dropped without breaking a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

from gateway.protocol.message import Message


class Kind(Enum):
    SYSTEM = auto()
    # A user message that opens a turn, and those that another one follows before the model speaks.
    QUESTION = auto()
    PREFACE = auto()
    # A user message inside a tool loop.
    STEERING = auto()
    # An assistant message with tool calls, through its last result.
    ROUND = auto()
    ANSWER = auto()


@dataclass(slots=True)
class Step:
    kind: Kind
    messages: range
    opens_turn: bool = False


def outline(history: Sequence[Message]) -> list[Step]:
    steps: list[Step] = []
    previous: Step | None = None
    system_steps = 0
    for start, stop in pairwise([*_starts(history, 0), len(history)]):
        step = Step(_kind(history[start], previous), range(start, stop))
        steps.append(step)
        if step.kind is Kind.SYSTEM:
            system_steps += 1
            continue
        if step.kind is Kind.QUESTION:
            if previous and previous.kind is Kind.QUESTION:
                previous.kind = Kind.PREFACE
            else:
                # System messages just before a question are that turn's context.
                steps[-1 - system_steps].opens_turn = True
        previous, system_steps = step, 0
    return steps


def running_turn(history: Sequence[Message]) -> list[int]:
    """Where each step of the latest turn starts, for the work of that turn alone."""
    start = len(history)
    while start and ((message := history[start - 1]).role != "assistant" or message.call_ids):
        start -= 1
    return _starts(history, start)


def running_question(history: Sequence[Message]) -> range:
    """The last user message, with the user and system messages beside it. Empty if there is none."""
    start = stop = next((n + 1 for n in reversed(range(len(history))) if history[n].role == "user"), 0)
    while start and history[start - 1].role in ("user", "system"):
        start -= 1
    while stop and stop < len(history) and history[stop].role == "system":
        stop += 1
    return range(start, stop)


def first_orphan(history: Sequence[Message]) -> int | None:
    """The position of the first tool result whose call is not in the history."""
    call_ids: set[str | None] = set()
    for index, message in enumerate(history):
        call_ids.update(message.call_ids)
        # Some clients give their calls no ids.
        if message.role == "tool" and not (call_ids and call_ids & {message.answers, None}):
            return index
    return None


def opens_round(first: Message) -> bool:
    """Of the first message of a step."""
    return first.role == "tool" or (first.role == "assistant" and bool(first.call_ids))


def latest_reply(history: Sequence[Message]) -> int:
    """The position of the last assistant message, or -1."""
    return next((index for index in reversed(range(len(history))) if history[index].role == "assistant"), -1)


def round_number(history: Sequence[Message]) -> int:
    """Of the call that is sent this history, in its turn and from 1."""
    return 1 + sum([opens_round(history[start]) for start in running_turn(history)])


def count_turns(history: Sequence[Message]) -> int:
    return sum(step.opens_turn for step in outline(history))


def _kind(first: Message, previous: Step | None) -> Kind:
    if first.role == "system":
        return Kind.SYSTEM
    if first.role == "user":
        in_tool_loop = previous and previous.kind in (Kind.ROUND, Kind.STEERING)
        return Kind.STEERING if in_tool_loop else Kind.QUESTION
    return Kind.ROUND if opens_round(first) else Kind.ANSWER


def _starts(history: Sequence[Message], first: int) -> list[int]:
    """Split the history wherever no tool result after the split answers a call before it."""
    starts: list[int] = []
    # Clients reuse call ids, so a result answers the latest call with its id.
    callers: dict[str | None, int] = {}
    for index, message in enumerate(history[first:], first):
        if message.role == "tool" and starts:
            caller = callers.get(message.answers, index)
            while starts[-1] > caller:
                starts.pop()
        else:
            starts.append(index)
            for call_id in message.call_ids:
                callers[call_id] = index
    return starts
