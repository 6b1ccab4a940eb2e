"""From a transcript to the messages that the engine gets: cap, window, write."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
from msgspec import Raw
from xxhash import xxh3_128_digest

from gateway.conversation.message import Content, as_parts, parse_message, with_content
from gateway.prompt.caps import result_allowances
from gateway.prompt.edits import Edits
from gateway.prompt.limits import limits_for
from gateway.prompt.memo import Memo
from gateway.prompt.policy import Policy
from gateway.prompt.shorten import Count, shorten_request, shorten_result
from gateway.prompt.summary import extractive_summary, placeholder
from gateway.prompt.tokens import TokenCounter
from gateway.prompt.transcript import Transcript
from gateway.prompt.window import Window, fold_window


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: int
    # None when the request goes on as it came.
    messages: Sequence[Raw] | None = None
    edits: Edits = field(default_factory=Edits)
    # Under an observing policy, the edits that were not made.
    observed: Edits | None = None


class Shaper:
    def __init__(self, counter: TokenCounter, output_reserve: float, max_bytes: int) -> None:
        self._counter, self._output_reserve = counter, output_reserve
        self._shortened: Memo[Raw] = Memo(max_bytes * 3 // 4, len)
        self._summaries: Memo[str] = Memo(max_bytes // 4, sys.getsizeof)

    def shape(self, transcript: Transcript, policy: Policy, forced: Mapping[int, int]) -> Prompt:
        history, whole_tokens = transcript.history, transcript.tokens
        limits = limits_for(
            policy, self._counter.context_tokens, self._output_reserve, transcript.head_tokens
        )
        allowances = result_allowances(history, limits)
        window = fold_window(history, allowances, limits, forced)
        tokens = transcript.head_tokens + window.tokens
        edits = Edits(
            capped=sum(index >= window.start and index not in window.cleared for index in allowances),
            cleared=len(window.cleared),
            dropped=window.start - len(window.pinned),
            shortened=sum(history[index].text_tokens > kept for index, kept in window.pinned.items()),
            cuts=window.cuts,
            tokens_removed=whole_tokens - tokens,
        )
        if policy.observe:
            return Prompt(whole_tokens, observed=edits)
        if not any(edits):
            return Prompt(tokens)
        front, tail_start = self._front(transcript, window, limits.summary_tokens)
        tail = list(transcript.raw_history[tail_start:])
        for index in range(tail_start, len(history)):
            raw = transcript.raw_history[index]
            if index in window.cleared:
                tail[index - tail_start] = with_content(raw, placeholder(history[index].chars))
            elif index in allowances:
                tail[index - tail_start] = self._shorten(transcript, index, allowances[index], shorten_result)
        return Prompt(tokens, [*transcript.raw_head, *front, *tail], edits)

    def _front(self, transcript: Transcript, window: Window, summary_tokens: int) -> tuple[list[Raw], int]:
        """What stands between the head and the unbroken tail, and where that tail then starts.

        The user messages become one, since many templates refuse two in a row.
        """
        history, start = transcript.history, window.start
        if start == 0:
            return [], 0
        kept = {
            index: self._shorten(transcript, index, n, shorten_request) for index, n in window.pinned.items()
        }
        spoken = next(index for index in range(start, len(history)) if history[index].role != "system")
        tail_start = spoken + (history[spoken].role == "user")
        kept |= {index: transcript.raw_history[index] for index in range(start, tail_start)}
        systems = [raw for index, raw in kept.items() if history[index].role == "system"]
        users = [raw for index, raw in kept.items() if history[index].role == "user"]
        contents = [parse_message(raw).content or "" for raw in users]
        if start > len(window.pinned):
            # After the task, so that the cache still holds the task at the next cut.
            has_task = any(history[index].role == "user" for index in window.pinned)
            contents.insert(int(has_task), self._summary(transcript, window, summary_tokens))
        if not contents:
            return systems, tail_start
        return [*systems, with_content(users[-1] if users else _USER, _joined(contents))], tail_start

    def _summary(self, transcript: Transcript, window: Window, max_tokens: int) -> str:
        def requests() -> Iterator[str]:
            for index in reversed(range(window.start)):
                if transcript.history[index].role == "user" and index not in window.pinned:
                    yield parse_message(transcript.raw_history[index]).text

        removed = window.start - len(window.pinned)
        key = (transcript.chain[window.start - 1], xxh3_128_digest(msgspec.json.encode(list(window.pinned))))
        return self._summaries.get(
            key, lambda: extractive_summary(removed, requests(), max_tokens, self._counter.text)
        )

    def _shorten(
        self, transcript: Transcript, index: int, max_tokens: int, shorten: Callable[[str, int, Count], str]
    ) -> Raw:
        raw = transcript.raw_history[index]
        if transcript.history[index].text_tokens <= max_tokens:
            return raw

        def shortened() -> Raw:
            wire = parse_message(raw)
            text = shorten(wire.text, max_tokens, self._counter.text)
            return with_content(raw, [*as_parts(text), *wire.media] if wire.media else text)

        return self._shortened.get((transcript.trail.seed, xxh3_128_digest(raw), max_tokens), shortened)


_USER = Raw(b'{"role":"user"}')


def _joined(contents: Sequence[Content]) -> Content:
    texts = [content for content in contents if isinstance(content, str)]
    if len(texts) == len(contents):
        return "\n\n".join(texts)
    return [part for content in contents if content for part in as_parts(content)]
