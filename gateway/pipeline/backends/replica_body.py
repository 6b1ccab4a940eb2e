"""What the gateway adds to the request that a replica is sent."""

from typing import Any

from msgspec import Raw, Struct

from gateway.prompt.capabilities import Capabilities
from gateway.prompt.composer import Prompt
from gateway.prompt.fitting import CONTINUE
from gateway.protocol.chat import for_template
from gateway.protocol.message import role_of
from gateway.protocol.reading import read, read_optional
from gateway.protocol.request import Request
from gateway.upstream.replicas.health import Replica

CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}


class _Tool(Struct):
    function: dict[str, Raw]


def ending_fields(
    request: Request, prompt: Prompt, capabilities: Capabilities, opening: str
) -> tuple[dict[str, Any], list[str]]:
    """For a prompt that ends with a message from the assistant: its fields, and what is then ignored."""
    messages = prompt.messages or request.messages
    if opening:
        begun = [*messages, {"role": "assistant", "content": opening}]
        if capabilities.continues:
            return {"messages": begun, **CONTINUED}, []
        return {"messages": [*begun, CONTINUE], **dict.fromkeys(CONTINUED)}, []
    if not (request.translated and messages and role_of(messages[-1]) == "assistant"):
        return {}, []
    is_begun = request.fields.get("continue_final_message") == Raw(b"true")
    if capabilities.continues if is_begun else "answer_last" not in capabilities.refused:
        return {}, []
    return {"messages": [*messages, CONTINUE], **dict.fromkeys(CONTINUED)}, ["prefill"] if is_begun else []


def tool_fields(request: Request, prompt: Prompt, replica: Replica) -> dict[str, Any]:
    """The parser needs every tool that may be called, while the template is to write those of the front."""
    if request.callable_tools is None:
        return {}
    if not replica.is_vllm:
        return {"tools": request.callable_tools}
    front = read(prompt.tools or request.fields["tools"], list[_Tool], "tools")
    name = "chat_template_kwargs"
    arguments = read_optional(request.fields.get(name), dict[str, Raw], name) or {}
    written = [for_template({"function": tool.function}) for tool in front]
    return {"tools": request.callable_tools, name: arguments | {"tools": written}}


def usage_options(request: Request, capabilities: Capabilities, replica: Replica) -> tuple[str, ...]:
    """Running usage counts a stream that is stopped halfway. With a reasoning parser, though, vLLM then goes
    over the whole answer again for each chunk.
    """
    if not replica.is_vllm:
        return ()
    has_parser = capabilities.reasons if replica.counts_reasoning is None else replica.counts_reasoning
    if has_parser and request.dialect == "chat":
        return ("include_usage",)
    return "include_usage", "continuous_usage_stats"
