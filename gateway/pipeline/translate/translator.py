"""One call in another dialect: its request on the way in, and its answer on the way out."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Raw

from gateway.pipeline.translate.histories import TranslatedHistory, Writer
from gateway.prompt.capabilities import Capabilities
from gateway.protocol.answer import Answer, BlockEvent
from gateway.protocol.chat import HistoryWriter, Json, ModelSupport
from gateway.protocol.chunk import Parsed
from gateway.protocol.encoder import Encoder
from gateway.protocol.errors import ApiError
from gateway.protocol.hosted_tools import with_tools_notice
from gateway.protocol.jsontext import NULL
from gateway.protocol.places import Place, in_tool
from gateway.protocol.reading import Fields, read
from gateway.protocol.removal import LeftOut
from gateway.protocol.request import SplitBody
from gateway.protocol.tools import Hosted, Offer, Tool, ToolChange, ToolState

# From a model's name in a request.
SupportOf = Callable[[str], ModelSupport]


class Thinking(NamedTuple):
    """What a request asks for. None leaves it to the model."""

    is_on: bool | None
    effort: str | None
    # What the client calls the effort.
    effort_param: str
    # What it calls the field that turns thinking on and off.
    switch_param: str

    def parameters(self, chat: Fields, capabilities: Capabilities) -> dict[str, str]:
        """The client's names for the chat fields that thinking becomes, but for those that it sent itself."""
        is_switched = self.is_on is not None
        by_switch = is_switched and not capabilities.switch and not (self.is_on and self.effort)
        names = {
            "reasoning_effort": self.switch_param if by_switch else self.effort_param,
            "chat_template_kwargs": self.switch_param
            if is_switched or self.effort != "none"
            else self.effort_param,
        }
        return {name: own for name, own in names.items() if chat.get(name, NULL) == NULL}


class Translator(Encoder):
    id_prefix: str
    # How a call asks to be cut when it does not fit, and the tools whose results it wants never cleared.
    cut_request: str
    kept_tools: frozenset[str] = frozenset()
    # Known once the request is read.
    _thinking: Thinking
    _history: TranslatedHistory
    _support: ModelSupport
    # The system message that a field of the request gave, if one did.
    _head: HistoryWriter
    _offer: Offer

    def __init__(self, request_id: str, tenant: str, counts_only: bool) -> None:
        self.response_id = self.id_prefix + request_id
        self._request_id, self._tenant, self._counts_only = request_id, tenant, counts_only
        # The names of hints that the request gave and that have no effect. The client is told them.
        self.ignored: set[str] = set()
        self._answer = Answer()
        self._has_begun = False
        self.left_out = LeftOut()
        # By chat field, the client's field that decides it.
        self._parameters: dict[str, str] = {}

    @abstractmethod
    async def chat_body(self, body: bytes, support_of: SupportOf) -> SplitBody:
        """The chat request that this one stands for."""

    @abstractmethod
    def count(self, tokens: int) -> Json:
        """The answer to a request for the prompt's size."""

    @property
    def front_tools(self) -> Raw | None:
        """Those that the template is to write, if they are not the chat request's."""
        front, tools = self._offer.front, self._offer.callable
        return None if front == tools else Raw(msgspec.json.encode([tool.definition for tool in front]))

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
        self._parameters = thinking.parameters(chat, capabilities)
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

    def own_place(self, place: Place) -> Place:
        """A place in the chat request, as one in the request that was sent. Only a miss pays for it."""
        if not (found := place.in_chat()):
            return Place(self._parameters.get(place.name or "", place.name))
        name, index, field = found
        if name == "tools":
            return self._tool_place(index, place.character)
        head = self._head.origins()
        # A system message that was taken away has no place but the first.
        index = min(index, len(head) + len(self._history.messages) - 1)
        origin = head[index] if index < len(head) else self._history.origin(index - len(head))
        return origin.locate(field, place.character)

    def _tool_place(self, index: int, character: int | None) -> Place:
        if index < len(front := self._offer.front):
            tool = self._history.placed(front[index])
            return Place(tool.place, character and in_tool(character, tool.definition, tool.written))
        # It is gone from the end. After a namespace, that may be the namespace's end or the list's.
        last = Place(front[-1].place).in_chat() if front else ("tools", -1)
        return Place(f"tools[{last[1] + 1}]" if last else "tools")

    def _write_history(
        self,
        write: Writer,
        entries: Sequence[Raw],
        first: int,
        tools: Sequence[Tool | Hosted],
        deferred: Mapping[str, Tool],
    ) -> ToolState:
        """Gives the tools as they stand at its end."""
        self._history = TranslatedHistory(self._tenant, write, entries, first, self._support, deferred)
        self.ignored |= self._history.ignored
        state = ToolState(tools, deferred)
        for change in self._history.changes:
            if isinstance(change, ToolChange):
                state.apply(change, self._support.takes_later_tools)
        return state

    def _chat_messages(self, offer: Offer) -> list[Raw]:
        self._offer, has_added_message = offer, False
        head = self._head.messages()
        messages = head + self._history.messages
        if offer.front_hosted:
            messages, has_added_message = with_tools_notice(messages, [h.kind for h in offer.front_hosted])
        unreadable_parts = self._head.unreadable_parts(len(head)) + self._history.unreadable_parts
        self.left_out = LeftOut(unreadable_parts, tuple(h.kind for h in offer.hosted), has_added_message)
        return messages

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
