"""Whether another engine could take a request's generation over."""

from contextlib import suppress

import msgspec

from gateway.protocol.jsontext import NULL, decoder_of, respell
from gateway.protocol.request import Request

# With any value of these, the next token depends on the text so far, and not on where the prompt ended.
_STATELESS = frozenset(
    {
        *("model", "messages", "prompt", "tools", "parallel_tool_calls", "documents", "truncation"),
        *("chat_template", "chat_template_kwargs", "reasoning_effort", "thinking_token_budget", "verbosity"),
        *("add_generation_prompt", "continue_final_message", "add_special_tokens", "mm_processor_kwargs"),
        *("max_tokens", "max_completion_tokens", "min_tokens", "stop_token_ids", "ignore_eos"),
        *("temperature", "top_p", "top_k", "min_p", "logit_bias", "allowed_token_ids"),
        *("stream", "stream_options", "stream_interval", "priority", "service_tier", "cache_salt"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        *("user", "safety_identifier", "session_id", "metadata", "store"),
    }
)
# And with only these values of these. Clients often spell out the defaults.
_NEUTRAL = {
    "n": ("1",),
    "best_of": ("1",),
    "presence_penalty": ("0",),
    "frequency_penalty": ("0",),
    "repetition_penalty": ("1",),
    "stop": ("[]",),
    "logprobs": ("false",),
    "top_logprobs": ("0",),
    "echo": ("false",),
    "tool_choice": ('"auto"', '"none"'),
    "response_format": ('{"type": "text"}',),
}


def can_resume(request: Request) -> bool:
    """Whether an answer would go on alike with its start in the prompt. An unknown field may prevent that."""
    others = ((name, raw) for name, raw in request.fields.items() if name not in _STATELESS and raw != NULL)
    is_text = request.dialect == "chat" or request.prompt.startswith(b'"')
    return is_text and all(name in _NEUTRAL and respell(raw) in _NEUTRAL[name] for name, raw in others)


def count_in(request: Request, name: str) -> int | None:
    count: int | None = None
    with suppress(msgspec.DecodeError):
        count = decoder_of(int | None)(request.fields.get(name, NULL))
    return count
