"""The size of a prompt as messages are appended to it, and as its oldest are shortened and dropped."""

from collections.abc import Sequence

from gateway.conversation.outline import Kind, Step
from gateway.prompt.window.limits import Limits, Size
from gateway.prompt.window.pins import Pins
from gateway.protocol.message import Message

# At most, for a call's line in the summary.
_LISTED_CALL_TOKENS = 80


class Tail:
    def __init__(
        self, history: Sequence[Message], limits: Limits, tokens: list[int], chars: list[int]
    ) -> None:
        self._history, self._limits = history, limits
        # Each message's size as it now stands in the prompt.
        self.tokens, self.chars = tokens, chars
        self.pins = Pins(history, limits)
        self._documents: set[int] = set()
        # What the pins cost, and what is set aside for the summary's list of calls.
        self.pinned_tokens = self.calls_tokens = 0
        # Positions in the history.
        self.start = self._end = self.protected_start = 0
        # Positions in `steps`: the tail's first, the running turn's first, and the first that must stay.
        self.steps: list[Step] = []
        self.first = self.turn = self.protected = 0
        self._tokens = self._chars = self._turns = self._protected_tokens = self._protected_chars = 0

    def append(self, step: Step) -> None:
        position = len(self.steps)
        self.steps.append(step)
        self._end = step.messages.stop
        if step.opens_turn:
            self.turn = position
            self._turns += 1
        # A turn's latest round stays protected, whatever follows it in that turn.
        if step.kind in (Kind.QUESTION, Kind.PREFACE, Kind.ROUND) or (
            step.kind is Kind.ANSWER and self.steps[self.protected].kind is not Kind.ROUND
        ):
            self.protected, self.protected_start = position, step.messages.start
            self._protected_tokens = self._protected_chars = 0
        for index in step.messages:
            self._count(index, self.tokens[index], self.chars[index])
        if self.pins.see(step):
            self._weigh_documents()

    def size(self) -> Size:
        # Pins count in tokens only: a long task must not use up a ceiling in characters for good.
        tokens = self._tokens + self.pinned_tokens + self.calls_tokens
        return Size(tokens, self._end - self.start, self._chars, self._turns)

    def staying(self, bound: Size) -> tuple[int, Size]:
        """The first step that must stay, and the size that is left if all before it go."""
        # Before its first round, a turn holds only a question and what that rests on. Spare it if it fits.
        if self.first <= self.turn and self.steps[self.protected].kind is not Kind.ROUND:
            kept = slice(self.steps[self.turn].messages.start, self._end)
            size = self._size_from(kept.start, sum(self.tokens[kept]), sum(self.chars[kept]))
            if not size.exceeds(bound):
                return self.turn, size
        size = self._size_from(self.protected_start, self._protected_tokens, self._protected_chars)
        return self.protected, size

    def latest_answer(self) -> int | None:
        """The answer before the running turn, if its turn is the only other one that is left."""
        if self.first < self.turn and self._turns - self.steps[self.first].opens_turn == 1:
            step = self.steps[self.turn - 1]
            return step.messages.start if step.kind is Kind.ANSWER else None
        return None

    def drop(self) -> range:
        """Drop the oldest turn whole, or the oldest step of the running one. Gives the messages that went."""
        start = self.start
        self._drop_step()
        while self.first < self.turn and not self.steps[self.first].opens_turn:
            self._drop_step()
        self.pinned_tokens = self.pins.tokens(self.start)
        return range(start, self.start)

    def resize(self, index: int, tokens: int, chars: int) -> None:
        if self.start <= index < self._end:
            self._count(index, tokens - self.tokens[index], chars - self.chars[index])
        self.tokens[index], self.chars[index] = tokens, chars

    def _weigh_documents(self) -> None:
        """Those that stay in any case count in tokens only, as pins do."""
        before, self._documents = self._documents, self.pins.documents
        for index in before ^ self._documents:
            self.resize(index, self.tokens[index], self._history[index].chars if index in before else 0)

    def _drop_step(self) -> None:
        step = self.steps[self.first]
        self.calls_tokens = self._calls_tokens_with(step.messages)
        for index in step.messages:
            self._count(index, -self.tokens[index], -self.chars[index])
            self.pins.offer(index, step.kind)
        self.first += 1
        self._turns -= step.opens_turn
        self.start = step.messages.stop
        if self.steps[self.first].opens_turn:
            self.pins.end_turn()

    def _size_from(self, start: int, tokens: int, chars: int) -> Size:
        tokens += self.pins.least_tokens(start) + self._calls_tokens_with(range(self.start, start))
        return Size(tokens, self._end - start, chars, 1)

    def _calls_tokens_with(self, dropped: range) -> int:
        """At most what the summary's list of calls needs, once these messages have gone too."""
        listed_tokens = sum(
            message.text_tokens if message.role == "tool" else _LISTED_CALL_TOKENS * len(message.call_ids)
            for message in self._history[dropped.start : dropped.stop]
        )
        return min(self._limits.calls_tokens, self.calls_tokens + listed_tokens)

    def _count(self, index: int, tokens: int, chars: int) -> None:
        self._tokens += tokens
        self._chars += chars
        if index >= self.protected_start:
            self._protected_tokens += tokens
            self._protected_chars += chars
