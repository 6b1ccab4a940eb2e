"""Join the streams of several engines into one answer, with one id and one usage."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import msgspec

from gateway.protocol.chat import Json
from gateway.protocol.chunk import BAD_USAGE, Choice, Delta, Parsed
from gateway.protocol.errors import ApiError
from gateway.protocol.reply import Reply

_FRAME = ("id", "object", "created", "model")


class Rest(NamedTuple):
    """How to ask for the rest of an answer."""

    changes: Mapping[str, Any]
    # Of the answer's start, which is now part of the prompt.
    begun_tokens: int
    # White space that the client has and the prompt lacks, so that the model must say it again.
    repeated: str


class Diverged(Exception):
    """The model did not say that white space again. The client has seen nothing of this stream."""


def not_resumed() -> ApiError:
    message = "The call failed: the engine broke off, and no other could go on with its answer."
    return ApiError(502, message, code="replica_failed")


class Splice:
    def __init__(self, broken: Reply, first_chunk: bytes) -> None:
        # The answer as the client has it.
        self.told = deepcopy(broken)
        self._frame = {name: v for name, v in msgspec.json.decode(first_chunk).items() if name in _FRAME}
        self._is_chat = broken.prompt_field == "messages"
        self._begun_tokens, self._repeated = 0, ""

    def begin(self, rest: Rest, reply: Reply) -> None:
        """The next chunks are this reply's."""
        self._begun_tokens, self._repeated = rest.begun_tokens, rest.repeated
        reply.id, reply.begun_tokens, self.told.output_tokens = self.told.id, rest.begun_tokens, None

    def joined(self, chunks: list[Parsed]) -> list[Parsed]:
        joined = []
        for chunk, data in chunks:
            fields = msgspec.json.decode(data)
            if chunk.choices and not self._keep_new(chunk.choices[0], fields["choices"][0]):
                continue
            if chunk.usage and chunk.usage is not BAD_USAGE:
                _count_as_output(fields["usage"], self._begun_tokens)
            joined.append(self._tell(fields))
        return joined

    def finish(self, reason: str) -> Parsed:
        nothing: Json = {"delta": {}} if self._is_chat else {"text": ""}
        return self._tell({"choices": [{"index": 0, **nothing, "finish_reason": reason}]})

    def totals(self, usage: Json) -> Parsed:
        return self._tell({"choices": [], "usage": usage})

    def _tell(self, fields: Json) -> Parsed:
        return self.told.add(msgspec.json.encode(fields | self._frame))

    def _keep_new(self, choice: Choice, fields: Json) -> bool:
        """Take out of `fields` what the client already has. False if nothing is left."""
        delta, repeated = choice.delta or Delta(choice.text), self._repeated
        if delta.reasoning or delta.reasoning_content:
            raise not_resumed()
        text = delta.content or ""
        if text[: len(repeated)] != repeated[: len(text)]:
            raise Diverged
        # Tool parsers drop white space before a call.
        self._repeated, text = "" if delta.tool_calls else repeated[len(text) :], text[len(repeated) :]
        if self._repeated and choice.finish_reason == "stop":
            raise Diverged
        said, name = (fields["delta"], "content") if choice.delta else (fields, "text")
        said.pop("role", None)
        if delta.content:
            said[name] = text
        return bool(text or delta.tool_calls or choice.finish_reason)


def _count_as_output(usage: Json, begun_tokens: int) -> None:
    usage["prompt_tokens"] = prompt_tokens = usage["prompt_tokens"] - begun_tokens
    usage["completion_tokens"] = (usage.get("completion_tokens") or 0) + begun_tokens
    details = usage.get("prompt_tokens_details") or {}
    if cached_tokens := min(details.get("cached_tokens") or 0, prompt_tokens):
        details["cached_tokens"] = cached_tokens
    if written_tokens := details.get("created_cache_tokens"):
        details["created_cache_tokens"] = min(written_tokens, prompt_tokens - cached_tokens)
