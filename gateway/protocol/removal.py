"""Tell a client what was removed from its prompt, or how an overflow could have been avoided."""

from typing import Any

from msgspec import Struct, to_builtins

from gateway.protocol.places import Place

_NO_CUT_IS_ENOUGH = (
    "No cut makes it fit. A cut keeps the system prompt, the tools, the newest documents, the last user "
    "message, and the latest tool calls with a part of each result."
)


class LeftOut(Struct, frozen=True):
    """What of a request its model has no use for, whatever the policy."""

    unreadable_parts: int = 0
    # The kind of each.
    hosted_tools: tuple[str, ...] = ()
    # Whether a system message was put first to tell of them, and where a chat request had its other tools.
    has_added_message: bool = False
    tool_positions: tuple[int, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.unreadable_parts or self.hosted_tools)

    def restore(self, place: Place) -> Place:
        """A place in the chat request, as it was before anything was left out."""
        name, index, field = place.in_chat() or ("", 0, "")
        if name == "tools" and (positions := self.tool_positions):
            position = positions[index] if index < len(positions) else positions[-1] + 1
            return Place(f"tools[{position}]", place.character)
        if name != "messages" or not self.has_added_message:
            return place
        suffix = "" if field == "content" else f".{field}"
        return Place(f"messages[{index - 1}]{suffix}", place.character) if index else Place("tools")


class Removed(Struct, frozen=True, omit_defaults=True):
    tokens: int
    capped_results: int
    cleared_results: int
    dropped_messages: int
    # The results among those messages.
    dropped_results: int
    shortened_messages: int
    unreadable_parts: int = 0
    hosted_tools: int = 0

    @property
    def is_for_length(self) -> bool:
        """Whether a cap or a cut took anything."""
        counts = self.capped_results, self.cleared_results, self.dropped_messages, self.shortened_messages
        return any(counts)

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
