"""Tell a client what was removed from its prompt, or how an overflow could have been avoided."""

from typing import Any

from msgspec import Struct, to_builtins

FIELD = "warmline_removed"
_WHOLE = "the system prompt, the tools, the newest document and the last user message stay whole"


class Removed(Struct, frozen=True):
    tokens: int
    capped_results: int
    cleared_results: int
    dropped_messages: int
    # The results among those messages.
    dropped_results: int
    shortened_messages: int

    def as_fields(self) -> dict[str, Any]:
        return {FIELD: to_builtins(self)}


def overflow_advice(would_fit_if_cut: bool, cut_request: str | None, is_disabled: bool) -> str:
    """`cut_request` is how a call asks for a cut, in an API where it must."""
    if not would_fit_if_cut:
        return f"No cut makes it fit, since {_WHOLE}."
    policies = f"`agent` policy, or `default` with {cut_request}," if cut_request else "`default` policy"
    condition = ' without `truncation: "disabled"`' if is_disabled else ""
    return f"The {policies} would cut it to fit{condition}. `x-warmline-policy` names a call's policy."
