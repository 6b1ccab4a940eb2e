"""Recorded agents as calls, and those calls as the timed engine reads and answers them."""

import gzip
import json
from itertools import count, islice
from typing import NamedTuple

from tests.fakes.template import encode, render
from tests.support.messages import requests_in


class Call(NamedTuple):
    # Sent as the request's `seed`, by which the engine picks the reply.
    number: int
    messages: list
    tools: list | None
    reply: dict


def load_agents(path, agents, rounds):
    """The file's first agents, each as its first calls."""
    with gzip.open(path, "rt", encoding="utf-8-sig") as lines:
        runs = [json.loads(line) for line in islice(filter(str.strip, lines), agents)]
    numbers = count()
    return [
        [
            Call(next(numbers), messages, run.get("tools"), run["messages"][len(messages)])
            for messages in requests_in(run["messages"])[:rounds]
        ]
        for run in runs
    ]


def plain_reply(tokens):
    """With the token that ends it, it is that long."""
    return {"role": "assistant", "content": " more" * (tokens - 1)}


def reply_ids(reply):
    """What a model generates for this message, up to its end-of-turn token."""
    return render([reply], add_generation_prompt=False)[len(render([])) : -len(encode("\n"))]


def block_hashes(ids, block_tokens, salt=None):
    key = hash(salt)
    ends = range(block_tokens, len(ids) + 1, block_tokens)
    return [key := hash((key, *ids[end - block_tokens : end])) for end in ends]


def final_tokens(agent):
    last = agent[-1]
    return len(render(last.messages, last.tools)) + len(reply_ids(last.reply))


def floor_tokens(agents, block_tokens, plain_tokens=None):
    """What one endless cache would prefill. Like the engines, it keeps what it generates."""
    held, total = set(), 0
    for call in (call for agent in agents for call in agent):
        prompt = render(call.messages, call.tools)
        output = reply_ids(plain_reply(plain_tokens) if plain_tokens else call.reply)
        # The last token of a prompt is always computed, and that of a reply never.
        hashes = block_hashes(prompt + output[:-1], block_tokens)
        found = sum(block in held for block in hashes[: (len(prompt) - 1) // block_tokens])
        total += len(prompt) - found * block_tokens
        held.update(hashes)
    return total
