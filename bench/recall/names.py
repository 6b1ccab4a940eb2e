"""Conversations in which an agent looks up orders, and is later asked for the id of an early one."""

import json
import random
import string
from collections.abc import Iterator
from itertools import count, islice

from bench.recall.questions import Expected, Question, said, tool_round
from bench.workloads.text import Filler

# In this context, the `agent` policy clears at least the results that are asked about.
CONTEXT_TOKENS = 4096
_THINGS = ("kettle", "ladder", "violin", "tent", "mirror", "printer", "saddle", "globe", "drill")
_ASKED, _NOTE_WORDS = 5, 130


def in_cleared_results(seed: int, questions: int) -> list[Question]:
    every = (each for number in count() for each in _questions(f"{seed} {number}"))
    return list(islice(every, questions))


def _questions(seed: str) -> Iterator[Question]:
    draw, filler = random.Random(seed), Filler(seed)
    things, numbers = draw.sample(_THINGS, len(_THINGS)), draw.sample(range(10**5, 10**6), len(_THINGS))
    ids = [f"{draw.choice(string.ascii_uppercase)}{number}" for number in numbers]
    notes = [filler.text(_NOTE_WORDS) for _ in things]
    history = [
        said("system", "You help a shop's staff. Answer briefly."),
        said("user", "Look up today's orders."),
    ]
    for number, (thing, order_id, note) in enumerate(zip(things, ids, notes, strict=True)):
        order = {"order_id": order_id, "item": thing, "ordered_on": f"2026-{draw.randint(10, 12)}-14"}
        order |= {"notes": note, "shelf_code": f"shelf_{draw.randrange(100)}"}
        text = f"I will look up the order for the {thing}."
        history += tool_round(f"lookup{number:03}", text, {"item": thing}, json.dumps(order))
    history.append(said("assistant", "I have looked them all up."))
    for thing, order_id, note in islice(zip(things, ids, notes, strict=True), _ASKED):
        question = said("user", f"What is the order_id of the order for the {thing}?")
        yield Question([[*history, question]], Expected(order_id, [i for i in ids if i != order_id]), note)
