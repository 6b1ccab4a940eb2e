"""Clients that reorder their tools, or put changing lines of text in their system prompts."""

import re
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

from bench.workloads.faults.block_formats import Block
from bench.workloads.faults.edits import Scene, in_head, on_questions, sent_as
from bench.workloads.faults.formats import Format
from bench.workloads.model import TOOLS, Call, Tool


def shuffled_tools(scene: Scene, keys_too: bool) -> Iterator[Call]:
    """A workload with fewer than two tools gets more, or there would be no order to change."""
    last: list[Tool] = []
    for call, _, _ in scene.steps:
        tools = list(call.tools if len(call.tools) > 1 else [*call.tools, *TOOLS[1:]])
        order = scene.rng.sample(tools, len(tools))
        last = order[::-1] if order == last else order
        sent = _with_shuffled_keys(last, scene.rng) if keys_too else last
        yield sent_as(call._replace(tools=tools), call.messages)._replace(tools=sent)


def _with_shuffled_keys(value: Any, rng: Random) -> Any:
    if isinstance(value, dict):
        return {key: _with_shuffled_keys(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [_with_shuffled_keys(item, rng) for item in value] if isinstance(value, list) else value


def memories(scene: Scene, form: Format[Block]) -> Iterator[Call]:
    """The same facts about the user, in a new order at each turn."""
    (lay_out, facts), rng = form.source, scene.rng
    lines = [_written(fact, rng) for fact in rng.sample(facts, rng.randint(6, 12))]
    orders = {step.turn: rng.sample(lines, len(lines)) for step in scene.steps}
    for call, turn, _ in scene.steps:
        tidy, sent = (
            in_head(call.messages, form.place, form.template, lay_out(order))
            for order in (orders[scene.steps[0].turn], orders[turn])
        )
        yield sent_as(call._replace(messages=tidy), sent, lines)


def passages(scene: Scene, form: Format[Block]) -> Iterator[Call]:
    """Retrieved anew for each turn. A tidy client puts them on that turn's question, to stay."""
    (lay_out, sentences), rng = form.source, scene.rng
    turns = dict.fromkeys(step.turn for step in scene.steps)
    found = {turn: [_passage(sentences, rng) for _ in range(rng.randint(2, 4))] for turn in turns}
    blocks = {turn: lay_out(each) for turn, each in found.items()}
    for call, turn, _ in scene.steps:
        tidy = on_questions(call.messages, "top", form.template, blocks)
        sent = in_head(call.messages, form.place, form.template, blocks[turn])
        yield sent_as(call._replace(messages=tidy), sent, found[turn])


def _passage(sentences: Sequence[str], rng: Random) -> str:
    text = " ".join(_written(rng.choice(sentences), rng) for _ in range(16))
    return text[: rng.randint(201, 500)].rstrip()


def _written(sentence: str, rng: Random) -> str:
    return re.sub(r"\{(.*?)\}", lambda found: rng.choice(found[1].split("/")), sentence)
