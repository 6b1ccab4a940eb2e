"""Whether all of a call's text reached the engine, wherever a repair put it."""

import re
from collections.abc import Sequence

from bench.workloads.model import Call, Injected, Message, text_of


def lacks_text(prompt: Sequence[Message], call: Call) -> bool:
    """A line may be rewritten, so long as its words and its values stand in lines that the gateway wrote."""
    if prompt == call.messages:
        return False
    injected = call.injected or Injected((), ())
    sent, arrived = _lines(call.messages), _lines(prompt)
    written = "\n".join(arrived - sent)
    words = set(_words(written))
    for line in sent - arrived:
        if any(_has(line, value) and not _has(written, value) for value in injected.values):
            return True
        for placeholder in injected.placeholders:
            line = line.removesuffix(placeholder.strip())
        if not words.issuperset(_words(line)) and not any(line in other for other in arrived):
            return True
    return False


def _lines(messages: Sequence[Message]) -> set[str]:
    return {line.strip() for message in messages for line in text_of(message).splitlines()}


def _words(text: str) -> list[str]:
    # Outside ASCII each letter counts alone, since some scripts put no space beside a value.
    return re.findall(r"[A-Za-z0-9]+|[^\W_]", text)


def _has(text: str, value: str) -> bool:
    return bool(re.search(rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])", text))
