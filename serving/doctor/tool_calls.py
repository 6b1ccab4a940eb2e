"""Whether a replica's model calls a tool, and its parser reads the call."""

import re
import secrets
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from gateway.protocol.chunk import error_in
from gateway.protocol.errors import ApiError, ReplicaFailed, from_engine
from gateway.protocol.message import WireMessage, parse_message
from gateway.protocol.reply import Reply
from gateway.protocol.request import PATHS
from gateway.protocol.sse import DONE, EventParser
from gateway.protocol.text_only import call_pattern
from gateway.upstream.model import ASSUMED_CONTEXT_TOKENS
from gateway.upstream.replicas.capabilities import probe_capabilities
from gateway.upstream.replicas.health import ModelCard
from gateway.upstream.replicas.rendering import TOOL_NAME, NotRendered, Renderer, said, tool
from serving.doctor.findings import Finding
from serving.families import parsers_for_markup

_QUESTION = [said("user", f'Call the {TOOL_NAME} tool with the query "Lisbon". Do nothing else.')]
# A model that cannot be told not to think needs room for that.
_MAX_TOKENS = 1024
_END_OF_THOUGHT = "</think>"
_NO_MARKUP = "--tool-call-parser NAME, as the model's card says"


class Trial(NamedTuple):
    manner: str
    # As the parser gave it.
    message: WireMessage
    # As the model wrote it, where the replica tells that.
    written: str
    was_cut_off: bool

    @property
    def is_read(self) -> bool:
        """A call of a tool that was not offered is the model's mistake, and shows that the parser works."""
        functions = [call.function for call in self.message.calls]
        return any(re.fullmatch(r"[\w.-]+", f.name) and isinstance(f.parsed(), dict) for f in functions)

    @property
    def shows_a_call(self) -> bool:
        # A model may well think aloud about a call that it then does not make.
        answer = self.written.rpartition(_END_OF_THOUGHT)[2]
        markup = call_pattern([TOOL_NAME]).search(answer)
        return bool(self.message.calls or (markup and TOOL_NAME in answer[markup.start() :]))


class _Choice(msgspec.Struct):
    token_ids: list[int] | None = None


class _Tokens(msgspec.Struct):
    choices: list[_Choice] = []


async def check_tool_call(renderer: Renderer, card: ModelCard) -> list[Finding]:
    """One call whole and one streamed, as a parser has separate code for each. Raises httpx's errors."""
    if not await _may_show_tools(renderer):
        return [Finding("tools", "skipped", "The template shows the model no tools, so no call was tried.")]
    max_tokens = min(_MAX_TOKENS, (card.max_model_len or ASSUMED_CONTEXT_TOKENS) // 2)
    fields: dict[str, Any] = {"temperature": 0, "max_tokens": max_tokens}
    if card.is_vllms:
        fields |= (await probe_capabilities(renderer)).thinking_fields(False)
    if card.owned_by == "vllm":
        fields |= {"return_token_ids": True, "cache_salt": secrets.token_hex(16)}
    try:
        return judge_trials([await _try(renderer, fields, stream) for stream in (False, True)])
    except ApiError as error:
        fix = f"If clients use tools, start the engine with --enable-auto-tool-choice {_NO_MARKUP}."
        return [Finding("tools", "warning", f"It refuses a call with tools: {error.message[:200]}", fix)]
    except ReplicaFailed as failure:
        message = f"On a call with tools it {failure}."
        return [Finding("tools", "fault", message, f"See the engine's log, and check {_NO_MARKUP}.")]


def judge_trials(trials: list[Trial]) -> list[Finding]:
    findings = [_judge_calls(trials)]
    if any(_END_OF_THOUGHT in trial.message.text for trial in trials):
        fix = "Start the engine with --reasoning-parser NAME, as the model's card says."
        findings.append(Finding("reasoning", "warning", "The model's reasoning is left in its answer.", fix))
    return findings


def _judge_calls(trials: list[Trial]) -> Finding:
    unread = [trial for trial in trials if not trial.is_read]
    if not unread:
        return Finding("tools", "ok", "The model called a tool and the call was read, whole and streamed.")
    finished = [trial for trial in unread if not trial.was_cut_off]
    lost = [trial for trial in finished if trial.shows_a_call]
    # A parser that waits for the end of a call which it cannot read gives nothing at all.
    lost = lost or [t for t in finished if not (t.written or t.message.text or t.message.thought)]
    if not lost:
        what = "did not call the tool" if finished else "ran out of tokens before any call"
        return Finding("tools", "skipped", f"The model {what}, so its parser was not tested.")
    outcomes = " and ".join(f"{trial.manner} as {_outcome(trial.message)}" for trial in lost)
    if any(call_pattern([TOOL_NAME]).search(trial.message.thought) for trial in lost):
        fix = "Start the engine with the --reasoning-parser that the model's card names, or with none."
    else:
        name = parsers_for_markup(lost[0].written).tool
        fix = f"Start the engine with {f'--tool-call-parser {name}' if name else _NO_MARKUP}."
        fix += " If it has that already, the model writes its calls wrongly."
    return Finding("tools", "fault", f"The parser does not read the model's call: it came {outcomes}.", fix)


def _outcome(message: WireMessage) -> str:
    if message.calls:
        return "a broken call"
    return "text" if message.text.strip() else "reasoning" if message.thought else "an empty answer"


async def _may_show_tools(renderer: Renderer) -> bool:
    try:
        without = await renderer.ids(_QUESTION)
    except NotRendered:
        return True
    with suppress(NotRendered):
        return await renderer.ids(_QUESTION, tools=[tool()]) != without
    return False


async def _try(renderer: Renderer, fields: dict[str, Any], stream: bool) -> Trial:
    body = {"model": renderer.model, "messages": _QUESTION, "tools": [tool()], "stream": stream, **fields}
    response = await renderer.http.post(renderer.url + PATHS["chat"], json=body)
    if not response.is_success:
        raise from_engine(response.status_code, error_in(response.content), "messages")
    reply, ids = Reply("messages"), list[int]()
    for data in EventParser().feed(response.content) if stream else [response.content]:
        if data != DONE and reply.add(data)[0].choices:
            ids += msgspec.json.decode(data, type=_Tokens).choices[0].token_ids or ()
    if not reply.has_output:
        raise ReplicaFailed("sent no answer")
    message = parse_message(reply.messages()[0])
    written = message.text
    with suppress(NotRendered):
        written = await renderer.text(ids) if ids else written
    return Trial("streamed" if stream else "whole", message, written, reply.finish_reason == "length")
