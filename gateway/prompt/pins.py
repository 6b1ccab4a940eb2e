"""The messages that stay in the prompt after the window has passed them."""

from collections import OrderedDict
from collections.abc import Sequence

from gateway.conversation.message import Message
from gateway.conversation.outline import Kind
from gateway.prompt.limits import Limits


class _Shelf:
    """The newest messages that fit a budget. A repeated message counts once."""

    def __init__(self, history: Sequence[Message], max_tokens: int) -> None:
        self._history, self._max_tokens = history, max_tokens
        self.held: OrderedDict[bytes, int] = OrderedDict()
        self.tokens = 0

    def add(self, index: int) -> None:
        message = self._history[index]
        if message.digest in self.held:
            self.tokens -= self._history[self.held.pop(message.digest)].tokens
        self.held[message.digest] = index
        self.tokens += message.tokens
        # Never keep an older message without the newer ones, which may overrule it.
        while self.tokens > self._max_tokens:
            self.tokens -= self._history[self.held.popitem(last=False)[1]].tokens

    def clear(self) -> None:
        self.held.clear()
        self.tokens = 0


class Pins:
    """Told of each message as it leaves the window, oldest first."""

    def __init__(self, history: Sequence[Message], limits: Limits) -> None:
        self._history, self._task_tokens = history, limits.task_tokens
        self._task: int | None = None
        self._instructions = _Shelf(history, limits.standing_tokens)
        # Of the turn that the window starts in: what came before its question, the question, and steering.
        self._context = _Shelf(history, limits.task_tokens)
        self._question: int | None = None
        self._steering = _Shelf(history, limits.standing_tokens)
        self._shelves = (self._instructions, self._context, self._steering)

    def offer(self, index: int, kind: Kind) -> None:
        role = self._history[index].role
        if role == "system":
            self._instructions.add(index)
        if role == "user" and self._task is None:
            self._task = index
        if role == "user" and kind is Kind.QUESTION:
            self._question = index
        elif role != "tool" and kind in (Kind.SYSTEM, Kind.PREFACE) and self._question is None:
            self._context.add(index)
        elif role == "user":
            self._steering.add(index)

    def end_turn(self) -> None:
        self._context.clear()
        self._question = None
        self._steering.clear()

    def release_all_but_task(self) -> None:
        self.end_turn()
        self._instructions.clear()

    def tokens(self, latest_user: int | None) -> int:
        """At least what the pins cost, without a walk over them: a message pinned twice may count twice."""
        named = self._named(latest_user).items()
        named_tokens = sum(self._history[index].tokens_within(allowance) for index, allowance in named)
        return named_tokens + sum(shelf.tokens for shelf in self._shelves)

    def allowances(self, latest_user: int | None) -> dict[int, int]:
        """By position, oldest first, the tokens of text that each pinned message keeps.

        `latest_user` is the latest user message, if the window has passed it.
        """
        shelved = {
            index: self._history[index].text_tokens for s in self._shelves for index in s.held.values()
        }
        return dict(sorted((self._named(latest_user) | shelved).items()))

    def _named(self, latest_user: int | None) -> dict[int, int]:
        pins = {} if self._task is None else {self._task: self._task_tokens}
        whole = [index for index in (self._question, latest_user) if index is not None]
        return pins | {index: self._history[index].text_tokens for index in whole}
