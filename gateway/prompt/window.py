"""The stepped window: a pure fold over the history, so that a longer history meets the same cuts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from gateway.conversation.message import Message
from gateway.conversation.outline import Kind, Step, outline
from gateway.prompt.limits import Limits, Size
from gateway.prompt.pins import Pins

LARGE_RESULT_TOKENS = 200
_PLACEHOLDER_TOKENS, _PLACEHOLDER_CHARS = 32, 80

# The share of the history that a forced cut leaves, by depth. The last leaves only what must stay.
_FORCED_SHARES = {1: 0.6, 2: 0.3, 3: 0.0}
MAX_FORCED_DEPTH = max(_FORCED_SHARES)


@dataclass(frozen=True, slots=True)
class Window:
    """Positions are in the history."""

    # Every message from here on is in the prompt.
    start: int = 0
    # Those before it that are too, with the tokens of text that each keeps.
    pinned: Mapping[int, int] = field(default_factory=dict)
    # Tool results that a placeholder stands for.
    cleared: frozenset[int] = frozenset()
    cuts: int = 0
    tokens: int = 0


def fold_window(
    history: Sequence[Message], allowances: Mapping[int, int], limits: Limits, forced: Mapping[int, int]
) -> Window:
    """By position, `allowances` are the caps on results, and `forced` the depth of a cut to make there."""
    fold = _Fold(history, allowances, limits)
    whole = Size(sum(fold.tokens), len(history), sum(fold.chars))
    if not forced and not whole.exceeds(limits.ceiling):
        return Window(tokens=int(whole.tokens))
    for step in outline(history):
        fold.append(step)
        if step.kind not in (Kind.SYSTEM, Kind.ANSWER) and fold.size().exceeds(limits.ceiling):
            fold.cut(limits.ceiling, limits.mark)
        if depth := forced.get(step.messages[-1]):
            mark = Size(min(fold.size().tokens, limits.ceiling.tokens) * _FORCED_SHARES[depth])
            fold.cut(mark, mark, bare=depth == MAX_FORCED_DEPTH)
    return fold.window()


class _Fold:
    def __init__(self, history: Sequence[Message], allowances: Mapping[int, int], limits: Limits) -> None:
        self._history = history
        # Each message's size as it now stands in the prompt.
        self.tokens = [message.tokens for message in history]
        self.chars = [message.chars for message in history]
        for index, allowance in allowances.items():
            self.tokens[index] = history[index].tokens_within(allowance)
            self.chars[index] = history[index].chars * allowance // history[index].text_tokens
        self._pins = Pins(history, limits)
        self._pinned: dict[int, int] = {}
        self._pinned_tokens = self._tail_tokens = self._tail_chars = self._cuts = 0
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
        return Size(self._tail_tokens + self._pinned_tokens, self._end - self._start, self._tail_chars)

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
        return Window(self._start, self._pinned, cleared, self._cuts, self._tail_tokens + self._pinned_tokens)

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
        self._start = step.messages.stop
        if self._steps[self._first].opens_turn:
            self._pins.end_turn()
        self._pinned_tokens = self._pins.tokens(self._passed_user())

    def _passed_user(self) -> int | None:
        return (
            self._latest_user if self._latest_user is not None and self._latest_user < self._start else None
        )
