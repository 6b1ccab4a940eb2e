"""A gateway's side of the cluster. It talks to its own server while it leads, or has no leader."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from gateway.cluster.messages import End, Message, Refused, Sync
from gateway.protocol.errors import ApiError

M = TypeVar("M", bound=Message)
Send = Callable[[int, Message], None]


class ClusterClient:
    def __init__(self) -> None:
        # None between two leaders.
        self._send: Send | None = None
        self.is_following = self.is_leader = False
        # Those that act as one, and those among them with other settings.
        self.gateways, self.differing = 1, 0
        self.next_number = itertools.count(1).__next__
        self.on_attach: list[Callable[[], None]] = []
        # What a new leader must be sent: each open question, and each call that holds a slot or a replica.
        self.open: dict[int, Message] = {}
        self._answers: dict[int, asyncio.Future[Message]] = {}
        self._handlers: dict[type[Message], Callable[[int, Any], None]] = {Sync: self.tell}

    def on(self, kind: type[M], handler: Callable[[int, M], None]) -> None:
        self._handlers[kind] = handler

    def attach(self, send: Send | None, is_following: bool) -> None:
        self._send, self.is_following = send, is_following
        if send:
            for retell in self.on_attach:
                retell()
            # What is held comes first, so that no question is answered without it.
            for number, message in sorted(self.open.items(), key=lambda item: item[0] in self._answers):
                send(number, message)

    def tell(self, number: int, message: Message) -> None:
        if self._send:
            self._send(number, message)

    def post(self, number: int, question: Message) -> asyncio.Future[Message]:
        """The answer comes from whoever decides by then. Unless it has come, `end` must follow."""
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        self.open[number] = question
        self.tell(number, question)
        return answer

    def postpone(self, number: int, word: Message) -> asyncio.Future[Message]:
        """Wake the asker with `word`. The question stays open, and its answer comes in the new future."""
        if not (asker := self._answers[number]).done():
            asker.set_result(word)
        answer = self._answers[number] = asyncio.get_running_loop().create_future()
        return answer

    async def ask(self, question: Message, kind: type[M], number: int = 0) -> M:
        number = number or self.next_number()
        try:
            return expect(await self.post(number, question), kind)
        except BaseException:
            self.end(number, End())
            raise

    def end(self, number: int, end: End) -> None:
        self.open.pop(number, None)
        self._answers.pop(number, None)
        self.tell(number, end)

    def hear(self, number: int, message: Message) -> None:
        if handler := self._handlers.get(type(message)):
            handler(number, message)
        elif answer := self._answers.pop(number, None):
            del self.open[number]
            if not answer.done():
                answer.set_result(message)


def expect(answer: Message, kind: type[M]) -> M:
    if isinstance(answer, Refused):
        raise ApiError(answer.status, answer.message, code=answer.code, headers=answer.headers)
    assert isinstance(answer, kind)
    return answer
