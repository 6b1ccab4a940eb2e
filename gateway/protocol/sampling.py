"""What a request asks of generation: how much of it, and whether another engine could take it over."""

from contextlib import suppress

import msgspec
from msgspec import Raw

from gateway.protocol.jsontext import NULL, decoder_of, respell
from gateway.protocol.request import Request

_COMPLETIONS_MAX_TOKENS = 16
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


def output_limit(request: Request) -> int | None:
    """For each choice."""
    if request.dialect == "chat":
        return count_in(request, "max_completion_tokens") or count_in(request, "max_tokens")
    limit = count_in(request, "max_tokens")
    return _COMPLETIONS_MAX_TOKENS if limit is None else limit


def choice_count(request: Request) -> int:
    prompts = []
    if request.prompt.startswith(b"["):
        # A list of numbers is one prompt.
        prompts = [raw for raw in decoder_of(list[Raw])(request.fields["prompt"]) if bytes(raw)[0] in b'"[']
    return (count_in(request, "n") or 1) * (len(prompts) or 1)


def count_in(request: Request, name: str) -> int | None:
    count: int | None = None
    with suppress(msgspec.DecodeError):
        count = decoder_of(int | None)(request.fields.get(name, NULL))
    return count
