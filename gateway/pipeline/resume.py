"""Find how another replica can go on with a stream that broke off, as if it had written the start itself."""

import asyncio
import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import httpx
import msgspec

from gateway.pipeline.backends.replica_body import CONTINUED, ending_fields
from gateway.pipeline.call import Call
from gateway.prompt.composer import Prompt
from gateway.protocol.chat import present
from gateway.protocol.message import parse_message
from gateway.protocol.reply import Reply
from gateway.protocol.sampling import can_resume, count_in
from gateway.protocol.splice import Rest
from gateway.upstream.fleet import Fleet
from gateway.upstream.replicas.rendering import NotRendered, Renderer, said

_TIMEOUT_S = 10.0
_MAX_ASKED = 3
# Tokenizers decode the first token of a text otherwise, so two texts are compared from a little earlier.
_LEAD_TOKENS = 4


async def plan_rests(fleet: Fleet, call: Call, prompt: Prompt, told: Reply, broken: str) -> list[Rest]:
    """The exact ways to ask for the rest, best first. `broken` is the replica that failed."""
    continues = call.model.capabilities.continues or call.request.dialect == "completions"
    if not (continues and can_resume(call.request)):
        return []
    answer = parse_message(told.messages()[0])
    if answer.thought or answer.calls:
        return []
    renderers, broken_url = fleet.renderers(call.request.model), fleet.replicas[broken].server_url
    renderers.sort(key=lambda renderer: (renderer.url == broken_url, random.random()))
    for renderer in renderers[:_MAX_ASKED]:
        with suppress(NotRendered, httpx.RequestError):
            return await _exact_rests(replace(renderer, timeout_s=_TIMEOUT_S), call, prompt, answer.text)
    return []


async def _exact_rests(renderer: Renderer, call: Call, prompt: Prompt, text: str) -> list[Rest]:
    """Those whose prompt is the first one's tokens and then exactly the text. Only the template knows."""
    request, rests = call.request, []
    sent, limit = _prompt_fields(call, prompt), request.max_output_tokens
    ids = await renderer.tokenize(**sent)
    lead = max(0, len(ids) - _LEAD_TOKENS)
    # Templates trim white space at the end, and tokenizers join it otherwise than before a word.
    for begun in dict.fromkeys((text.rstrip(), text)):
        if not (changes := _ending_with(sent, begun)):
            break
        longer = await renderer.tokenize(**{**sent, **changes})
        before, after = await asyncio.gather(renderer.text(ids[lead:]), renderer.text(longer[lead:]))
        tokens = len(longer) - len(ids)
        if longer[: len(ids)] != ids or after != before + begun or (limit and tokens >= limit):
            continue
        if limit:
            changes |= {"max_tokens": limit - tokens, "max_completion_tokens": None}
        if least := count_in(request, "min_tokens"):
            changes["min_tokens"] = max(0, least - tokens)
        rests.append(Rest(changes, tokens, text[len(begun) :]))
    return rests


def _prompt_fields(call: Call, prompt: Prompt) -> dict[str, Any]:
    """What the prompt was made from."""
    request = call.request
    if request.dialect == "completions":
        return present({name: request.fields.get(name) for name in ("prompt", "add_special_tokens")})
    ending, _ = ending_fields(request, prompt, call.model.capabilities, "")
    asked = {name: request.fields.get(name) for name in CONTINUED}
    return present(request.rendered | asked | prompt.changed_fields | ending)


def _ending_with(sent: Mapping[str, Any], begun: str) -> dict[str, Any] | None:
    if "prompt" in sent:
        return {"prompt": msgspec.json.decode(sent["prompt"]) + begun}
    if sent.get("continue_final_message") != msgspec.Raw(b"true"):
        return {"messages": [*sent["messages"], said("assistant", begun)], **CONTINUED}
    # The client began the answer itself.
    *earlier, raw = sent["messages"]
    last = msgspec.json.decode(raw)
    if not isinstance(last.get("content"), str):
        return None
    return {"messages": [*earlier, last | {"content": last["content"] + begun}]}
