"""Recorded agents as calls, and those calls as the timed engine reads and answers them."""

from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

from bench.floor import EndlessCache, block_hashes
from bench.records import records
from bench.simulate.engine import Engine
from tests.fakes.template import encode, render
from tests.support.messages import requests_in


class Call(NamedTuple):
    # Sent as the request's `seed`, by which the engine picks the reply.
    number: int
    messages: list
    tools: list | None
    reply: dict


def conversations_in(path, limit=None):
    return [record.read(dict) for record in islice(records(Path(path)), limit)]


def load_agents(path, agents, rounds):
    """The file's first agents, each as its first calls."""
    numbers = count()
    return [
        [
            Call(next(numbers), messages, run.get("tools"), run["messages"][len(messages)])
            for messages in requests_in(run["messages"])[:rounds]
        ]
        for run in conversations_in(path, agents)
    ]


class Manner(NamedTuple):
    """How the engines answer. The agents go on with the recording in any case."""

    # The most that is generated of a reply. The client gets all of it even so, and with it the tool call.
    tokens: int | None = None
    # Text of the same length and no tool call, as a load generator gets.
    plain: bool = False

    def answer(self, reply):
        """The message that the client gets, and the ids that the engine generates."""
        output = reply_ids(reply)[: self.tokens]
        if not self.plain:
            return reply, output
        reply = {"role": "assistant", "content": " more" * max(1, len(output) - 1)}
        return reply, reply_ids(reply)


AS_RECORDED = Manner()


def reply_ids(reply):
    """What a model generates for this message, up to its end-of-turn token."""
    return render([reply], add_generation_prompt=False)[len(render([])) : -len(encode("\n"))]


def final_tokens(agent):
    last = agent[-1]
    return len(render(last.messages, last.tools)) + len(reply_ids(last.reply))


def exchanges(agent, manner=AS_RECORDED):
    """The ids of each call's prompt, and of its answer."""
    for call in agent:
        yield render(call.messages, call.tools), manner.answer(call.reply)[1]


def floor_tokens(agents, block_tokens, manner=AS_RECORDED):
    """What one endless cache would prefill. Like the engines, it keeps what it generates."""
    cache, calls = EndlessCache(block_tokens), (each for agent in agents for each in exchanges(agent, manner))
    # The last token of a reply is never computed.
    return sum(
        cache.prefill_blocks(block_hashes(prompt + output[:-1], block_tokens), len(prompt))
        for prompt, output in calls
    )


def alone_s(agent, profile, manner=AS_RECORDED):
    """The engine's time for an agent that has a replica to itself."""
    engine = Engine(profile)
    for number, (prompt, output) in enumerate(exchanges(agent, manner)):
        engine.add(number, block_hashes(prompt + output, profile.block_tokens), len(prompt), len(output))
        while engine.busy:
            engine.coast(engine.coast_s())
            engine.step()
    return engine.totals.busy_s
