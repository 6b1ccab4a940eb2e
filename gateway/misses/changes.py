"""Where a prompt first differs from an earlier one, and who made it differ."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import NamedTuple

from gateway.misses.causes import Cause
from gateway.misses.trace import Trace
from gateway.prompt.composer import Prompt
from gateway.prompt.fingerprint import MARK_BYTES, PromptFingerprint, shared_marks
from gateway.prompt.template import TemplateCapabilities
from gateway.protocol.message import Message


class Change(NamedTuple):
    cause: Cause
    # The two prompts share at least this many tokens.
    shared_tokens: int = 0
    # A parameter's name, or which part of the request differs and at which item of it.
    part: str | None = None
    item: int | None = None


def first_change(before: Trace, prompt: Prompt, template: TemplateCapabilities) -> Change | None:
    """Of changes at one place, the client's counts: the others may only follow from it."""
    return min(_changes(before, prompt, template), key=lambda change: change.shared_tokens, default=None)


def dropped_reasoning(before: Trace, prompt: Prompt, template: TemplateCapabilities) -> Change | None:
    """The latest reply, if it has come back without the reasoning that it follows in the engine's cache."""
    reply, history = prompt.fingerprint.answered - 1, prompt.history
    if reply < 0 or history[reply].has_thought or history[reply].digest[:MARK_BYTES] != before.reasoned:
        return None
    # Such a template would have dropped it too.
    if template.rewrites and any(message.role == "user" for message in history[reply:]):
        return None
    return Change("reasoning_dropped", prompt.tokens_before(reply), "history", reply)


def _changes(trace: Trace, prompt: Prompt, template: TemplateCapabilities) -> Iterator[Change]:
    before, after = trace.fingerprint, prompt.fingerprint
    if before.model != after.model:
        yield Change("model_changed", part="model")
    for name in sorted(before.parameters.keys() | after.parameters.keys()):
        # vLLM reads no cache for a call that asks for the prompt's log probabilities.
        if name == "prompt_logprobs":
            differs = name in after.parameters
        else:
            differs = before.parameters.get(name) != after.parameters.get(name)
        if differs:
            yield Change("parameters_changed", part=name)
    if before.rules != after.rules and (before.edited or after.edited):
        yield Change("parameters_changed", part="policy")
    if before.systems != after.systems:
        yield Change("system_changed", 0, "head", first_difference(before.systems, after.systems))
    if before.head_end != after.head_end:
        yield Change("system_changed", prompt.head_tokens, "head", max(0, len(after.systems) - 1))
    if before.tools != after.tools:
        yield Change("tools_changed", 0, "tools", _changed_tool(before, after))
    position = _first_edit(before, after)
    if position < min(before.messages, after.messages):
        cause: Cause = "client_window" if _is_trimmed(before, after, position) else "history_edited"
        yield Change(cause, prompt.tokens_before(position), "history", position)
    if after.cut not in (before.cut, trace.warmed_cut):
        yield Change("cut", prompt.head_tokens)
    if (rewritten := _rewritten_from(prompt.history, before.messages, template)) is not None:
        # These templates keep the tools and the system prompt beside the latest question.
        moved_tokens = prompt.head_tokens if template.rewrites == "question" else 0
        yield Change("template_rewrote", prompt.tokens_before(rewritten) - moved_tokens, "history", rewritten)


def first_difference(one: Sequence[object], other: Sequence[object]) -> int:
    """Of two that differ."""
    return next(index for index, (a, b) in enumerate(zip_longest(one, other)) if a != b)


def _changed_tool(before: PromptFingerprint, after: PromptFingerprint) -> int:
    """The first that is new or gone. That the others were shuffled is beside the point."""
    others = set(before.tool_meanings) ^ set(after.tool_meanings)
    pairs = enumerate(zip_longest(before.tool_meanings, after.tool_meanings))
    first = next((index for index, pair in pairs if others.intersection(pair)), None)
    return first_difference(before.tools, after.tools) if first is None else first


def _first_edit(before: PromptFingerprint, after: PromptFingerprint) -> int:
    position = shared_marks(before.spellings, after.spellings)
    orders = before.argument_orders[:position], after.argument_orders[:position]
    return position if orders[0] == orders[1] else first_difference(*orders)


def _is_trimmed(before: PromptFingerprint, after: PromptFingerprint, position: int) -> bool:
    """Whether messages were taken out at `position`, and all that came after them is still there."""
    # What goes from beside the newest question was attached to it.
    if position >= before.answered:
        return False
    rest = after.meanings[position * MARK_BYTES :]
    starts = range((position + 1) * MARK_BYTES, len(before.meanings), MARK_BYTES)
    earlier = memoryview(before.meanings)
    return any(rest.startswith(earlier[start:]) for start in starts)


def _rewritten_from(history: Sequence[Message], sent: int, template: TemplateCapabilities) -> int | None:
    """The first of the `sent` messages that the template renders anew now that a user has spoken again."""
    if template.rewrites is None or all(message.role != "user" for message in history[sent:]):
        return None
    question = next((index for index in reversed(range(sent)) if history[index].role == "user"), None)
    if question is None or template.rewrites == "question":
        return question
    for index in range(question, sent):
        if history[index].has_thought or (template.rewrites == "tool_loop" and history[index].call_ids):
            return index
    return None
