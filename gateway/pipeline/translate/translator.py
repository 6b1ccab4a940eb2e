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
from gateway.protocol.jsontext import NULL
from gateway.protocol.reading import Fields, read
from gateway.protocol.request import SplitBody


class Thinking(NamedTuple):
    """What a request asks for. None leaves it to the model."""

    is_on: bool | None
    effort: str | None
    # What the client calls the effort.
    effort_param: str


class Translator(Encoder):
    id_prefix: str
    # How a call asks to be cut when it does not fit, and the tools whose results it wants never cleared.
    cut_request: str
    kept_tools: frozenset[str] = frozenset()
    # Known once the request is read.
    _thinking: Thinking

    def __init__(self, request_id: str, tenant: str, counts_only: bool) -> None:
        self.response_id = self.id_prefix + request_id
        self._request_id, self._tenant, self._counts_only = request_id, tenant, counts_only
        # The names of hints that the request gave and that have no effect. The client is told them.
        self.ignored: set[str] = set()
        self._answer = Answer(request_id)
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
        fields, thinking = dict(chat), self._thinking
        added = capabilities.thinking_fields(thinking.is_on, thinking.effort)
        if (
            thinking.effort
            and added.get("reasoning_effort") is None
            and not (added and thinking.effort == "none")
        ):
            self.ignored.add(thinking.effort_param)
        if thinking.is_on is not None and not added:
            self.ignored.add("thinking")
        if (name := "chat_template_kwargs") in added and chat.get(name, NULL) != NULL:
            added[name] |= read(chat[name], dict[str, Raw], name)
        return fields | {name: Raw(msgspec.json.encode(value)) for name, value in added.items()}

    async def whole(self, reply: Parsed) -> bytes:
        self._answer.add(reply[0])
        for _ in self._answer.steps(ended=True):
            pass
        return msgspec.json.encode(await self._finish())

    def events(self, chunks: Iterable[Parsed], last: bool) -> bytes:
        for chunk, _ in chunks:
            self._answer.add(chunk)
        events = [] if self._has_begun else list(self._opening())
        self._has_begun = True
        for step in self._answer.steps(last):
            events += self._block_events(step)
        return self._encoded(events)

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
    async def _finish(self) -> Json:
        """The whole answer. Once this returns, the client may hear of it."""

    @abstractmethod
    def _opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def _block_events(self, step: BlockEvent) -> Iterator[Json]: ...

    @abstractmethod
    def _closing(self, whole: Json) -> Iterator[Json]: ...

    @abstractmethod
    def _failing(self, error: ApiError) -> Iterator[Json]: ...
