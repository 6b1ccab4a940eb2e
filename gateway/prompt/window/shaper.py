"""Cap and window a transcript, and write out what is left."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import inf
from typing import NamedTuple

import msgspec
from msgspec import Raw, Struct
from xxhash import xxh3_64_digest, xxh3_128_digest

from gateway.conversation.prefix_keys import link
from gateway.prompt.edits import Edits
from gateway.prompt.memo import Memo
from gateway.prompt.policy import Policy
from gateway.prompt.repair.inline import joined
from gateway.prompt.tokens import TokenCounter
from gateway.prompt.transcript import Transcript
from gateway.prompt.window.fold import Window, fold_window
from gateway.prompt.window.limits import Limits, limits_for
from gateway.prompt.window.notices import Notices, notice_memo
from gateway.prompt.window.shorten import shorten_request, shorten_result
from gateway.prompt.window.summary import Written
from gateway.protocol.message import BLANK_USER, Role, as_parts, parse_message, role_of, with_content

# Finding where to cut a text counts parts of it several times.
_SHORTENING_PASSES = 4


class CutTerms(Struct, frozen=True):
    """What decides the cuts, beside the history and the policy."""

    # By position, the depth of each cut that an engine's overflow forced.
    forced: Mapping[int, int] = {}
    # Whether the request may well fit, although the gateway's count says that it does not.
    fits: bool = False
    kept_tools: frozenset[str] = frozenset()


class Shaped(Struct, frozen=True):
    # These two run in step, and include the head.
    messages: Sequence[Raw]
    roles: Sequence[Role]
    tokens: int
    window: Window
    # As in a fingerprint.
    drafts: tuple[int, ...]
    cut: bytes = b""
    summarised: bytes = b""
    written: int = 0
    capped_tokens: int = 0
    edits: Edits = Edits()


class _Shortened(NamedTuple):
    raw: Raw
    text_tokens: int


class Shaper:
    def __init__(self, counter: TokenCounter, output_reserve: float, max_bytes: int) -> None:
        self._counter, self._output_reserve = counter, output_reserve
        self._shortened: Memo[_Shortened] = Memo(max_bytes // 2, lambda kept: len(kept.raw))
        self._notices = notice_memo(max_bytes // 2)

    def limits(self, transcript: Transcript, policy: Policy) -> Limits:
        return limits_for(policy, self._counter.context_tokens, self._output_reserve, transcript.head.tokens)

    def shape(self, transcript: Transcript, policy: Policy, terms: CutTerms, written: Written) -> Shaped:
        history, limits = transcript.history, self.limits(transcript, policy)
        ceiling = limits.ceiling
        if terms.fits:
            limits = replace(limits, ceiling=ceiling._replace(tokens=inf))
        if terms.kept_tools:
            limits = replace(limits, kept_tools=terms.kept_tools)
        notices = Notices(transcript, limits, self._counter.text, self._notices)
        window = fold_window(history, limits, notices.placeholder, terms.forced, bool(policy.summary_model))
        if terms.fits:
            window = msgspec.structs.replace(window, ceiling=ceiling)
        if not (window.cuts or window.capped):
            return _whole(transcript, window, written)
        shortened = {index: self._shorten(transcript, index, n) for index, n in window.capped.items()}
        capped = {index: kept for index, kept in shortened.items() if history[index].role == "tool"}
        # A shortened text seldom uses all of its allowance.
        tokens = window.tokens - sum(window.capped[i] - kept.text_tokens for i, kept in shortened.items())
        summarised, covered, summary, summary_tokens = b"", 0, None, 0
        if window.start > len(window.pinned):
            summarised = link(transcript.chain[window.start - 1], msgspec.json.encode(list(window.pinned)))
            covered = written.choose(summarised, window.start)
            summary, summary_tokens = notices.summary(summarised, window, written.texts.get(covered), covered)
        front, tail_start = self._front(transcript, window, summary)
        tail = list(transcript.raw_history[tail_start:])
        for index in window.cleared:
            tail[index - tail_start] = with_content(tail[index - tail_start], notices.placeholder(index)[0])
        for index, kept in shortened.items():
            tail[index - tail_start] = kept.raw

        front = [*transcript.head.raw_messages, *front]
        roles: list[Role] = ["system"] * len(transcript.head.raw_messages)
        roles += [role_of(raw) or "user" for raw in front[len(roles) :]]
        cut = [window.cuts, window.start, window.pinned, sorted(window.cleared), covered]
        return Shaped(
            messages=[*front, *tail],
            roles=roles + [message.role for message in history[tail_start:]],
            tokens=transcript.head.tokens + tokens + summary_tokens,
            capped_tokens=sum(history[i].text_tokens - kept.text_tokens for i, kept in capped.items()),
            edits=Edits(
                capped=len(capped),
                cleared=len(window.cleared),
                dropped=window.start - len(window.pinned),
                shortened=len(shortened)
                - len(capped)
                + sum(history[index].text_tokens > kept for index, kept in window.pinned.items()),
                summarised=covered - sum(index < covered for index in window.pinned),
                cuts=window.cuts,
                tokens_removed=sum([message.tokens for message in history]) - tokens,
            ),
            window=window,
            cut=xxh3_64_digest(msgspec.msgpack.encode(cut)) if window.cuts else b"",
            summarised=summarised,
            written=covered,
            drafts=written.drafts_after(covered, window.start, window.next_start),
        )

    def _front(self, transcript: Transcript, window: Window, summary: str | None) -> tuple[list[Raw], int]:
        """What stands between the head and the unbroken tail, and where that tail then starts.

        The user messages become one, since many templates refuse two in a row.
        """
        history, start = transcript.history, window.start
        if start == 0:
            return [], 0
        kept = {index: self._shorten(transcript, index, n).raw for index, n in window.pinned.items()}
        spoken = next(index for index in range(start, len(history)) if history[index].role != "system")
        tail_start = spoken + (history[spoken].role == "user")
        kept |= {index: transcript.raw_history[index] for index in range(start, tail_start)}
        systems = [raw for index, raw in kept.items() if history[index].role == "system"]
        users = [raw for index, raw in kept.items() if history[index].role == "user"]
        contents = [parse_message(raw).content or "" for raw in users]
        if summary:
            # After the task and the document, so that the cache still holds them at the next cut.
            pinned = [index for index in window.pinned if history[index].role == "user"]
            contents.insert(pinned.index(window.document) + 1 if window.document else bool(pinned), summary)
        if not contents:
            return systems, tail_start
        return [*systems, with_content(users[-1] if users else BLANK_USER, joined(contents))], tail_start

    def _shorten(self, transcript: Transcript, index: int, max_tokens: int) -> _Shortened:
        raw, text_tokens = transcript.raw_history[index], transcript.history[index].text_tokens
        if text_tokens <= max_tokens:
            return _Shortened(raw, text_tokens)

        def shortened() -> _Shortened:
            wire = parse_message(raw)
            shorten = shorten_result if wire.kind == "tool" else shorten_request
            text = shorten(wire.text, max_tokens, self._counter.text)
            content = [*as_parts(text), *wire.media] if wire.media else text
            return _Shortened(with_content(raw, content), self._counter.text(text))

        return self._shortened.get(
            (transcript.prefix_keys.seed, xxh3_128_digest(raw), max_tokens),
            shortened,
            _SHORTENING_PASSES * len(raw),
        )


def _whole(transcript: Transcript, window: Window, written: Written) -> Shaped:
    head = transcript.head
    roles: list[Role] = ["system"] * len(head.raw_messages)
    roles += [message.role for message in transcript.history]
    drafts = written.drafts_after(0, 0, window.next_start)
    return Shaped(
        [*head.raw_messages, *transcript.raw_history], roles, head.tokens + window.tokens, window, drafts
    )
