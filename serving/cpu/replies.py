"""A call's steps as OpenAI's response bodies and stream chunks. No I/O."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from typing import Any

from serving.cpu.choice import Step
from serving.cpu.schema import ChatRequest, Generation, StreamOptions
from serving.cpu.text import TextUntil
from serving.cpu.tool_calls import OPEN_TAG, parse_tool_calls

Json = dict[str, Any]


class Reply(ABC):
    id_prefix: str
    body_object: str
    chunk_object: str

    def __init__(self, request: Generation, model_name: str, prompt_tokens: int) -> None:
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex[:16]}",
            "created": int(time.time()),
            "model": model_name,
        }
        self._options = request.stream_options or StreamOptions()
        self._choices_per_prompt = request.n or 1
        self._prompt_tokens = prompt_tokens
        self._latest: dict[int, Step] = {}

    def body(self, steps: list[Step]) -> Json:
        texts: defaultdict[int, str] = defaultdict(str)
        for step in steps:
            self._latest[step.index] = step
            texts[step.index] += step.text
        choices = [_choice(step) | self._whole(step, texts[i]) for i, step in sorted(self._latest.items())]
        return self._head | {"object": self.body_object, "choices": choices, "usage": self._total_usage()}

    def chunks(self, step: Step) -> list[Json]:
        chunks = []
        if step.index not in self._latest and (opening := self._opening()):
            usage = _usage(self._prompt_tokens, 0, step.cached_tokens)
            chunks.append(self._chunk({"index": step.index, "finish_reason": None} | opening, usage))
        self._latest[step.index] = step
        usage = _usage(self._prompt_tokens, step.output_tokens)
        return [*chunks, self._chunk(_choice(step) | self._piece(step), usage)]

    def closing_chunks(self) -> list[Json]:
        if not self._options.include_usage:
            return []
        return [self._head | {"object": self.chunk_object, "choices": [], "usage": self._total_usage()}]

    def _chunk(self, choice: Json, usage: Json) -> Json:
        chunk = self._head | {"object": self.chunk_object, "choices": [choice]}
        wanted = self._options.include_usage and self._options.continuous_usage_stats
        return chunk | {"usage": usage} if wanted else chunk

    def _total_usage(self) -> Json:
        steps = self._latest.values()
        # A prompt counts once, however many choices it has, and later choices reuse the first one's prefill.
        cached_tokens = sum(
            step.cached_tokens for step in steps if step.index % self._choices_per_prompt == 0
        )
        return _usage(self._prompt_tokens, sum(step.output_tokens for step in steps), cached_tokens)

    def _opening(self) -> Json | None:
        return None

    @abstractmethod
    def _piece(self, step: Step) -> Json:
        """A streamed choice's own fields."""

    @abstractmethod
    def _whole(self, last: Step, text: str) -> Json:
        """A finished choice's own fields."""


class CompletionReply(Reply):
    id_prefix = "cmpl"
    body_object = chunk_object = "text_completion"

    def _piece(self, step: Step) -> Json:
        return {"text": step.text}

    def _whole(self, last: Step, text: str) -> Json:
        return {"text": text}


class ChatReply(Reply):
    id_prefix, body_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, request: ChatRequest, model_name: str, prompt_tokens: int) -> None:
        super().__init__(request, model_name, prompt_tokens)
        tags = [OPEN_TAG] if request.tools and request.tool_choice != "none" else []
        self._contents: defaultdict[int, TextUntil] = defaultdict(lambda: TextUntil(tags))
        self._max_calls = 1 if request.parallel_tool_calls is False else None

    def _opening(self) -> Json:
        return {"delta": {"role": "assistant", "content": ""}, "logprobs": None}

    def _piece(self, step: Step) -> Json:
        content, calls = self._split(step, step.text)
        delta: Json = {"content": content}
        if calls:
            delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(calls)]
        return {"delta": delta, "finish_reason": _finish_reason(step, calls)}

    def _whole(self, last: Step, text: str) -> Json:
        content, calls = self._split(last, text)
        message: Json = {"role": "assistant", "content": content}
        if calls:
            message |= {"content": content or None, "tool_calls": calls}
        return {"message": message, "finish_reason": _finish_reason(last, calls)}

    def _split(self, step: Step, text: str) -> tuple[str, list[Json]]:
        """Tool calls are held until the choice ends, and what does not parse then is given back as text."""
        reader = self._contents[step.index]
        content = reader.feed(text)
        if step.finish_reason is None:
            return content, []
        calls = parse_tool_calls(reader.held)[: self._max_calls]
        return (content, calls) if calls else (content + reader.held, [])


def _finish_reason(step: Step, calls: list[Json]) -> str | None:
    return "tool_calls" if calls and step.finish_reason == "stop" else step.finish_reason


def _choice(step: Step) -> Json:
    choice: Json = {"index": step.index, "logprobs": None, "finish_reason": step.finish_reason}
    return choice | {"stop_reason": step.stop_reason} if step.finish_reason else choice


def _usage(prompt_tokens: int, output_tokens: int, cached_tokens: int | None = None) -> Json:
    usage: Json = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": output_tokens,
        "total_tokens": prompt_tokens + output_tokens,
    }
    if cached_tokens is not None:
        usage["prompt_tokens_details"] = {"cached_tokens": cached_tokens}
    return usage
