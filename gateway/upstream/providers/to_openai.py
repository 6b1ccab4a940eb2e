"""A chat request with only what OpenAI's API takes."""

import hashlib
from collections.abc import Iterator

import msgspec

from gateway.prompt.repair.inline import joined
from gateway.protocol.chat import Json, present, text_part
from gateway.protocol.message import as_parts
from gateway.upstream.providers.job import (
    REASONING,
    Job,
    an_object,
    image_of,
    mark_places,
    non_empty,
    reasoning_of,
    text_of,
)

# They go as they came. Spoken answers are not among them, since the next call could not name one.
FIELDS = (
    "frequency_penalty",
    "function_call",
    "functions",
    "logit_bias",
    "logprobs",
    "metadata",
    "moderation",
    "n",
    "parallel_tool_calls",
    "prediction",
    "presence_penalty",
    "prompt_cache_options",
    "prompt_cache_retention",
    "reasoning_effort",
    "response_format",
    "safety_identifier",
    "seed",
    "service_tier",
    "stop",
    "store",
    "temperature",
    "tool_choice",
    "top_logprobs",
    "top_p",
    "user",
    "verbosity",
    "web_search_options",
)
_MAX_CALL_ID_CHARS = 40
_MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}


def to_openai(job: Job) -> Json:
    options = job.options(FIELDS)
    body: Json = {"model": job.hosting.model or job.name, "messages": list(_messages(job))}
    _close(body["messages"], job)
    if tools := options.pop("tools", None):
        body["tools"] = [{"type": "function", "function": function} for function in job.functions(tools)]
    # Reasoning models refuse `max_tokens`.
    if limit := job.output_limit(options):
        body["max_completion_tokens"] = limit
    switch = job.thinking_switch(options)
    if switch is False and "reasoning_effort" not in job.hosting.ignore_fields:
        options["reasoning_effort"] = "none"
    # Only an effort turns thinking on here, and a model that cannot think refuses one.
    elif switch is not None and "reasoning_effort" not in options:
        job.ignored.add("thinking")
    if job.stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return job.passed(options, FIELDS) | body | {"prompt_cache_key": job.cache_key}


def _messages(job: Job) -> Iterator[Json]:
    """Fields that only SDKs and other engines write, such as `parsed`, are left behind."""
    media: list[Json] = []
    for raw in job.messages:
        message = msgspec.json.decode(raw)
        role, content = message["role"], message.get("content")
        if media and role != "tool":
            yield {"role": "user", "content": media}
            media = []
        # Like a file's id, it names something in the operator's account, whichever tenant put it there.
        if message.get("audio"):
            raise job.refusal("messages[].audio")
        if isinstance(content, list):
            content = [_part(part, job) for part in content if part["type"] != "thinking"]
            if role == "tool":
                # A result holds only text, so its media follows the round.
                media += [part for part in content if part["type"] != "text"]
                content = [part for part in content if part["type"] == "text"]
            elif role != "user" and any(part["type"] != "text" for part in content):
                raise job.refusal("messages[].content", f"A {role} message can hold only text.")
        yield {"role": role, "content": content or ""} | _other_fields(message) | _reasoning(message, job)
    if media:
        yield {"role": "user", "content": media}


def _reasoning(message: Json, job: Job) -> Json:
    """OpenAI takes none back. Other servers do, each under one of two names."""
    if not (text := reasoning_of(message)):
        return {}
    names = [name for name in ("reasoning", "reasoning_content") if name in job.hosting.pass_fields]
    if not names:
        job.ignored.add(REASONING)
    return dict.fromkeys(names, text)


def _other_fields(message: Json) -> Json:
    if message["role"] == "tool":
        return {"tool_call_id": _call_id(message.get("tool_call_id"))}
    fields = {"name": message.get("name")}
    if message["role"] == "assistant":
        fields["refusal"] = message.get("refusal")
        fields["function_call"] = (function := message.get("function_call")) and _function(function)
        fields["tool_calls"] = [
            {"id": _call_id(call.get("id")), "type": "function", "function": _function(call["function"])}
            for call in message.get("tool_calls") or ()
        ]
    return non_empty(fields)


def _function(function: Json) -> Json:
    arguments = function.get("arguments") or "{}"
    spelled = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
    return {"name": function["name"], "arguments": spelled}


def _call_id(given: str | None) -> str:
    """Another engine's may be too long."""
    if given and len(given) <= _MAX_CALL_ID_CHARS:
        return given
    return "call_" + hashlib.sha256((given or "").encode()).hexdigest()[:24]


def _part(part: Json, job: Job) -> Json:
    kind = part["type"]
    if (text := text_of(part)) is not None:
        return text_part(text)
    if kind == "image_url":
        image = image_of(part, "messages[].content")
        return {"type": kind, kind: {name: image[name] for name in ("url", "detail") if image.get(name)}}
    if kind not in ("file", "input_audio"):
        raise job.refusal(f"messages[].content[].{kind}")
    value = an_object(part.get(kind), f"messages[].content[].{kind}")
    if value.get("file_id"):
        raise job.refusal("messages[].content[].file.file_id", "Send the file as `file_data`.")
    return {"type": kind, kind: present(value)}


def _close(messages: list[Json], job: Job) -> None:
    """Mark what lasts, and put the note after it."""
    roles = [message["role"] for message in messages]
    if job.hosting.marks_cache:
        head = next((index for index, role in enumerate(roles) if role not in ("system", "developer")), 0)
        for index in {*mark_places(roles), *([head - 1] if head else [])}:
            if (content := messages[index]["content"]) and roles[index] != "function":
                *parts, last = as_parts(content)
                messages[index]["content"] = [*parts, last | _MARK]
    if job.note:
        last = next(message for message in reversed(messages) if message["role"] != "assistant")
        last["content"] = joined([last["content"], job.note])
