"""Closed-loop agents that stream recorded calls, and pause for a tool after each."""

import asyncio
import random
import time
from dataclasses import dataclass, field

import aiohttp
import msgspec

from tests.fakes.template import MODEL

PAUSE_S = (0.2, 0.8)


@dataclass
class Played:
    """One agent's turn, in seconds of the wall clock."""

    turn_s: float = 0.0
    first_tokens_s: list = field(default_factory=list)
    # By how much this process overslept each pause.
    late_s: list = field(default_factory=list)
    failures: list = field(default_factory=list)


class Failed(Exception):
    pass


async def play(url, agents, seed, speed, session_header=None):
    """All start at once. An agent whose call fails goes on with its recording."""
    # A connection for each call, so that no server's idle timeout can fail one.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(900)) as http:
        names = [f"agent-{seed}-{number}" for number in range(len(agents))]
        turns = [
            _turn(http, calls, random.Random(name), speed, {session_header: name} if session_header else {})
            for name, calls in zip(names, agents, strict=True)
        ]
        return await asyncio.gather(*turns)


async def _turn(http, calls, rng, speed, headers):
    played, started_s = Played(), time.monotonic()
    for call in calls:
        if call is not calls[0]:
            due_s = time.monotonic() + rng.uniform(*PAUSE_S) / speed
            await asyncio.sleep(due_s - time.monotonic())
            played.late_s.append(time.monotonic() - due_s)
        try:
            played.first_tokens_s.append(await _first_token_s(http, call, headers))
        except (Failed, aiohttp.ClientError, TimeoutError) as error:
            played.failures.append(f"call {call.number}: {error!r}")
    played.turn_s = time.monotonic() - started_s
    return played


async def _first_token_s(http, call, headers):
    """Reads the stream to its end. Headers, keep-alives and the opening chunk are no token."""
    body = {"model": MODEL, "messages": call.messages, "tools": call.tools, "seed": call.number}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    headers = headers | {"content-type": "application/json"}
    sent_s, first_s, finished = time.monotonic(), None, False
    async with http.post("/v1/chat/completions", data=msgspec.json.encode(body), headers=headers) as response:
        if not response.ok:
            raise Failed(f"{response.status} {await response.text():.200}")
        async for line in response.content:
            if not line.startswith(b"data: {"):
                continue
            chunk = msgspec.json.decode(line.removeprefix(b"data: "))
            if "error" in chunk:
                raise Failed(chunk["error"])
            for choice in chunk["choices"]:
                if first_s is None and (choice["delta"].get("content") or choice["delta"].get("tool_calls")):
                    first_s = time.monotonic() - sent_s
                finished = finished or bool(choice.get("finish_reason"))
    if first_s is None or not finished:
        raise Failed("the stream ended without a whole answer")
    return first_s
