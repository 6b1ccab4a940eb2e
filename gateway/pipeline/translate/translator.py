"""One call in another dialect: its request on the way in, and its answer on the way out."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec
from msgspec import Raw

from gateway.prompt.capabilities import Capabilities
from gateway.protocol.answer import Answer, BlockEvent
from gateway.protocol.chat import Json
from gateway.protocol.chunk import Parsed
from gateway.protocol.encoder import Encoder
from gateway.protocol.errors import ApiError
from gateway.protocol.reading import Fields, read_as
from gateway.protocol.request import SplitBody


class ThinkingWish(NamedTuple):
    """None leaves it to the model."""

    thinking: bool | None
    effort: str | None
    # What the client calls the effort.
    effort_param: str


class Translator(Encoder):
    # How a call asks to be cut when it does not fit, and the tools whose results it wants never cleared.
    cut_request: str
    kept_tools: frozenset[str] = frozenset()

    def __init__(self, response_id: str, serial: str) -> None:
        self.response_id = response_id
        # The names of hints that the request gave and that have no effect. The client is told them.
        self.ignored: set[str] = set()
        self._answer = Answer(serial)
        self._has_begun = False

    @abstractmethod
    async def chat_body(self, body: bytes) -> SplitBody:
        """The chat request that this one stands for."""

    @abstractmethod
    def count(self, tokens: int) -> Json:
        """The answer to a request for the prompt's size."""

    def fitted(
        self, chat: Fields, context_tokens: int, capabilities: Capabilities, provider: str | None
    ) -> Fields:
        """The chat request's fields for the model that it is going to. `provider` is a hosted one's."""
        fields, wish = dict(chat), self._wish()
        # Clients ask for long answers whatever the model, and an engine refuses a limit over its context.
        if (msgspec.json.decode(chat.get("max_tokens", b"null")) or 0) >= context_tokens:
            del fields["max_tokens"]
        added = capabilities.thinking_fields(wish.thinking, wish.effort)
        if wish.effort and added.get("reasoning_effort") is None and not (added and wish.effort == "none"):
            self.ignored.add(wish.effort_param)
        if wish.thinking is not None and not added:
            self.ignored.add("thinking")
        if (name := "chat_template_kwargs") in added:
            added[name] |= read_as(chat.get(name, b"null"), dict[str, Raw] | None, name) or {}
        return fields | {name: Raw(msgspec.json.encode(value)) for name, value in added.items()}

    async def whole(self, reply: Parsed) -> bytes:
        self._answer.add(reply[0])
        for _ in self._answer.steps(ended=True):
            pass
        return msgspec.json.encode(await self._finish())

    def events(self, chunks: Iterable[Parsed], last: bool) -> bytes:
        for chunk, _ in chunks:
            self._answer.add(chunk)
        opening = () if self._has_begun else self._opening()
        self._has_begun = True
        told = (event for step in self._answer.steps(last) for event in self._tell(step))
        return self._encoded(opening) + self._encoded(told)

    async def ending(self) -> bytes:
        return self._encoded(self._closing(await self._finish()))

    def failure(self, error: ApiError) -> bytes:
        return self._encoded(self._failing(error))

    def own_words(self, error: ApiError) -> ApiError:
        """An error about the chat request, as one about the request that was sent."""
        return error

    def _encoded(self, events: Iterable[Json]) -> bytes:
        # JSON that was kept as it was written may hold line breaks, which only stand between its tokens.
        return b"".join(
            b"event: %b\ndata: %b\n\n"
            % (event["type"].encode(), msgspec.json.encode(event).translate(None, b"\r\n"))
            for event in events
        )

    @abstractmethod
    def _wish(self) -> ThinkingWish: ...

    @abstractmethod
    async def _finish(self) -> Json:
        """The whole answer. Once this returns, the client may hear of it."""

    @abstractmethod
    def _opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def _tell(self, step: BlockEvent) -> Iterator[Json]: ...

    @abstractmethod
    def _closing(self, whole: Json) -> Iterator[Json]: ...

    @abstractmethod
    def _failing(self, error: ApiError) -> Iterator[Json]: ...
