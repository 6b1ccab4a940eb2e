"""Judge a call against an earlier one: what it could have reused, and why it did not."""

from typing import NamedTuple

from msgspec import Struct

from gateway.misses.causes import Cause
from gateway.misses.changes import Change, dropped_reasoning, first_change
from gateway.misses.trace import CacheId, Trace
from gateway.prompt.composer import Prompt
from gateway.prompt.fingerprint import shared_marks
from gateway.prompt.template import TemplateCapabilities

# A prompt's last tokens open the model's answer, and may be rendered otherwise once that is history.
_OPENING_TOKENS = 16
# How far off the gateway's count of new messages may be.
_COUNT_ERROR = 0.03


class Miss(NamedTuple):
    change: Change
    lost_tokens: int


class Comparison(Struct, frozen=True):
    """Counts are in the engine's tokens."""

    change: Change | None
    # Why the engine could not have had the earlier prompt, if that is known.
    absence: Cause | None
    # Then no cache could have served it. This explains a miss and foresees none, since the earlier call may
    # have had the new date just before the gateway saw it.
    has_new_date: bool
    block_tokens: int
    input_tokens: int
    # What the earlier call left, what this one could reuse of it, and what it has in common with it.
    left_tokens: int
    reusable_tokens: int
    shared_tokens: int
    margin_tokens: int
    # Input that the earlier call did not have.
    distinct_tokens: int
    # False for a branch or a retry, which is expected to leave the earlier prompt's end unused.
    goes_on: bool
    # Of the reply that the engine wrote, where nothing ahead of it is lost.
    reply_miss: Miss | None = None

    @property
    def expected_cached_tokens(self) -> int:
        return 0 if self.absence else self._whole_blocks(self.shared_tokens)

    def miss(self, cached_tokens: int) -> Miss | None:
        lost_tokens = max(0, self._whole_blocks(self.reusable_tokens) - cached_tokens)
        wanted_tokens = self.reusable_tokens - self.margin_tokens
        # Text that was taken back had been prefilled for nothing, however little follows it.
        if self.change and self.change.cause == "history_edited" and self.goes_on:
            wanted_tokens = self.left_tokens - _OPENING_TOKENS
        if cached_tokens >= self._whole_blocks(wanted_tokens):
            return self.reply_miss
        # A change and an empty cache can strike at once. The one that alone explains more is the cause.
        lost_before_change = self._whole_blocks(self.shared_tokens - self.margin_tokens) - cached_tokens
        if self.change and 2 * lost_before_change <= lost_tokens:
            return Miss(self.change, lost_tokens)
        return Miss(Change("date_changed" if self.has_new_date else self.absence or "evicted"), lost_tokens)

    def _whole_blocks(self, tokens: int) -> int:
        return max(0, tokens) // self.block_tokens * self.block_tokens


def compare(
    before: Trace,
    prompt: Prompt,
    input_tokens: int,
    cache: CacheId,
    block_tokens: int,
    template: TemplateCapabilities,
    shows_reasoning: bool,
) -> Comparison:
    change, history = first_change(before, prompt, template), prompt.history
    scale = input_tokens / max(1, prompt.tokens)
    reply = prompt.fingerprint.answered - 1
    shared_messages = shared_marks(before.fingerprint.meanings, prompt.fingerprint.meanings)
    extends = (
        shared_messages == before.fingerprint.messages and prompt.fingerprint.cut == before.fingerprint.cut
    )
    # The latest reply is not new to the engine, which wrote it.
    new_tokens = round(scale * prompt.tokens_from(max(reply + 1, shared_messages)))
    left_tokens = min(
        before.left_tokens, before.left_tokens if before.held_tokens is None else before.held_tokens
    )
    if change is None and extends:
        reusable_tokens, margin_tokens = min(left_tokens, input_tokens - 1), _OPENING_TOKENS
        distinct_tokens = max(0, input_tokens - before.left_tokens)
    else:
        reusable_tokens = min(left_tokens, input_tokens - new_tokens)
        margin_tokens = _OPENING_TOKENS + round(_COUNT_ERROR * new_tokens)
        distinct_tokens = min(input_tokens, round(scale * prompt.tokens_from(max(reply, shared_messages))))
    dropped = dropped_reasoning(before, prompt, template) if shows_reasoning else None
    return Comparison(
        change=change,
        absence=_absence(before.cache, cache),
        has_new_date=cache.has_other_date(before.cache),
        block_tokens=block_tokens,
        input_tokens=input_tokens,
        left_tokens=left_tokens,
        reusable_tokens=reusable_tokens,
        shared_tokens=min(reusable_tokens, round(scale * change.shared_tokens))
        if change
        else reusable_tokens,
        margin_tokens=margin_tokens,
        distinct_tokens=distinct_tokens,
        goes_on=len(history) > before.fingerprint.messages,
        reply_miss=dropped and Miss(dropped, round(scale * history[reply].tokens)),
    )


def _absence(before: CacheId, now: CacheId) -> Cause | None:
    if before.replica != now.replica:
        return "moved"
    if before.boot != now.boot and now.boot:
        return "replica_restarted"
    if before.rendering != now.rendering and before.rendering and now.rendering:
        return "template_rewrote"
    return None
