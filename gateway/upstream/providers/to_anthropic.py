"""A chat request as one for Anthropic's Messages API."""

from gateway.protocol.chat import Json
from gateway.protocol.errors import invalid
from gateway.protocol.message import role_of
from gateway.upstream.providers.anthropic_messages import AnthropicMessages
from gateway.upstream.providers.job import Job, an_object, mark_places, non_empty

_DEFAULT_OUTPUT_TOKENS = 16_384
_SAMPLING = ("temperature", "top_p", "top_k")
# From this version on, every model refuses those.
_NO_SAMPLING_VERSION = "2026-10-21"
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_EFFORTS = {"minimal": "low"} | {name: name for name in ("low", "medium", "high", "xhigh", "max")}
_TIERS = {"auto": "auto", "default": "standard_only", "flex": "standard_only"}


def to_anthropic(job: Job) -> tuple[Json, str]:
    """Also a hash of all that the provider will read, for the signatures of its thinking."""
    known = _SAMPLING if job.hosting.api_version < _NO_SAMPLING_VERSION else ()
    options = job.options(known)
    tools = [_tool(function) for function in job.functions(options.pop("tools", []))]
    prompt = AnthropicMessages(job, tools)
    roles = [message["role"] for message in prompt.messages]
    if "user" not in roles or (roles[-1] != "user" and role_of(job.messages[-1]) != "assistant"):
        raise invalid("messages", f"`{job.name}` needs a last user message that is not empty.")
    if job.hosting.marks_cache:
        head = (prompt.system or tools)[-1:]
        for block in (*head, *(prompt.messages[index]["content"][-1] for index in mark_places(roles))):
            block["cache_control"] = {"type": "ephemeral", "ttl": job.hosting.cache_ttl}
    if job.note:
        prompt.add_note(job.note)
    if roles[-1] == "assistant":
        # That is how a last assistant message is always taken.
        options.pop("continue_final_message", None)
        options.pop("add_generation_prompt", None)
    # The provider does not keep a call unless its account says so.
    if options.get("store") is False:
        del options["store"]
    stop, user = options.pop("stop", None), options.pop("user", None)
    user = options.pop("safety_identifier", user)
    body = {
        "model": job.hosting.model or job.name,
        "max_tokens": job.output_limit(options) or min(_DEFAULT_OUTPUT_TOKENS, job.reserve_tokens),
        "system": prompt.system,
        "messages": prompt.messages,
        "tools": tools,
        "tool_choice": _tool_choice(options, job),
        "thinking": _thinking(options, job),
        "output_config": _output_config(options, job),
        "stop_sequences": [stop] if stop and isinstance(stop, str) else stop,
        "metadata": user and {"user_id": user},
        "service_tier": _chosen(options, "service_tier", _TIERS, job),
        "stream": job.stream,
    }
    return job.passed(options, known) | non_empty(body), prompt.prefix


def _chosen(options: Json, name: str, words: dict[str, str], job: Job) -> str | None:
    if (value := options.pop(name, None)) is not None and value not in tuple(words):
        raise job.refusal(name, f"It takes only {', '.join(words)}.")
    return words.get(value)


def _tool(function: Json) -> Json:
    schema = an_object(function.pop("parameters", {}), "tools[].function.parameters")
    if not function.get("strict"):
        function.pop("strict", None)
    return function | {"input_schema": schema if "type" in schema else {"type": "object", **schema}}


def _tool_choice(options: Json, job: Job) -> Json | None:
    choice: Json
    if isinstance(given := options.get("tool_choice"), dict):
        if given.get("type") != "function":
            raise job.refusal("tool_choice", "Of objects, it takes only one that names a function.")
        function = an_object(options.pop("tool_choice").get("function"), "tool_choice.function")
        choice = {"type": "tool", "name": function.get("name")}
    else:
        choice = {"type": _chosen(options, "tool_choice", _CHOICES, job) or "auto"}
    if options.pop("parallel_tool_calls", True) is False and choice["type"] != "none":
        choice["disable_parallel_tool_use"] = True
    return None if choice == {"type": "auto"} else choice


def _thinking(options: Json, job: Job) -> Json | None:
    switch, budget_tokens = job.thinking_switch(options), options.pop("thinking_token_budget", None)
    if options.get("reasoning_effort") == "none":
        del options["reasoning_effort"]
        switch = False
    if "thinking" in options:
        return an_object(options.pop("thinking"), "thinking")
    if switch is False:
        return {"type": "disabled"}
    if budget_tokens:
        return {"type": "enabled", "budget_tokens": budget_tokens}
    return {"type": "adaptive"} if switch or "reasoning_effort" in options else None


def _output_config(options: Json, job: Job) -> Json:
    effort = _chosen(options, "reasoning_effort", _EFFORTS, job)
    return non_empty({"effort": effort, "format": _format(options, job)})


def _format(options: Json, job: Job) -> Json:
    wanted = an_object(options.pop("response_format", {"type": "text"}), "response_format")
    if wanted.get("type") == "text":
        return {}
    if wanted.get("type") != "json_schema":
        raise job.refusal("response_format", "It takes only `json_schema` and `text`.")
    named = an_object(wanted.get("json_schema"), "response_format.json_schema")
    schema = an_object(named.get("schema"), "response_format.json_schema.schema")
    return {"type": "json_schema", "schema": non_empty({"description": named.get("description")}) | schema}
