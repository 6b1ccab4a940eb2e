"""The request body that a replica is sent."""

from typing import Any

from msgspec import Raw

from gateway.pipeline.backend import Wanted
from gateway.pipeline.call import Call
from gateway.prompt.fitting import CONTINUE
from gateway.protocol.message import role_of
from gateway.protocol.text_only import OPENING
from gateway.upstream.replicas.health import Replica

_CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}


def replica_body(call: Call, wanted: Wanted, replica: Replica) -> bytes:
    fields = {**call.builder.prompt.changed_fields, **_ending(call, OPENING if wanted == "text" else "")}
    if wanted != "as_asked":
        fields |= {"stream": None, "stream_options": None}
    if call.output_to_fit:
        # The answer's limit is then what the context leaves.
        fields |= {"max_tokens": None, "max_completion_tokens": None}
    if not replica.is_vllm and "cache_salt" not in call.as_sent.parameters:
        fields["cache_salt"] = None
    return call.request.upstream_body(fields, _usage_options(call, replica))


def _ending(call: Call, opening: str) -> dict[str, Any]:
    """The fields for a prompt that the gateway ends with a message from the assistant."""
    request, capabilities = call.request, call.model.capabilities
    messages = call.builder.prompt.messages or request.messages
    if opening:
        begun = [*messages, {"role": "assistant", "content": opening}]
        if capabilities.continues:
            return {"messages": begun, **_CONTINUED}
        return {"messages": [*begun, CONTINUE], **dict.fromkeys(_CONTINUED)}
    if not (request.translated and messages and role_of(messages[-1]) == "assistant"):
        return {}
    is_begun = request.fields.get("continue_final_message") == Raw(b"true")
    if capabilities.continues if is_begun else "answer_last" not in capabilities.refused:
        return {}
    if is_begun and call.client.translator:
        call.client.translator.ignored.add("prefill")
    return {"messages": [*messages, CONTINUE], **dict.fromkeys(_CONTINUED)}


def _usage_options(call: Call, replica: Replica) -> tuple[str, ...]:
    """Running usage counts a stream that is stopped halfway. With a reasoning parser, though, vLLM then goes
    over the whole answer again for each chunk.
    """
    if not replica.is_vllm:
        return ()
    has_parser = replica.counts_reasoning
    if has_parser is None:
        has_parser = call.model.capabilities.reasons
    if has_parser and call.request.dialect == "chat":
        return ("include_usage",)
    return "include_usage", "continuous_usage_stats"
