"""Tell a client what was removed from its prompt, or how an overflow could have been avoided."""

from typing import Any

from msgspec import Struct, to_builtins

_NO_CUT_IS_ENOUGH = (
    "No cut makes it fit. A cut keeps the system prompt, the tools, the newest documents, the last user "
    "message, and the latest tool calls with a part of each result."
)


class Removed(Struct, frozen=True):
    tokens: int
    capped_results: int
    cleared_results: int
    dropped_messages: int
    # The results among those messages.
    dropped_results: int
    shortened_messages: int

    def as_fields(self) -> dict[str, Any]:
        return {"warmline_removed": to_builtins(self)}


def overflow_advice(would_fit_if_cut: bool, cut_request: str | None, is_disabled: bool) -> str:
    """`cut_request` is how a call asks for a cut, in an API where it must."""
    if not would_fit_if_cut:
        return _NO_CUT_IS_ENOUGH
    policies = f"`agent` policy, or `default` with {cut_request}," if cut_request else "`default` policy"
    condition = ' without `truncation: "disabled"`' if is_disabled else ""
    choice = "A call can pick any policy that its tenant is allowed, with `x-warmline-policy`."
    return f"The {policies} would cut it to fit{condition}. {choice}"
