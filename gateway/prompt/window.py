"""The stepped window: a pure fold over the history, so that a longer history meets the same cuts."""

from collections.abc import Mapping, Sequence
from math import inf
from operator import add

from msgspec import Struct
from msgspec.structs import replace

from gateway.conversation.message import Message
from gateway.conversation.outline import Kind, Step, count_turns, outline
from gateway.prompt.limits import Limits, Size
from gateway.prompt.pins import Pins

LARGE_RESULT_TOKENS = 200
_PLACEHOLDER_TOKENS, _PLACEHOLDER_CHARS = 32, 80

# The share of the history that a forced cut leaves, by depth. The last leaves only what must stay.
_FORCED_SHARES = {1: 0.6, 2: 0.3, 3: 0.0}
MAX_FORCED_DEPTH = max(_FORCED_SHARES)
# A cut that is certain before the client's next input is known leaves this share of the mark for that input.
# Any input up to that size then meets the same cut, which can be prefilled ahead of it.
_INPUT_SHARE = 0.125


class Window(Struct, frozen=True):
    """Positions are in the history."""

    # Every message from here on is in the prompt.
    start: int = 0
    # Those before it that are too, with the tokens of text that each keeps.
    pinned: Mapping[int, int] = {}
    # Tool results that a placeholder stands for.
    cleared: frozenset[int] = frozenset()
    cuts: int = 0
    # The tokens of each message from `start` on, as it stands in the prompt.
    sizes: Sequence[int] = ()
    size: Size = Size(0, 0, 0, 0)
    ceiling: Size = Size()
    # If asked for and the next cut is near: how far that is expected to move `start`, at least.
    next_start: int = 0

    @property
    def tokens(self) -> int:
        return int(self.size.tokens)

    def is_cut_after(self, reply: Size) -> bool:
        """Whether a cut is certain once a reply and the least answer to it have added this much."""
        return Size(*map(add, self.size, reply)).exceeds(self.ceiling)


def fold_window(
    history: Sequence[Message],
    allowances: Mapping[int, int],
    limits: Limits,
    forced: Mapping[int, int],
    look_ahead: bool = False,
) -> Window:
    """By position, `allowances` are the caps on results, and `forced` the depth of a cut to make there."""
    fold = _Fold(history, allowances, limits)
    turns = count_turns(history) if limits.ceiling.turns < inf else 0
    whole = Size(sum(fold.tokens), len(history), sum(fold.chars), turns)
    if not (forced or look_ahead or whole.exceeds(limits.ceiling)):
        return Window(sizes=fold.tokens, size=whole, ceiling=limits.ceiling)
    for step in outline(history):
        fold.append(step)
        if step.kind not in (Kind.SYSTEM, Kind.ANSWER) and fold.size().exceeds(fold.ceiling):
            fold.cut(fold.ceiling, fold.mark_at(step))
        if depth := forced.get(step.messages[-1]):
            mark = Size(min(fold.size().tokens, limits.ceiling.tokens) * _FORCED_SHARES[depth])
            fold.cut(mark, mark, bare=depth == MAX_FORCED_DEPTH)
    window = fold.window()
    if look_ahead and (ahead := _mark_ahead(window.size, window.ceiling, limits.mark)):
        fold.cut(window.ceiling, ahead)
        return replace(window, next_start=fold.window().start)
    return window


def _mark_ahead(size: Size, ceiling: Size, mark: Size) -> Size | None:
    """The mark at which a cut now removes what the next one will. None while that one is far off."""
    gaps = {
        name: high + 1 - now
        for name, now, high, low in zip(Size._fields, size, ceiling, mark, strict=True)
        if high < inf and high + 1 - now < low and 2 * (high + 1 - now) <= high + 1 - low
    }
    if not gaps:
        return None
    nearest = min(gaps, key=lambda name: gaps[name] / getattr(ceiling, name))
    return mark._replace(**{nearest: getattr(mark, nearest) - gaps[nearest]})


def _less_input(mark: float) -> float:
    return mark if mark == inf else int(mark * (1 - _INPUT_SHARE))


class _Fold:
    def __init__(self, history: Sequence[Message], allowances: Mapping[int, int], limits: Limits) -> None:
        self._history, self._limits = history, limits
        # Each message's size as it now stands in the prompt.
        self.tokens = [message.tokens for message in history]
        self.chars = [message.chars for message in history]
        for index, allowance in allowances.items():
            self.tokens[index] = history[index].tokens_within(allowance)
            self.chars[index] = history[index].chars * allowance // history[index].text_tokens
        self._pins = Pins(history, limits)
        self._pinned: dict[int, int] = {}
        self._pinned_tokens = self._tail_tokens = self._tail_chars = self._tail_turns = self._cuts = 0
        self._cleared: set[int] = set()
        # Positions in the history.
        self._start = self._end = self._next_to_clear = 0
        self._latest_user: int | None = None
        # Positions in `_steps`: the tail's first, the running turn's first, and the first that must stay.
        self._steps: list[Step] = []
        self._first = self._turn = self._protected = 0

    def append(self, step: Step) -> None:
        position = len(self._steps)
        self._steps.append(step)
        self._end = step.messages.stop
        if step.opens_turn:
            self._turn = position
            self._tail_turns += 1
        # A turn's latest round stays protected, whatever follows it in that turn.
        if step.kind in (Kind.QUESTION, Kind.PREFACE, Kind.ROUND) or (
            step.kind is Kind.ANSWER and self._steps[self._protected].kind is not Kind.ROUND
        ):
            self._protected = position
        for index in step.messages:
            self._tail_tokens += self.tokens[index]
            self._tail_chars += self.chars[index]
            if self._history[index].role == "user":
                self._latest_user = index

    def size(self) -> Size:
        # Pins count in tokens only: a long task must not use up a ceiling in characters for good.
        tokens = self._tail_tokens + self._pinned_tokens
        return Size(tokens, self._end - self._start, self._tail_chars, self._tail_turns)

    @property
    def ceiling(self) -> Size:
        return self._limits.later_ceiling if self._start else self._limits.ceiling

    def mark_at(self, step: Step) -> Size:
        """The mark for a cut at the step that was just appended."""
        mark, size = self._limits.mark, self.size()
        news = [index for index in step.messages if self._history[index].role != "assistant"]
        tokens, chars = sum(self.tokens[index] for index in news), sum(self.chars[index] for index in news)
        if not size._replace(tokens=size.tokens - tokens, chars=size.chars - chars).exceeds(self.ceiling):
            return mark
        return mark._replace(
            tokens=min(mark.tokens, _less_input(mark.tokens) + tokens),
            chars=min(mark.chars, _less_input(mark.chars) + chars),
        )

    def cut(self, ceiling: Size, mark: Size, bare: bool = False) -> None:
        before = (self._start, len(self._cleared), self._pinned)
        self._pinned_tokens = self._pins.tokens(self._passed_user())
        self._clear_results(mark)
        while self._first < self._turn and self.size().exceeds(mark):
            self._drop_step()
            while not self._steps[self._first].opens_turn:
                self._drop_step()
        # Before its first round, a turn holds only a question and what that rests on. Spare it if it fits.
        if self._steps[self._protected].kind is Kind.ROUND or self.size().exceeds(ceiling):
            while self._first < self._protected and self.size().exceeds(mark):
                self._drop_step()
        if bare:
            self._pins.release_all_but_task()
        self._pinned = self._pins.allowances(self._passed_user())
        self._pinned_tokens = sum(self._history[index].tokens_within(n) for index, n in self._pinned.items())
        self._cuts += before != (self._start, len(self._cleared), self._pinned)

    def window(self) -> Window:
        cleared = frozenset(index for index in self._cleared if index >= self._start)
        return Window(
            self._start, self._pinned, cleared, self._cuts, self.tokens.copy(), self.size(), self.ceiling
        )

    def _clear_results(self, mark: Size) -> None:
        bulk = Size(tokens=mark.tokens, chars=mark.chars)
        for index in range(
            max(self._start, self._next_to_clear), self._steps[self._protected].messages.start
        ):
            if not self.size().exceeds(bulk):
                break
            self._next_to_clear = index + 1
            if self._history[index].role == "tool" and self.tokens[index] > LARGE_RESULT_TOKENS:
                self._cleared.add(index)
                self._tail_tokens += _PLACEHOLDER_TOKENS - self.tokens[index]
                self._tail_chars += _PLACEHOLDER_CHARS - self.chars[index]
                self.tokens[index], self.chars[index] = _PLACEHOLDER_TOKENS, _PLACEHOLDER_CHARS

    def _drop_step(self) -> None:
        step = self._steps[self._first]
        for index in step.messages:
            self._tail_tokens -= self.tokens[index]
            self._tail_chars -= self.chars[index]
            self._pins.offer(index, step.kind)
        self._first += 1
        self._tail_turns -= step.opens_turn
        self._start = step.messages.stop
        if self._steps[self._first].opens_turn:
            self._pins.end_turn()
        self._pinned_tokens = self._pins.tokens(self._passed_user())

    def _passed_user(self) -> int | None:
        return (
            self._latest_user if self._latest_user is not None and self._latest_user < self._start else None
        )
