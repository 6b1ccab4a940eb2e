"""Which turn of its conversation a call belongs to."""

from gateway.conversation.outline import count_turns, round_number
from gateway.misses.trace import Trace
from gateway.prompt.composer import Prompt
from gateway.prompt.fingerprint import shared_marks


def turn_number(prompt: Prompt, previous: Trace | None) -> int:
    """From 1. It is counted on from the previous call, since a client may have trimmed the history."""
    if previous is None:
        return max(1, count_turns(prompt.history))
    before, history, meanings = previous.fingerprint, prompt.history, prompt.fingerprint.meanings
    if not history:
        return previous.turn + 1
    if meanings == before.meanings:
        return previous.turn
    if meanings.startswith(before.meanings):
        # The message before them tells a new question from steering.
        start = max(0, before.messages - 1)
        return previous.turn + count_turns(history[start:]) - count_turns(history[start : before.messages])
    news = history[shared_marks(before.meanings, meanings) :]
    is_branch = all(message.role != "assistant" for message in news)
    return max(count_turns(history), 1 if is_branch else previous.turn + (round_number(history) == 1))
