"""The messages that stay in the prompt after the window has passed them."""

from collections import OrderedDict, deque
from collections.abc import Sequence

from gateway.conversation.outline import Kind, Step
from gateway.prompt.window.limits import Limits
from gateway.protocol.message import Message

# So many fill the context, and the call is refused.
_MAX_DOCUMENTS = 4


class _NewestMessages:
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
    """Told of each message as it enters the window, and as it leaves.

    `start` is always where the window starts.
    """

    def __init__(self, history: Sequence[Message], limits: Limits) -> None:
        self._history, self._limits = history, limits
        self._task: int | None = None
        # The user's newest documents, which were sent together, and the running turn's in system messages.
        self._documents: deque[int] = deque(maxlen=_MAX_DOCUMENTS)
        self._system_documents: deque[int] = deque(maxlen=_MAX_DOCUMENTS)
        self._are_documents_read = False
        self._latest_user: int | None = None
        self._latest_question: int | None = None
        self._instructions = _NewestMessages(history, limits.standing_tokens)
        # Of the turn that the window starts in: what came before its question, the question, and steering.
        self._context = _NewestMessages(history, limits.task_tokens)
        self._question: int | None = None
        self._steering = _NewestMessages(history, limits.standing_tokens)
        self._budgeted = (self._instructions, self._context, self._steering)

    @property
    def documents(self) -> set[int]:
        """Those that must stay whole."""
        return {*self._documents, *self._system_documents}

    def see(self, step: Step) -> bool:
        """Whether the documents that must stay may have changed."""
        has_changed = step.opens_turn and bool(self._system_documents)
        if has_changed:
            self._system_documents.clear()
        for index in step.messages:
            role = self._history[index].role
            if role == "assistant":
                self._are_documents_read = True
            elif role == "user":
                self._latest_user = index
                self._task = index if self._task is None else self._task
                self._latest_question = index if step.kind is Kind.QUESTION else self._latest_question
            if self._is_document(index):
                has_changed = True
                self._add_document(index)
        return has_changed

    def offer(self, index: int, kind: Kind) -> None:
        role = self._history[index].role
        if role == "system" and not self._is_document(index):
            self._instructions.add(index)
        if role == "user" and kind is Kind.QUESTION:
            self._question = index
        elif self._is_document(index):
            return
        elif role != "tool" and kind in (Kind.SYSTEM, Kind.PREFACE) and self._question is None:
            self._context.add(index)
        elif role == "user":
            self._steering.add(index)

    def end_turn(self) -> None:
        self._context.clear()
        self._question = None
        self._steering.clear()

    def release_budgeted(self) -> None:
        self.end_turn()
        self._instructions.clear()

    def tokens(self, start: int) -> int:
        """At least what the pins cost, without a walk over them: a message pinned twice may count twice."""
        return self._named_tokens(start, self._question) + sum(each.tokens for each in self._budgeted)

    def least_tokens(self, start: int) -> int:
        """What they will cost at least, if the window moves on to there, in the running turn."""
        return self._named_tokens(start, self._latest_question) + self._instructions.tokens

    def allowances(self, start: int) -> dict[int, int]:
        """By position, oldest first, the tokens of text that each pinned message keeps."""
        held = {i: self._history[i].text_tokens for each in self._budgeted for i in each.held.values()}
        return dict(sorted((self._named(start, self._question) | held).items()))

    def _add_document(self, index: int) -> None:
        if self._history[index].role == "system":
            return self._system_documents.append(index)
        if self._are_documents_read:
            self._documents.clear()
        self._are_documents_read = False
        return self._documents.append(index)

    def _named_tokens(self, start: int, question: int | None) -> int:
        return sum(self._history[index].tokens_within(n) for index, n in self._named(start, question).items())

    def _named(self, start: int, question: int | None) -> dict[int, int]:
        pins = {} if self._task is None else {self._task: self._limits.task_tokens}
        documents = self.documents
        whole = [index for index in (question, self._latest_user, *documents) if index is not None]
        pins |= {index: self._history[index].text_tokens for index in whole}
        # Half of a document would pass for all of it, so an older one goes whole.
        return {
            index: tokens
            for index, tokens in pins.items()
            if index < start and (index in documents or not self._is_document(index))
        }

    def _is_document(self, index: int) -> bool:
        message = self._history[index]
        return message.role in ("user", "system") and message.tokens > self._limits.document_tokens
