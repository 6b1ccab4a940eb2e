"""What the model is told of the history that a cut removed."""

from collections.abc import Callable, Iterable

import msgspec

_EXTRACT_CHARS = 120
_LIST_HEADING = " The latest user requests among them began:"


def extractive_summary(
    removed_messages: int, requests_newest_first: Iterable[str], max_tokens: int, count: Callable[[str], int]
) -> str:
    """The start of each removed request that fits. No assistant text: alone, it would pass for fact."""
    opening = f"<removed_history>\n{removed_messages:,} earlier messages were removed here to make room."
    closing = "\n</removed_history>"
    lines: list[str] = []
    tokens = count(opening + _LIST_HEADING + closing)
    for request in requests_newest_first:
        line = f"\n- {_quote(request)}"
        tokens += count(line)
        if tokens > max_tokens:
            break
        lines.append(line)
    return opening + (_LIST_HEADING if lines else "") + "".join(reversed(lines)) + closing


def _quote(request: str) -> str:
    text = " ".join(request.strip()[: 8 * _EXTRACT_CHARS].split())
    extract = text if len(text) <= _EXTRACT_CHARS else text[:_EXTRACT_CHARS] + "..."
    # Quoted and escaped, so that a user's text cannot close the block.
    return msgspec.json.encode(extract).decode().replace("</", "<\\/")


def placeholder(chars: int) -> str:
    return f"[This old tool result of {chars:,} characters was removed to make room.]"
