"""Stand-ins for hosted APIs. They take only what the SDK's types allow, and answer in the SDK's types.

A token is four characters of JSON. Each key has a cache of its own.
"""

import asyncio
import hashlib
import json
import re
from collections import defaultdict, deque
from itertools import accumulate, count

from aiohttp import web
from anthropic.types import Message, MessageCreateParams, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk, CompletionCreateParams
from pydantic import TypeAdapter

from tests.fakes.background import BackgroundServer
from tests.support.sdk_types import Mismatch, check

MIN_CACHED_TOKENS = 1024
LOOKBACK_BLOCKS = 20
_EVENT = TypeAdapter(RawMessageStreamEvent)


def require(condition, message):
    if not condition:
        raise Mismatch(message)


def _digest(*values):
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _prefixes(blocks, mark):
    """For each block, a hash of the prompt through it and that prompt's tokens."""
    bare = [{name: value for name, value in block.items() if name != mark} for block in blocks]
    hashes = list(accumulate(bare, _digest, initial=""))[1:]
    return hashes, list(accumulate(len(json.dumps(block)) // 4 for block in bare))


class Provider(BackgroundServer):
    """`answers` and `failures` are used up one a call. Without an answer it says "Done."

    An answer may have `text`, `calls` (each a name and arguments), `thinking`, `stop`, and `breaks`: an event
    to end the stream with halfway, or "hang". A failure is a status, an error and headers.
    """

    def __init__(self, context_tokens=100_000):
        super().__init__()
        self.context_tokens = context_tokens
        self.answers, self.failures = deque(), deque()
        self.bodies, self.headers, self.refusals, self.strays = [], [], [], []
        self.caches = defaultdict(dict)
        self.open_calls, self._ids = 0, count()

    def routes(self):
        return [web.post(self.path, self._call), web.route("*", "/{path:.*}", self._stray)]

    async def _stray(self, request):
        self.strays.append(request.path)
        raise web.HTTPNotFound

    async def _call(self, request):
        self.bodies.append(body := await request.json())
        self.headers.append({name.lower(): value for name, value in request.headers.items()})
        if self.failures:
            status, error, headers = self.failures.popleft()
            return web.json_response({"error": error}, status=status, headers=headers)
        try:
            usage, prefix = self.admit(body, self.headers[-1])
        except Mismatch as fault:
            self.refusals.append(str(fault))
            error = {"type": "invalid_request_error", "message": str(fault)}
            return web.json_response({"error": error}, status=400)
        answer = self.answers.popleft() if self.answers else {"text": "Done."}
        reply = self.reply(body, answer, usage, prefix)
        if not body.get("stream"):
            return web.json_response(reply)
        return await self._stream(
            request, self.events(body, reply), answer.get("breaks"), answer.get("after", 3)
        )

    async def _stream(self, request, events, breaks, after):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        self.open_calls += 1
        try:
            events = [*events[:after], *([breaks] if isinstance(breaks, dict) else [])] if breaks else events
            await response.write("".join(map(self.frame, events)).encode())
            if breaks == "hang":
                await asyncio.sleep(60)
        finally:
            self.open_calls -= 1
        return response

    def read_and_write(self, key, blocks, mark, marks):
        """Tokens in all, read and written, with a cache that keeps only what ends at a mark."""
        (hashes, tokens), cache = _prefixes(blocks, mark), self.caches[key]
        seen = (at for end in marks for at in range(max(0, end - LOOKBACK_BLOCKS), end + 1))
        read = max((cache.get(hashes[at], 0) for at in seen), default=0)
        kept = {hashes[end]: tokens[end] for end in marks if tokens[end] >= MIN_CACHED_TOKENS}
        cache |= kept
        return tokens[-1], read, max([read, *kept.values()]) - read


class FakeAnthropic(Provider):
    path, provider = "/v1/messages", "anthropic"

    def __init__(self, binds_thinking=False, **options):
        super().__init__(**options)
        self.binds_thinking = binds_thinking

    def admit(self, body, headers):
        sampling = ("temperature", "top_p", "top_k") if headers["anthropic-version"] < "2026-10-21" else ()
        check({name: value for name, value in body.items() if name not in sampling}, MessageCreateParams)
        blocks = [*body.get("tools", ()), *body.get("system", ())]
        asked, ids = [], set()
        for message in body["messages"]:
            content, kinds = message["content"], [block["type"] for block in message["content"]]
            require(content and message["role"] != "system", "messages: empty, or a system message")
            answered = [block.get("tool_use_id") for block in content[: kinds.count("tool_result")]]
            require(sorted(answered, key=str) == sorted(asked), "tool_use ids without tool_result blocks")
            asked = [block["id"] for block in content if block["type"] == "tool_use"]
            for name in asked:
                require(
                    re.fullmatch(r"[a-zA-Z0-9_-]+", name) and name not in ids, "tool_use.id: bad or repeated"
                )
                ids.add(name)
            if "thinking" in kinds:
                self._verify(content[0], _prefixes(blocks, "cache_control")[0][-1])
            blocks += [block | {"role": message["role"]} for block in content]
        require(all(b["text"].strip() for b in blocks if "text" in b), "text blocks must be non-empty")
        require("tools" in body or "tool_choice" not in body, "tool_choice needs tools")
        marks = [index for index, block in enumerate(blocks) if "cache_control" in block]
        require(len(marks) <= 4, "a maximum of 4 blocks with cache_control may be provided")
        hashes, tokens = _prefixes(blocks, "cache_control")
        limit = self.context_tokens
        require(tokens[-1] <= limit, f"prompt is too long: {tokens[-1]} tokens > {limit} maximum")
        require(
            tokens[-1] + body["max_tokens"] <= limit, "input length and `max_tokens` exceed context limit"
        )
        total, read, written = self.read_and_write(headers.get("x-api-key"), blocks, "cache_control", marks)
        usage = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written}
        return usage | {"input_tokens": total - read - written, "output_tokens": 7}, hashes[-1]

    def _verify(self, block, prefix):
        signed, _, bound = block["signature"].partition(":")
        require(signed == _digest(block["thinking"]), "Invalid `signature` in `thinking` block")
        require(bound == prefix or not self.binds_thinking, "The block is bound to a different conversation.")

    def reply(self, body, answer, usage, prefix):
        content = []
        if (thinking := answer.get("thinking")) is not None:
            content.append(
                {"type": "thinking", "thinking": thinking, "signature": f"{_digest(thinking)}:{prefix}"}
            )
        content += [{"type": "redacted_thinking", "data": answer["redacted"]}] if "redacted" in answer else []
        content += [{"type": "text", "text": answer["text"]}] if "text" in answer else []
        for name, arguments in answer.get("calls", ()):
            content.append(
                {"type": "tool_use", "id": f"toolu_{next(self._ids)}", "name": name, "input": arguments}
            )
        stop = answer.get("stop", "tool_use" if "calls" in answer else "end_turn")
        message = {
            "id": f"msg_{next(self._ids)}",
            "type": "message",
            "role": "assistant",
            "model": body["model"],
        }
        Message.model_validate(message := message | {"content": content, "stop_reason": stop, "usage": usage})
        return message

    def events(self, _, reply):
        opening = reply | {"content": [], "stop_reason": None, "usage": reply["usage"] | {"output_tokens": 1}}
        events = [{"type": "message_start", "message": opening}]
        for index, block in enumerate(reply["content"]):
            empty, deltas = _in_pieces(block)
            events.append({"type": "content_block_start", "index": index, "content_block": block | empty})
            events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"type": "content_block_stop", "index": index})
        ending = {"delta": {"stop_reason": reply["stop_reason"]}, "usage": {"output_tokens": 7}}
        events += [{"type": "message_delta", **ending}, {"type": "message_stop"}]
        for event in events:
            _EVENT.validate_python(event)
        return [*events[:-2], {"type": "ping"}, *events[-2:]]

    def frame(self, event):
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _halves(text):
    return [text[: len(text) // 2], text[len(text) // 2 :]]


def _in_pieces(block):
    if block["type"] == "text":
        return {"text": ""}, [{"type": "text_delta", "text": half} for half in _halves(block["text"])]
    if block["type"] == "tool_use":
        halves = _halves(json.dumps(block["input"]) if block["input"] else "")
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": half} for half in halves]
    if block["type"] == "thinking":
        deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(block["thinking"])]
        signature = {"type": "signature_delta", "signature": block["signature"]}
        return {"thinking": "", "signature": ""}, [*deltas, signature]
    return {}, []


class FakeOpenAI(Provider):
    """It caches every prefix of whole messages. With `breakpoints`, only to a mark or the prompt's end."""

    path, provider = "/v1/chat/completions", "openai"

    def __init__(self, breakpoints=False, **options):
        super().__init__(**options)
        self.breakpoints = breakpoints

    def admit(self, body, headers):
        check(body, CompletionCreateParams)
        require("max_tokens" not in body and body.get("n") != 1, "Unsupported parameter")
        require(body.get("stream") or "stream_options" not in body, "stream_options needs stream")
        require(
            body.get("tools") or not body.keys() & {"tools", "tool_choice", "parallel_tool_calls"}, "no tools"
        )
        blocks, asked, mark = list(body.get("tools", ())), [], "prompt_cache_breakpoint"
        for message in body["messages"]:
            if message["role"] == "tool":
                require(message["tool_call_id"] in asked, "a tool message must answer a call")
                asked.remove(message["tool_call_id"])
            else:
                require(not asked and message.get("tool_calls") != [], "tool_calls must have responses")
                asked = [call["id"] for call in message.get("tool_calls", ())]
                require(all(len(name) <= 40 for name in asked), "tool_calls[].id: string too long")
            content = message["content"]
            parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
            blocks += [message | {"content": None}, *parts]
        marks = [index for index, block in enumerate(blocks) if mark in block]
        require(self.breakpoints or not marks, f"Unknown parameter: {mark}")
        total = _prefixes(blocks, mark)[1][-1]
        require(
            total <= self.context_tokens,
            f"This model's maximum context length is {self.context_tokens} tokens",
        )
        marks = [*marks[-3:], len(blocks) - 1] if self.breakpoints else range(len(blocks))
        _, read, written = self.read_and_write(headers.get("authorization"), blocks, mark, marks)
        details = {"cached_tokens": read, "cache_write_tokens": written}
        usage = {"prompt_tokens": total, "completion_tokens": 7, "total_tokens": total + 7}
        return usage | {"prompt_tokens_details": details}, None

    def reply(self, body, answer, usage, _):
        message = {"role": "assistant", "content": answer.get("text"), "refusal": None, "annotations": []}
        for name, arguments in answer.get("calls", ()):
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"id": f"call_{next(self._ids)}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "tool_calls" if "calls" in answer else "stop",
        }
        reply = {"id": f"chatcmpl-{next(self._ids)}", "created": 1, "model": f"{body['model']}-2026-01-01"}
        ChatCompletion.model_validate(reply := reply | {"object": "chat.completion", "choices": [choice]})
        return reply | {"usage": usage}

    def events(self, body, reply):
        [choice], frame = reply["choices"], reply | {"object": "chat.completion.chunk", "usage": None}
        text, calls = choice["message"]["content"], choice["message"].get("tool_calls", ())
        deltas = [
            {"role": "assistant", "content": ""},
            *({"content": half} for half in _halves(text or "") if half),
        ]
        deltas += [{"tool_calls": [{"index": index, **call}]} for index, call in enumerate(calls)]
        choices = [
            *({"delta": delta} for delta in deltas),
            {"delta": {}, "finish_reason": choice["finish_reason"]},
        ]
        events = [frame | {"choices": [{"index": 0, **choice}]} for choice in choices]
        if body.get("stream_options", {}).get("include_usage"):
            events.append(frame | {"choices": [], "usage": reply["usage"]})
        for event in events:
            ChatCompletionChunk.model_validate(event)
        return [*events, "[DONE]"]

    def frame(self, event):
        return f"data: {event if isinstance(event, str) else json.dumps(event)}\n\n"


def hosting(provider, **settings):
    """The settings of a model on this stand-in."""
    given = {"provider": provider.provider, "base_url": provider.url, "context_tokens": 100_000}
    return given | {"model": "theirs", "api_key": "provider-key"} | settings
