"""Rewrite a translated history into forms that the model's template takes.

No rule looks past the round that it rewrites, so a longer history keeps the earlier prompt as its start.
"""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import msgspec
from msgspec import Raw
from xxhash import xxh3_64_hexdigest

from gateway.prompt.capabilities import Form
from gateway.prompt.effort import spend
from gateway.prompt.repair.inline import joined
from gateway.protocol.chat import Json

Rule = Callable[[list[Json]], Iterator[Json]]

# For a model that cannot be made to go on with an answer that is begun.
CONTINUE = {"role": "user", "content": "Go on from exactly where your last message ends. Repeat none of it."}
# These stand between two messages that must not meet.
_GO_ON, _NOTED = {"role": "user", "content": "Go on."}, {"role": "assistant", "content": "Noted."}
_PLAIN_ID = re.compile(r"[A-Za-z0-9]{9}")


def fitted_history(history: list[Json], refused: Collection[Form]) -> tuple[list[Json], int]:
    """The messages, and how many of the refused forms they had."""
    count = 0
    for form, rule in _RULES.items():
        if form in refused:
            before, history = history, list(rule(history))
            count += history != before
    return history, count


def fitted_messages(messages: Sequence[Raw], refused: Collection[Form]) -> tuple[Sequence[Raw], int]:
    """As `fitted_history`, and unread where no rule applies."""
    if _RULES.keys().isdisjoint(refused):
        return messages, 0
    spend(sum(map(len, messages)))
    history, count = fitted_history([msgspec.json.decode(raw) for raw in messages], refused)
    return ([Raw(msgspec.json.encode(message)) for message in history] if count else messages), count


def _renamed(old: str, new: str, history: list[Json]) -> Iterator[Json]:
    return (message | {"role": new} if message["role"] == old else message for message in history)


def _without_reasoning(history: list[Json]) -> Iterator[Json]:
    return ({name: value for name, value in message.items() if name != "reasoning"} for message in history)


def _without_empty_answers(history: list[Json]) -> Iterator[Json]:
    return (m for m in history if m["role"] != "assistant" or m["content"] or "tool_calls" in m)


def _with_plain_ids(history: list[Json]) -> Iterator[Json]:
    def plain(call_id: str | None) -> str:
        text = call_id or ""
        return text if _PLAIN_ID.fullmatch(text) else xxh3_64_hexdigest(text.encode())[:9]

    for message in history:
        if calls := message.get("tool_calls"):
            yield message | {"tool_calls": [call | {"id": plain(call["id"])} for call in calls]}
        elif message["role"] == "tool":
            yield message | {"tool_call_id": plain(message["tool_call_id"])}
        else:
            yield message


def _merged(role: str, history: list[Json]) -> Iterator[Json]:
    run: list[Json] = []
    for message in history:
        if run and not (message["role"] == run[-1]["role"] == role and "tool_calls" not in run[-1]):
            yield _as_one(run)
            run = []
        run.append(message)
    if run:
        yield _as_one(run)


def _as_one(run: list[Json]) -> Json:
    if len(run) == 1:
        return run[0]
    thoughts = [message["reasoning"] for message in run if "reasoning" in message]
    reasoning = {"reasoning": joined(thoughts)} if thoughts else {}
    return run[-1] | reasoning | {"content": joined([message["content"] for message in run])}


def _text_before_calls(history: list[Json]) -> Iterator[Json]:
    for message in history:
        if message["content"] and "tool_calls" in message:
            yield from ({"role": "assistant", "content": message["content"]}, _GO_ON)
            yield message | {"content": ""}
        else:
            yield message


def _one_call_each(history: list[Json]) -> Iterator[Json]:
    """Each of a round's calls stands before its own result."""
    opening: Json = {}
    waiting: dict[str, Json] = {}

    def made(call_id: str) -> Json:
        nonlocal opening
        message, opening = opening, {"role": "assistant", "content": ""}
        return message | {"tool_calls": [waiting.pop(call_id)]}

    for message in history:
        if message["role"] != "tool":
            yield from map(made, list(waiting))
        elif message["tool_call_id"] in waiting:
            yield made(message["tool_call_id"])
        calls = {call["id"]: call for call in message.get("tool_calls", ())}
        if len(message.get("tool_calls", ())) == len(calls) > 1:
            opening, waiting = message, calls
        else:
            yield message
    yield from map(made, list(waiting))


def _parted(before: tuple[str, ...], after: str, filler: Json, history: list[Json]) -> Iterator[Json]:
    previous = "start"
    for message in history:
        if previous in before and message["role"] == after:
            yield filler
        yield message
        previous = message["role"]


# In this order, since a rule can make a form that a later one mends.
_RULES: dict[Form, Rule] = {
    "developer": partial(_renamed, "developer", "system"),
    "system": partial(_renamed, "system", "user"),
    "reasoning": _without_reasoning,
    "empty_answer": _without_empty_answers,
    "call_id": _with_plain_ids,
    "two_answers": partial(_merged, "assistant"),
    "text_with_calls": _text_before_calls,
    "parallel_calls": _one_call_each,
    "answer_first": partial(_parted, ("start", "system", "developer"), "assistant", _GO_ON),
    "question_after_result": partial(_parted, ("tool",), "user", _NOTED),
    "two_questions": partial(_merged, "user"),
}
