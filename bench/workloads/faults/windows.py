"""Clients that shorten their own history."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from bench.workloads.faults.edits import Scene, questions, sent_as, split
from bench.workloads.model import Call, Message, text_message, text_of

History = list[Message]
Window = Callable[[History, Scene], History]

_NOTICE = "[Earlier messages were removed to save space.]"


def slid(messages: Sequence[Message], window: int) -> Sequence[Message]:
    """The system prompt and the last `window` exchanges, with the question that the first of them serves."""
    replies = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
    if len(replies) < window:
        return messages
    head, start = split(messages)[0], replies[-window] + 1
    if start < len(messages) and messages[start]["role"] == "user":
        return [*head, *messages[start:]]
    # A result stays with its call, and templates want a user's message first.
    question = [message for message in messages[: start - 1] if message["role"] == "user"][-1:]
    return [*head, *question, *messages[start - 1 :]]


def _last_exchanges(history: History, scene: Scene) -> History:
    # A short conversation would never fill the usual window.
    return list(slid(history, min(scene.window, max(1, len(scene.steps) // 2))))


def _last_messages(history: History, _: Scene, count: int) -> History:
    """A plain slice, which can lose the task and orphan a result."""
    return history[-count:]


def _from_whole_round(history: History, start: int) -> History:
    """From `start`, or from the call whose result stands there."""
    while start > 0 and history[start]["role"] == "tool":
        start -= 1
    return history[max(start, 0) :]


def _task_and_last_messages(
    history: History, _: Scene, count: int, notice: Sequence[Message] = ()
) -> History:
    tail = _from_whole_round(history, len(history) - count)
    return history if len(tail) >= len(history) - 1 else [history[0], *notice, *tail]


def _last_turns(history: History, _: Scene, count: int) -> History:
    starts = questions(history)
    return history[starts[-count] :] if len(starts) > count else history


def _with_question(history: History, tail: History) -> History:
    """The running turn's question stays, however old."""
    return tail if questions(tail) else [*(history[n] for n in questions(history)[-1:]), *tail]


def _last_rounds(history: History, _: Scene, count: int) -> History:
    starts = [n for n, message in enumerate(history) if message["role"] == "assistant"]
    return _with_question(history, history[starts[-count] :]) if len(starts) > count else history


def _within_budget(history: History, scene: Scene) -> History:
    """The budget is half of what the conversation grows to, so that every workload outgrows it."""
    _, final = split(scene.steps[-1].call.messages)
    start = len(history) - 1
    room_chars = max(2000, sum(len(text_of(message)) for message in final) // 2) - len(
        text_of(history[start])
    )
    while start and (room_chars := room_chars - len(text_of(history[start - 1]))) >= 0:
        start -= 1
    return _with_question(history, _from_whole_round(history, start))


WINDOWS: list[Window] = [
    _last_exchanges,
    partial(_last_messages, count=20),
    partial(_task_and_last_messages, count=24),
    partial(_last_turns, count=4),
    _within_budget,
    partial(_task_and_last_messages, count=16, notice=[text_message("user", _NOTICE)]),
    partial(_last_rounds, count=6),
]


def sliding_window(scene: Scene, keep: Window) -> Iterator[Call]:
    for call, _, _ in scene.steps:
        head, history = split(call.messages)
        yield sent_as(call, head + keep(history, scene), placeholders=[_NOTICE])


class Pruning(NamedTuple):
    whole_results: int
    # Of each older result, and what follows them.
    kept_chars: int
    marker: Callable[[str], str]


PRUNINGS = [
    Pruning(10, 0, lambda _: "[output omitted]"),
    Pruning(3, 0, lambda text: f"(older result: {len(text.splitlines())} lines hidden)"),
    Pruning(5, 200, lambda _: "… [truncated]"),
    Pruning(2, 0, lambda _: ""),
    Pruning(4, 0, lambda text: json.dumps({"pruned": True, "chars": len(text)})),
    Pruning(1, 80, lambda text: f'\n<gekürzt zeichen="{len(text) - 80}"/>'),
]


def pruning(scene: Scene, form: Pruning) -> Iterator[Call]:
    for call, _, _ in scene.steps:
        messages, markers = list(call.messages), set()
        for at in [n for n, message in enumerate(messages) if message["role"] == "tool"][
            : -form.whole_results
        ]:
            if len(text := text_of(messages[at])) > form.kept_chars:
                messages[at] = messages[at] | {"content": text[: form.kept_chars] + form.marker(text)}
                markers.add(form.marker(text))
        yield sent_as(call, messages, placeholders=sorted(markers))
