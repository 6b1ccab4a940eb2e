"""Run the SDKs' tool loops through a gateway on real vLLM, and print what each reused.

    python -m tests.clients.steered ENGINE_URL [LOOP...]

A small model calls no tool by itself, so a proxy between the gateway and the engine holds it to a scripted
text with constrained decoding. The template, the cache, the tool parser and the stream are the engine's own,
and the clients and the gateway run as they always do.
"""

import json
import os
import sys
import tempfile
from itertools import pairwise

import aiohttp
import httpx
from aiohttp import web

from tests.fakes.background import BackgroundServer
from tests.support.gateway import RunningGateway
from tests.support.messages import prose
from tests.support.sdk_loops import ANSWERS, LOOPS, NO_TELEMETRY, ROUNDS, Task, next_reply


def as_hermes(reply):
    calls = [
        {"name": call["function"]["name"], "arguments": json.loads(call["function"]["arguments"])}
        for call in reply.get("tool_calls", ())
    ]
    return (reply.get("content") or "") + "".join(
        f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls
    )


class Steering(BackgroundServer):
    """`reply` is a function from a chat request's body to the message that the model must write."""

    def __init__(self, engine_url, reply):
        super().__init__()
        self._engine_url, self._reply = engine_url, reply

    def routes(self):
        return [web.route("*", "/{path:.*}", self._relay)]

    async def _relay(self, request):
        body = await request.json() if request.can_read_body else None
        if request.path == "/v1/chat/completions" and body and body.get("max_tokens") != 1:
            body["structured_outputs"] = {"choice": [as_hermes(self._reply(body))]}
            # For a strict tool, vLLM would put its own grammar in place of the script.
            for tool in (*body.get("tools", ()), *body.get("chat_template_kwargs", {}).get("tools", ())):
                tool["function"].pop("strict", None)
        async with aiohttp.request(request.method, self._engine_url + request.path_qs, json=body) as answer:
            response = web.StreamResponse(status=answer.status, headers={"content-type": answer.content_type})
            await response.prepare(request)
            async for chunk in answer.content.iter_any():
                await response.write(chunk)
        return response


def describe(rows):
    shares = [after.cached_tokens / before.input_tokens for before, after in pairwise(rows)]
    return (
        f"{len(rows)} calls, {len({row.conversation for row in rows})} conversation, "
        f"{rows[0].input_tokens:,} to {rows[-1].input_tokens:,} tokens, "
        f"at least {min(shares):.1%} of the previous prompt cached, "
        f"misses: {[row.cause for row in rows[1:] if row.cause]}"
    )


def main(engine_url, *names):
    os.environ |= NO_TELEMETRY
    model = httpx.get(f"{engine_url}/v1/models").json()["data"][0]["id"]
    with (
        tempfile.TemporaryDirectory() as folder,
        Steering(engine_url, lambda body: next_reply(body["messages"])) as steering,
        RunningGateway([steering.url], folder, health_interval_s=2) as gateway,
    ):
        gateway.wait_for_replicas()
        for name in names or LOOPS:
            for stream in (False, True):
                # Each has rules of its own, so that none reuses another's prompt.
                rules = f"{os.urandom(8).hex()} {prose(12_000)}"
                before = len(gateway.rows(outcome="ok"))
                task = Task(gateway.url, "unused", model, rules, "What is the log about?", stream)
                answers = list(LOOPS[name](task))
                assert answers == ANSWERS, answers
                rows = gateway.rows(before + ROUNDS + 2, outcome="ok")[before:]
                print(f"{name}, {'streamed' if stream else 'whole'}: {describe(rows)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
