"""The stepped window: a pure fold over the history, so that a longer history meets the same cuts."""

from collections.abc import Callable, Mapping, Sequence
from math import inf
from operator import add

from msgspec import Struct
from msgspec.structs import replace

from gateway.conversation.outline import Kind, Step, count_turns, outline
from gateway.prompt.window.caps import MIN_RESULT_TOKENS, result_allowances, shared_allowances
from gateway.prompt.window.limits import Limits, Size
from gateway.prompt.window.marks import mark_ahead, raised, with_room_for_input
from gateway.prompt.window.tail import Tail
from gateway.protocol.message import Message

LARGE_RESULT_TOKENS = 200
# What a template puts around a placeholder, at most.
_FRAME_TOKENS = 8

# The share of the history that a forced cut leaves, by depth. The last leaves only what must stay.
_FORCED_SHARES = {1: 0.6, 2: 0.3, 3: 0.0}
MAX_FORCED_DEPTH = max(_FORCED_SHARES)

# By position, a result's placeholder and its tokens.
Placeholder = Callable[[int], tuple[str, int]]


class Window(Struct, frozen=True):
    """Positions are in the history."""

    # Every message from here on is in the prompt.
    start: int = 0
    # Those before it that are too, with the tokens of text that each keeps, and the last document among them.
    pinned: Mapping[int, int] = {}
    document: int | None = None
    # Results that a placeholder stands for, and results and answers that keep only so many tokens of text.
    cleared: frozenset[int] = frozenset()
    capped: Mapping[int, int] = {}
    cuts: int = 0
    # The tokens of each message from `start` on, as it stands in the prompt.
    sizes: Sequence[int] = ()
    # The size includes what is set aside for the summary's list of calls.
    size: Size = Size(0, 0, 0, 0)
    calls_tokens: int = 0
    # For the rest of the summary.
    summary_tokens: int = 0
    ceiling: Size = Size()
    # If asked for and the next cut is near: how far that is expected to move `start`, at least.
    next_start: int = 0

    @property
    def tokens(self) -> int:
        return int(self.size.tokens) - self.calls_tokens

    def is_cut_after(self, reply: Size) -> bool:
        """Whether a cut is certain once a reply and the least answer to it have added this much."""
        return Size(*map(add, self.size, reply)).exceeds(self.ceiling)


def fold_window(
    history: Sequence[Message],
    limits: Limits,
    placeholder: Placeholder,
    forced: Mapping[int, int],
    look_ahead: bool = False,
) -> Window:
    """By position, `forced` has the depth of a cut to make there."""
    tokens, chars = [message.tokens for message in history], [message.chars for message in history]
    capped = result_allowances(history, limits)
    for index, allowance in capped.items():
        tokens[index], chars[index] = _capped_size(history[index], allowance)
    turns = count_turns(history) if limits.ceiling.turns < inf else 0
    whole = Size(sum(tokens), len(history), sum(chars), turns)
    if not (forced or look_ahead or whole.exceeds(limits.ceiling)):
        return Window(capped=capped, sizes=tokens, size=whole, ceiling=limits.ceiling)
    tail = Tail(history, limits, tokens, chars)
    fold = _Fold(history, tail, limits, placeholder, capped)
    for step in outline(history):
        tail.append(step)
        if step.kind not in (Kind.SYSTEM, Kind.ANSWER) and tail.size().exceeds(fold.ceiling):
            fold.cut(fold.mark_at(step))
        if depth := forced.get(step.messages[-1]):
            fold.force(depth)
    window = fold.window()
    if look_ahead and (ahead := mark_ahead(window.size, window.ceiling, limits.mark)):
        fold.cut(ahead)
        return replace(window, next_start=tail.start)
    return window


def _capped_size(message: Message, allowance: int) -> tuple[int, int]:
    """In tokens and in characters."""
    return message.tokens_within(allowance), message.chars * allowance // message.text_tokens


class _Fold:
    def __init__(
        self,
        history: Sequence[Message],
        tail: Tail,
        limits: Limits,
        placeholder: Placeholder,
        capped: dict[int, int],
    ) -> None:
        self._history, self._tail, self._limits, self._placeholder = history, tail, limits, placeholder
        self.ceiling, self.capped = limits.ceiling, capped
        self._cleared: set[int] = set()
        self._pinned: dict[int, int] = {}
        self._document: int | None = None
        self._capped_step: int | None = None
        self._cuts = self._shortenings = 0
        self._summary_tokens = limits.summary_tokens

    def mark_at(self, step: Step) -> Size:
        """The mark for a cut at the step that was just appended."""
        tail = self._tail
        news = [index for index in step.messages if self._history[index].role != "assistant"]
        tokens, chars = sum(tail.tokens[index] for index in news), sum(tail.chars[index] for index in news)
        return with_room_for_input(self._limits.mark, tail.size(), self.ceiling, tokens, chars)

    def cut(self, mark: Size) -> None:
        tail, limits, before = self._tail, self._limits, self._state()
        bound = limits.later_ceiling._replace(tokens=limits.full_tokens)
        was_capped = self._cap_if_too_long(tail.staying(bound)[1], mark)
        floor, staying = tail.staying(bound)
        raised_mark, self.ceiling = raised(mark, staying, limits)
        self._shrink(floor, raised_mark)
        self._settle_pins()
        # Nothing more can go, and only now is it known what the pins take.
        if tail.first == floor:
            was_capped |= self._cap_if_too_long(tail.size(), mark)
            self.ceiling = raised(mark, tail.size(), limits)[1]
        self._limit_summary(limits.full_tokens - limits.growth_tokens - tail.size().tokens)
        # Capping a round that has just come leaves the earlier prompt as it was.
        self._cuts += before != self._state() or (was_capped and floor + 1 < len(tail.steps))

    def force(self, depth: int) -> None:
        """The engine refused the prompt, so the counts are too low, and the marks are no guide."""
        tail, before, was_capped = self._tail, self._state(), False
        mark = Size(min(tail.size().tokens, self._limits.later_ceiling.tokens) * _FORCED_SHARES[depth])
        self._shrink(tail.staying(mark)[0], mark)
        if depth == MAX_FORCED_DEPTH:
            tail.pins.release_budgeted()
            was_capped = self._cap_round(sum(self._results().values()) // 2)
            self._limit_summary(-inf)
        self._settle_pins()
        self.ceiling = raised(mark, tail.size(), self._limits)[1]
        self._cuts += before != self._state() or was_capped

    def window(self) -> Window:
        tail, start = self._tail, self._tail.start
        return Window(
            start=start,
            pinned=self._pinned,
            document=self._document,
            cleared=frozenset(index for index in self._cleared if index >= start),
            capped={i: kept for i, kept in self.capped.items() if i >= start and i not in self._cleared},
            cuts=self._cuts,
            sizes=tail.tokens.copy(),
            size=tail.size(),
            calls_tokens=tail.calls_tokens,
            summary_tokens=self._summary_tokens,
            ceiling=self.ceiling,
        )

    def _results(self) -> dict[int, int]:
        """By position, the tokens of text that each result of the latest round has now."""
        latest = ((i, self._history[i]) for i in self._tail.steps[self._tail.protected].messages)
        return {i: self.capped.get(i, message.text_tokens) for i, message in latest if message.role == "tool"}

    def _cap_if_too_long(self, staying: Size, mark: Size) -> bool:
        """If what must stay does not fit, cap the latest round to the mark, so that the next one appends."""
        tail = self._tail
        if (
            staying.tokens <= self._limits.full_tokens
            or mark.tokens == inf
            or self._capped_step == tail.protected
        ):
            return False
        self._capped_step = tail.protected
        rest = Size(staying.tokens - sum(self._results().values()), 0, 0, 0)
        free_tokens = raised(mark, rest, self._limits)[0].tokens - rest.tokens
        # What came before is not given up for a little more of a result that is cut short anyway.
        older_tokens = min(max(0, tail.size().tokens - staying.tokens), free_tokens // 3)
        return self._cap_round(free_tokens - older_tokens)

    def _cap_round(self, round_tokens: float) -> bool:
        round_tokens = max(round_tokens, self._limits.growth_tokens)
        allowances = shared_allowances(self._results(), inf, round_tokens) if self._limits.may_cap else {}
        self._cap(allowances)
        return bool(allowances)

    def _cap(self, allowances: Mapping[int, int]) -> None:
        for index, allowance in allowances.items():
            self.capped[index] = allowance
            self._tail.resize(index, *_capped_size(self._history[index], allowance))

    def _shrink(self, floor: int, mark: Size) -> None:
        """Drop as much as clearing every old result would not save. Then clear what is still too much."""
        tail, bulk = self._tail, Size(tokens=mark.tokens, chars=mark.chars)
        tail.pinned_tokens = tail.pins.tokens(tail.start)
        savings = self._savings() if tail.size().exceeds(bulk) else {}
        saved = Size(sum(s.tokens for s in savings.values()), 0, sum(s.chars for s in savings.values()), 0)
        while tail.first < floor and tail.size().less(saved).exceeds(mark):
            if self._shorten_answer(tail.size().less(saved).less(mark)):
                break
            for index in savings.keys() & tail.drop():
                saved = saved.less(savings.pop(index))
        for index, saving in savings.items():
            if not tail.size().exceeds(bulk):
                break
            self._cleared.add(index)
            tail.resize(index, int(tail.tokens[index] - saving.tokens), int(tail.chars[index] - saving.chars))

    def _shorten_answer(self, excess: Size) -> bool:
        """A question is often about the latest answer, so that is shortened if its turn can then stay."""
        index = self._tail.latest_answer()
        if index is None or excess.messages > 0 or excess.turns > 0 or not self._history[index].text_tokens:
            return False
        message = self._history[index]
        excess_tokens = max(excess.tokens, excess.chars * message.text_tokens / message.chars)
        allowance = int(self.capped.get(index, message.text_tokens) - excess_tokens) - 1
        if allowance < max(self._limits.growth_tokens, MIN_RESULT_TOKENS):
            return False
        self._cap({index: allowance})
        self._shortenings += 1
        return True

    def _savings(self) -> dict[int, Size]:
        """Oldest first, what clearing each old result would save."""
        tail, savings, kept_calls = self._tail, {}, set[str | None]()
        for index in range(tail.start, tail.protected_start):
            message = self._history[index]
            if message.call_ids:
                calls = zip(message.call_ids, message.call_names, strict=True)
                kept_calls = {call_id for call_id, name in calls if name in self._limits.kept_tools}
            is_large = message.role == "tool" and tail.tokens[index] > LARGE_RESULT_TOKENS
            if is_large and index not in self._cleared and message.answers not in kept_calls:
                text, tokens = self._placeholder(index)
                if (saved_tokens := tail.tokens[index] - tokens - _FRAME_TOKENS) > 0:
                    savings[index] = Size(saved_tokens, 0, tail.chars[index] - len(text), 0)
        return savings

    def _settle_pins(self) -> None:
        tail = self._tail
        self._pinned = tail.pins.allowances(tail.start)
        pinned = tail.pins.documents & self._pinned.keys()
        self._document = max((index for index in pinned if self._history[index].role == "user"), default=None)
        tail.pinned_tokens = sum(self._history[index].tokens_within(n) for index, n in self._pinned.items())

    def _limit_summary(self, spare_tokens: float) -> None:
        """What must stay comes first, so the summary gives up its list of calls, and then its quotes."""
        tail, full_tokens = self._tail, self._limits.summary_tokens
        spare_tokens += tail.calls_tokens
        tail.calls_tokens = int(max(0, min(tail.calls_tokens, spare_tokens)))
        self._summary_tokens = int(max(0, min(full_tokens, full_tokens + spare_tokens)))

    def _state(self) -> tuple[object, ...]:
        tail = self._tail
        summary = (tail.calls_tokens, self._summary_tokens) if tail.start > len(self._pinned) else None
        return tail.start, len(self._cleared), self._shortenings, self._pinned, summary
