"""A reply as vLLM sends it, whole or streamed. Each word counts as one token."""

import re
import uuid


def _words(text):
    return re.findall(r" [^ ]*|[^ ]+", text or "")


def _pieces(message):
    """The deltas that a stream of this message is made of."""
    yield from ({"reasoning": word} for word in _words(message.get("reasoning")))
    yield from ({"content": word} for word in _words(message.get("content")))
    for index, call in enumerate(message.get("tool_calls") or []):
        function, call_id = call["function"], call.get("id") or f"chatcmpl-tool-{uuid.uuid4().hex[:16]}"
        opening = {"id": call_id, "type": "function", "function": {"name": function["name"]}}
        yield {"tool_calls": [{"index": index, **opening}]}
        for word in _words(function["arguments"]):
            yield {"tool_calls": [{"index": index, "function": {"arguments": word}}]}


def _message(pieces):
    message = {"role": "assistant", "content": None}
    for piece in pieces:
        [(name, value)] = piece.items()
        if name != "tool_calls":
            message[name] = (message.get(name) or "") + value
        elif "id" in (call := value[0]):
            function = call["function"] | {"arguments": ""}
            message.setdefault(name, []).append({"id": call["id"], "type": "function", "function": function})
        else:
            message[name][-1]["function"]["arguments"] += call["function"]["arguments"]
    return message


class Answer:
    def __init__(self, call, reply, max_tokens, reports_cached):
        self.call, self.reports_cached = call, reports_cached
        self.chat, self.n = "messages" in call.body, call.body.get("n") or 1
        self.frame = {"id": f"cmpl-{uuid.uuid4().hex}", "created": 0, "model": call.body.get("model")}
        message = {"content": reply} if isinstance(reply, str) else reply
        pieces = list(_pieces(message)) or [{"content": ""}]
        if call.body.get("ignore_eos"):
            pieces += [{"content": " more"}] * max_tokens
        self.pieces = pieces[:max_tokens]
        ended = "tool_calls" if message.get("tool_calls") else "stop"
        self.why = "length" if len(pieces) >= max_tokens else ended

    def _usage(self, output_tokens, details=True):
        call = self.call
        usage = {
            "prompt_tokens": call.prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": call.prompt_tokens + output_tokens,
        }
        cache = {"cached_tokens": call.cached_tokens, "created_cache_tokens": call.created_cache_tokens}
        return usage | {"prompt_tokens_details": cache} if details and self.reports_cached else usage

    def whole(self):
        message = _message(self.pieces)
        output = {"message": message} if self.chat else {"text": message["content"]}
        return self.frame | {
            "object": "chat.completion" if self.chat else "text_completion",
            "choices": [{"index": index, **output, "finish_reason": self.why} for index in range(self.n)],
            "usage": self._usage(len(self.pieces) * self.n),
        }

    def chunks(self):
        options = self.call.body.get("stream_options") or {}
        running_usage = options.get("include_usage") and options.get("continuous_usage_stats")
        frame = self.frame | {"object": "chat.completion.chunk" if self.chat else "text_completion"}
        outputs = [{"delta": piece} if self.chat else {"text": piece["content"]} for piece in self.pieces]
        opening = [(0, {"delta": {"role": "assistant", "content": ""}})] if self.chat else []
        # vLLM 0.32 gives the cache's figures only in a stream's last chunk.
        early = self.reports_cached != "at the end"
        for count, output in [*opening, *enumerate(outputs, 1)]:
            for index in range(self.n):
                why = self.why if count == len(outputs) else None
                chunk = frame | {"choices": [{"index": index, **output, "finish_reason": why}]}
                usage = self._usage(count, details=early and not count)
                yield chunk | {"usage": usage} if running_usage else chunk
        if options.get("include_usage"):
            yield frame | {"choices": [], "usage": self._usage(len(outputs) * self.n)}
