"""One Messages call."""

from collections.abc import Iterator
from functools import partial

import msgspec
from msgspec import Raw

from gateway.pipeline.translate.translator import SupportOf, Thinking, Translator
from gateway.prompt.capabilities import BUDGET_FIELD, Capabilities
from gateway.prompt.effort import spend
from gateway.protocol.answer import Block, BlockEvent, Tokens
from gateway.protocol.chat import HistoryWriter, Json
from gateway.protocol.errors import ApiError
from gateway.protocol.messages.blocks import write_system, write_turns
from gateway.protocol.messages.request import CLEAR_TOOL_USES, as_chat, offer_of, read_request
from gateway.protocol.messages.tools import can_load, read_tools
from gateway.protocol.reading import Fields
from gateway.protocol.request import SplitBody, split_fields
from gateway.protocol.tools import deferred_among
from gateway.tasks import in_thread_if_long

# Clients drop a thinking block that has no signature. Nothing checks it on the way back.
_SIGNATURE = "unsigned"
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


class MessagesTranslator(Translator):
    id_prefix = "msg_"
    cut_request = f"a `{CLEAR_TOOL_USES}` edit in `context_management`"

    async def chat_body(self, body: bytes, support_of: SupportOf) -> SplitBody:
        return await in_thread_if_long(partial(self._translate, body, support_of), len(body))

    def count(self, tokens: int) -> Json:
        return {"input_tokens": tokens}

    def fitted(
        self, chat: Fields, context_tokens: int, capabilities: Capabilities, provider: str | None
    ) -> Fields:
        if provider == "anthropic" and self._raw_thinking:
            self.ignored -= {"thinking.budget_tokens", "thinking.display"}
            chat = {**chat, "thinking": self._raw_thinking}
        budget_tokens = (self._options.thinking and self._options.thinking.budget_tokens) or 0
        if budget_tokens > 0 and capabilities.budgets:
            self.ignored.discard("thinking.budget_tokens")
            chat = {BUDGET_FIELD: Raw(b"%d" % min(budget_tokens, context_tokens)), **chat}
        return super().fitted(chat, context_tokens, capabilities, provider)

    def _translate(self, body: bytes, support_of: SupportOf) -> SplitBody:
        fields = split_fields(body)
        spend(len(body) - len(fields.get("messages", b"")))
        self._options = options = read_request(fields, self._counts_only)
        self._raw_thinking = fields["thinking"] if options.thinking else None
        # No template thinks only between tools. vLLM's own Messages route takes that for off too.
        is_on = options.thinking.type in ("enabled", "adaptive") if options.thinking else None
        self._thinking = Thinking(is_on, options.output_config.effort, "output_config.effort", "thinking")
        self.kept_tools = frozenset(name for edit in options.clearing for name in edit.exclude_tools or ())
        self._support = support_of(options.model)
        self._head = HistoryWriter(self._support, {})
        write_system(self._head, options.system)
        tools = read_tools(options.tools)
        deferred = deferred_among(tools, can_load(tools), self.ignored)
        state = self._write_history(write_turns, options.messages, 0, tools, deferred)
        offer = offer_of(state, options.tool_choice)
        return as_chat(fields, options, offer.callable, self._chat_messages(offer), self.ignored)

    async def _finish(self) -> Json:
        content = [_whole_block(block) for block in self._answer.blocks]
        return self._message(content, self._answer.tokens) | self._stop() | self._removal()

    def _opening(self) -> Iterator[Json]:
        # A total that is not yet split would be added to the cache's share by some clients.
        tokens = self._answer.tokens if self._answer.tokens.cached is not None else Tokens()
        removed = self.removed.as_fields() if self.removed else {}
        yield {"type": "message_start", "message": self._message([], tokens) | removed}

    def _block_events(self, step: BlockEvent) -> Iterator[Json]:
        block, place = step.block, {"index": step.block.index}
        # SDKs fail on input that is not the start of an object, so that waits for the block's end.
        is_held = block.kind == "call" and not _opens_object(block)
        if step.what == "open":
            yield {"type": "content_block_start", **place, "content_block": _empty_block(block)}
        elif step.what == "grow":
            if not is_held:
                yield _delta(block, step.text)
        else:
            if is_held:
                yield _delta(block, msgspec.json.encode(_whole_block(block)["input"]).decode())
            if block.kind == "reasoning":
                delta = {"type": "signature_delta", "signature": block.signature or _SIGNATURE}
                yield {"type": "content_block_delta", **place, "delta": delta}
            yield {"type": "content_block_stop", **place}

    def _closing(self, whole: Json) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop(), "usage": whole["usage"], **self._removal()}
        yield {"type": "message_stop"}

    def _failing(self, error: ApiError) -> Iterator[Json]:
        yield error.for_anthropic(self._request_id)

    def _message(self, content: list[Json], tokens: Tokens) -> Json:
        message = {
            "id": self.response_id,
            "type": "message",
            "role": "assistant",
            "model": self._options.model,
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": _usage(tokens),
        }
        if self._options.diagnostics and self._options.diagnostics.previous_message_id:
            return message | {"diagnostics": {"cache_miss_reason": {"type": "unavailable"}}}
        return message

    def _removal(self) -> Json:
        if not (removed := self.removed) or not removed.is_for_length:
            fields = removed.as_fields() if removed else {}
            return fields | (
                {"context_management": {"applied_edits": []}} if self._options.context_management else {}
            )
        edit = {
            "type": CLEAR_TOOL_USES,
            "cleared_tool_uses": removed.capped_results + removed.cleared_results + removed.dropped_results,
            "cleared_input_tokens": removed.tokens,
        }
        return {"context_management": {"applied_edits": [edit]}, **removed.as_fields()}

    def _stop(self) -> Json:
        answer, reason, sequence = self._answer, "end_turn", None
        if answer.finish_reason == "length":
            is_short = 0 < answer.tokens.output < (self._options.max_tokens or 0)
            reason = "model_context_window_exceeded" if is_short else "max_tokens"
        elif answer.finish_reason == "content_filter":
            reason = "refusal"
        # vLLM ends a call that `tool_choice` named with `stop`.
        elif answer.has_calls:
            reason = "tool_use"
        elif answer.stop_sequence in self._options.stop_sequences:
            reason, sequence = "stop_sequence", answer.stop_sequence
        return {"stop_reason": reason, "stop_sequence": sequence}


def _usage(tokens: Tokens) -> Json:
    """Three shares that add up to the whole prompt."""
    cached = min(tokens.cached or 0, tokens.input)
    written = min(tokens.written, tokens.input - cached)
    return {
        "input_tokens": tokens.input - cached - written,
        "cache_read_input_tokens": cached,
        "cache_creation_input_tokens": written,
        "output_tokens": tokens.output,
    }


def _opens_object(block: Block) -> bool:
    return next(filter(None, map(str.lstrip, block.pieces)), "").startswith("{")


def _delta(block: Block, text: str) -> Json:
    kind, name = _DELTAS[block.kind]
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: text}}


def _empty_block(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": ""}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": "", "signature": ""}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": {}}


def _whole_block(block: Block) -> Json:
    empty, text = _empty_block(block), block.text
    if block.kind == "text":
        return empty | {"text": text}
    if block.kind == "reasoning":
        return empty | {"thinking": text, "signature": block.signature or _SIGNATURE}
    if block.is_object:
        return empty | {"input": Raw(text)}
    # An empty input would pass for a call with every default.
    return empty | {"input": {"invalid_json": text}} if text.strip() else empty
