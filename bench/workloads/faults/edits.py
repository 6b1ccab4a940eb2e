"""What every fault is made of: a call with its turn and time, and ways to put text into its request."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from random import Random
from typing import NamedTuple

from bench.workloads.faults.formats import Place
from bench.workloads.model import INSTRUCTIONS, Call, Injected, Message, text_message

_START = datetime(2027, 1, 4, 9, tzinfo=UTC)


class Step(NamedTuple):
    """A call, with its turn's number from 0 and its simulated time."""

    call: Call
    turn: int
    now: datetime


class Scene(NamedTuple):
    """The conversation that a fault is applied to."""

    steps: Sequence[Step]
    rng: Random
    # The exchanges that the workload's sliding window keeps.
    window: int


def timed(calls: Iterable[Call], number: int) -> Iterator[Step]:
    """The times are simulated, so that every arm sends the same ones however long it takes."""
    rng, now, last_turn = Random(number), _START + timedelta(seconds=45 * number), None
    for call in calls:
        turn = max(len(questions(call.messages)) - 1, 0)
        now += timedelta(seconds=rng.uniform(1, 6) if turn == last_turn else rng.uniform(20, 150))
        last_turn = turn
        yield Step(call, turn, now)


def sent_as(
    call: Call, messages: Sequence[Message], values: Sequence[str] = (), placeholders: Sequence[str] = ()
) -> Call:
    """`call` becomes what a tidy client would have sent."""
    return call._replace(
        messages=messages, injected=Injected(call.messages, call.tools, values, placeholders)
    )


def questions(messages: Sequence[Message]) -> list[int]:
    return [n for n, message in enumerate(messages) if message["role"] == "user"]


def split(messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    """The system prompt's messages, and the history."""
    start = next((n for n, each in enumerate(messages) if each["role"] not in INSTRUCTIONS), len(messages))
    return list(messages[:start]), list(messages[start:])


def with_opening(messages: Sequence[Message], line: str) -> list[Message]:
    """With this line at the top of the system prompt."""
    return in_head(messages, "top", "§", line)


def in_head(messages: Sequence[Message], place: Place, template: str, value: str) -> list[Message]:
    head, history = split(messages)
    first, *others = head or [text_message("system", "")]
    return [_placed(first, place, template.replace("§", value)), *others, *history]


def on_questions(
    messages: Sequence[Message], place: Place, template: str, values: Mapping[int, str]
) -> list[Message]:
    """`values` is by turn."""
    changed = list(messages)
    for turn, at in enumerate(questions(messages)):
        if turn in values:
            changed[at] = _placed(changed[at], place, template.replace("§", values[turn]))
    return changed


def _placed(message: Message, place: Place, added: str) -> Message:
    content = message.get("content") or ""
    if not isinstance(content, str):
        at = {"top": 0, "middle": len(content) // 2, "end": len(content)}[place]
        return message | {"content": [*content[:at], {"type": "text", "text": added}, *content[at:]]}
    if place == "middle":
        breaks = [found.end() for found in re.finditer("\n", content)] or [len(content)]
        at = min(breaks, key=lambda end: abs(end - len(content) // 2))
        parts = [content[:at].removesuffix("\n"), added, content[at:]]
    else:
        parts = [added, content] if place == "top" else [content, added]
    return message | {"content": "\n".join(filter(None, parts))}
