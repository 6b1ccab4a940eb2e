"""Tell a client why its call missed the cache: in a header, and in OpenAI's shape when it asks."""

from typing import Any

from gateway.misses.causes import Cause
from gateway.misses.comparison import Miss
from gateway.protocol.places import Place

_REASONS: dict[Cause, str] = {
    "model_changed": "model_changed",
    "tools_changed": "tools_changed",
    "system_changed": "input_changed",
    "parameters_changed": "input_changed",
    "history_edited": "input_changed",
    "reasoning_dropped": "input_changed",
    "template_rewrote": "input_changed",
    "date_changed": "input_changed",
    "client_window": "context_compacted",
    "cut": "context_compacted",
}
_PARAMETER_REASONS = {
    "reasoning_effort": "reasoning_effort_changed",
    "cache_salt": "prompt_cache_key_changed",
}

NOT_FOUND = {"type": "comparison_response_not_found"}
UNAVAILABLE = {"type": "unavailable"}


def miss_header(miss: Miss, place: Place, is_counted: bool) -> str:
    """`is_counted` is false until the engine has said what it had cached."""
    fields = {
        "cause": miss.change.cause,
        "tokens_lost": miss.lost_tokens if is_counted else None,
        "place": place.name,
        "character": place.character,
    }
    return ", ".join(f"{name}={value}" for name, value in fields.items() if value is not None)


def prompt_cache_diagnostics(miss: Miss | None, reusable_tokens: int) -> dict[str, Any]:
    if miss is None:
        return {"type": "cache_hit"}
    reason = _PARAMETER_REASONS.get(miss.change.part or "") or _REASONS.get(miss.change.cause)
    # OpenAI has no word for a prompt that was the same and a cache that was gone.
    if reason is None:
        return UNAVAILABLE
    return {
        "type": "cache_miss",
        "reason": reason,
        "cache_missed_tokens": miss.lost_tokens,
        "comparison_reusable_tokens": reusable_tokens,
    }
