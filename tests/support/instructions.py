"""Conversations with system and developer messages wherever a client could put one."""

import re
from itertools import count

import msgspec

from gateway.prompt.repair.inline import place_instructions
from gateway.protocol.message import parse_message
from tests.fakes.template import text_of
from tests.support.messages import assistant, system, tool_round, user


def developer(text):
    return {"role": "developer", "content": text}


def placed(messages, traits):
    raws = [msgspec.Raw(msgspec.json.encode(message)) for message in messages]
    raws, rewritten = place_instructions(raws, [parse_message(raw).kind for raw in raws], traits)
    return [msgspec.json.decode(raw) for raw in raws], rewritten


def conversation(rng, turns=3):
    """Each text is a numbered mark, so that its place in a prompt can be found."""
    marks = (f"[mark {number}]" for number in count())

    def instructions():
        return [rng.choice([system, developer])(next(marks)) for _ in range(rng.choice([0, 0, 1, 1, 2]))]

    messages = []
    for turn in range(turns):
        messages += instructions()
        if turn == 0 or messages[-1]["role"] == "assistant" or rng.random() < 0.8:
            messages += [user(next(marks)), *instructions()]
            if messages[-1]["role"] != "user" and rng.random() < 0.3:
                messages.append(user(next(marks)))
        for step in range(rng.randrange(3)):
            call, *results = tool_round(*["unset"] * rng.randint(1, 2), tag=f"t{turn}s{step}")
            messages += [call, *instructions()]
            for result in results:
                messages += [result | {"content": next(marks)}, *instructions()]
        messages.append(assistant(next(marks)))
    return messages


def in_order(messages, prompt):
    return re.findall(r"\[mark \d+\]", prompt) == [text for text in map(text_of, messages) if text]
