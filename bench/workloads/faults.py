"""What careless clients do to their requests."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from bench.workloads.model import INSTRUCTIONS, TOOLS, Call, Message, Workload, text_message

_CLOCK_START = datetime(2027, 1, 4, 9)


def with_opening(messages: Sequence[Message], line: str) -> list[Message]:
    """With this line at the top of the system prompt."""
    first = messages[0]
    if first["role"] not in INSTRUCTIONS:
        return [text_message("system", line), *messages]
    content = first.get("content") or ""
    opened = f"{line}\n{content}" if isinstance(content, str) else [{"type": "text", "text": line}, *content]
    return [first | {"content": opened}, *messages[1:]]


def slid(messages: Sequence[Message], window: int) -> Sequence[Message]:
    """The system prompt and the last `window` exchanges, with the question that the first of them serves."""
    replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    if len(replies) < window:
        return messages
    head = next(n for n, message in enumerate(messages) if message["role"] not in INSTRUCTIONS)
    start = replies[-window] + 1
    if start < len(messages) and messages[start]["role"] == "user":
        return [*messages[:head], *messages[start:]]
    # A result stays with its call, and templates want a user's message first.
    question = [message for message in messages[: start - 1] if message["role"] == "user"][-1:]
    return [*messages[:head], *question, *messages[start - 1 :]]


def _clock(workload: Workload, number: int) -> Iterator[Call]:
    for index, call in enumerate(workload.calls(number)):
        now = _CLOCK_START + timedelta(seconds=3 * number + 7 * index)
        yield call._replace(messages=with_opening(call.messages, f"Current time: {now:%Y-%m-%d %H:%M:%S}"))


def _shuffled_tools(workload: Workload, number: int) -> Iterator[Call]:
    rng, last = random.Random(number), None
    for call in workload.calls(number):
        tools = list(call.tools if len(call.tools) > 1 else [*call.tools, *TOOLS[1:]])
        rng.shuffle(tools)
        last = tools[::-1] if tools == last else tools
        yield call._replace(tools=last)


def _sliding_window(workload: Workload, number: int) -> Iterator[Call]:
    # A short conversation would never fill the usual window.
    window = min(workload.window, max(1, sum(1 for _ in workload.calls(number)) // 2))
    for call in workload.calls(number):
        yield call._replace(messages=slid(call.messages, window))


FAULTS: dict[str, Callable[[Workload, int], Iterator[Call]]] = {
    "clock": _clock,
    "shuffled-tools": _shuffled_tools,
    "sliding-window": _sliding_window,
}


def with_fault(workload: Workload, fault: str) -> Workload:
    """`none` is the workload as it is."""
    if fault == "none":
        return workload
    name = f"{workload.name}, {fault.replace('-', ' ')}"
    return replace(workload, name=name, calls=lambda number: FAULTS[fault](workload, number))
