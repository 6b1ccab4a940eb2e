"""One Responses call."""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import count

from msgspec import Raw

from gateway.pipeline.body import SMALL_BYTES
from gateway.pipeline.inflight import Hold
from gateway.pipeline.translate.translator import SupportOf, Thinking, Translator
from gateway.prompt.effort import spend
from gateway.protocol.answer import BlockEvent
from gateway.protocol.chat import HistoryWriter, Json, Setting, text_piece
from gateway.protocol.errors import ApiError, too_large
from gateway.protocol.places import Place
from gateway.protocol.request import SplitBody, check_count, split_fields
from gateway.protocol.responses.items import EARLIER, UnresolvedReference, write_items
from gateway.protocol.responses.output import Output, usage
from gateway.protocol.responses.request import apply_settings, as_chat, read_request, repeated
from gateway.protocol.responses.tools import can_load, choose, read_tools
from gateway.protocol.tools import deferred_among
from gateway.state.archive import Archive
from gateway.tasks import in_thread_if_long

_PARAMS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
_CUT_BY = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponsesTranslator(Translator):
    id_prefix = "resp_"
    cut_request = '`truncation: "auto"`'

    def __init__(self, request_id: str, tenant: str, counts_only: bool, archive: Archive, hold: Hold) -> None:
        super().__init__(request_id, tenant, counts_only)
        self._archive, self._hold, self._created_s = archive, hold, time.time()
        self._numbers = count()

    async def chat_body(self, body: bytes, support_of: SupportOf) -> SplitBody:
        await in_thread_if_long(partial(self._read, body, support_of), len(body))
        options, archive, tenant = self._options, self._archive, self._tenant
        if options.store:
            archive.require("store")
        self._stores = archive.is_on and options.store is not False
        previous_id = options.previous_response_id
        earlier = await archive.conversation(tenant, previous_id) if previous_id else []
        try:
            return await self._translate(earlier, options.items)
        except UnresolvedReference:
            return await self._translate(earlier, await archive.resolved(tenant, options.items))

    def count(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def own_words(self, error: ApiError) -> ApiError:
        param = _PARAMS.get(error.param or "") if error.code != "unsupported_parameter" else None
        return ApiError(error.status, error.message, code=error.code, param=param) if param else error

    def own_place(self, place: Place) -> Place:
        name, character = super().own_place(place)
        if name and name.startswith(EARLIER):
            return Place(EARLIER)
        return Place(
            "input" if name == "input[0]" and isinstance(self._options.input, str) else name, character
        )

    def _read(self, body: bytes, support_of: SupportOf) -> None:
        self._fields = split_fields(body)
        self._other_bytes = len(body) - len(self._fields.get("input", b""))
        spend(self._other_bytes)
        self._options = read_request(self._fields)
        self._support = support_of(self._options.model)
        self._head = HistoryWriter(self._support, {})
        if instructions := self._options.instructions:
            self._head.place = "instructions"
            self._head.say("system", [text_piece(instructions, "instructions")])
        self._tools = read_tools(self._options.tools, "tools")

    def _write_chat(self, items: list[Raw], first: int) -> SplitBody:
        options, ignored = self._options, self.ignored
        deferred = deferred_among(self._tools, can_load(self._tools), ignored)
        state = self._write_history(write_items, items, first, self._tools, deferred)
        apply_settings(
            options, (each for each in self._history.changes if isinstance(each, Setting)), ignored
        )
        self._thinking = Thinking(None, options.reasoning.effort, "reasoning.effort", "reasoning.effort")
        self._output = Output(self._request_id, state.known)
        offer, choice = choose(state, options.tool_choice)
        return as_chat(self._fields, options, offer.callable, choice, self._chat_messages(offer), ignored)

    async def _translate(self, earlier: list[Raw], own: list[Raw]) -> SplitBody:
        self._items = items = earlier + own
        check_count("input", len(items))
        if (items_bytes := sum(map(len, items))) > (max_bytes := self._archive.max_bytes):
            raise too_large(f"With its stored items, the request is over the limit of {max_bytes:,} bytes.")
        # A short request can bring back a long conversation.
        if items_bytes > SMALL_BYTES:
            self._hold.grow_to(items_bytes)
        size_bytes = self._other_bytes + items_bytes
        chat = await in_thread_if_long(partial(self._write_chat, items, -len(earlier)), size_bytes)
        if self._stores and not self._counts_only:
            # What it takes from the store may be stored anew, as under another first item.
            await self._archive.reserve(self._request_id, self._tenant, size_bytes)
        return chat

    async def _finish(self) -> Json:
        answer = self._answer
        response = self._response("incomplete" if answer.is_cut else "completed") | {
            "completed_at": None if answer.is_cut else int(time.time()),
            "output": [self._output.item(block) for block in answer.blocks],
            "usage": usage(answer.tokens),
        }
        if reason := _CUT_BY.get(answer.finish_reason or ""):
            response["incomplete_details"] = {"reason": reason}
        response |= self.added_fields() | (
            {"truncation": "auto"} if self.removed and self.removed.is_for_length else {}
        )
        if self._stores:
            response["store"] = await self._archive.save(self._tenant, response, self._items, self._created_s)
        return response

    def _opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self._response("in_progress")}

    def _block_events(self, step: BlockEvent) -> Iterator[Json]:
        return self._output.events(step)

    def _closing(self, whole: Json) -> Iterator[Json]:
        yield {"type": f"response.{whole['status']}", "response": whole}

    def _failing(self, error: ApiError) -> Iterator[Json]:
        if not self._has_begun:
            yield from self._opening()
        # OpenAI's SDK raises at an event with an `error`, and Codex reads only the failed response.
        fields = error.for_openai()
        yield {**fields["error"], **fields, "type": "error"}
        code = {400: "invalid_prompt", 429: "rate_limit_exceeded"}.get(error.status, "server_error")
        failed = self._response("failed") | {
            "store": False,
            "error": {"code": code, "message": error.message},
        }
        yield {"type": "response.failed", "response": failed}

    def _encoded(self, events: Iterable[Json]) -> bytes:
        return super()._encoded(event | {"sequence_number": next(self._numbers)} for event in events)

    def _response(self, status: str) -> Json:
        return {
            "id": self.response_id,
            "object": "response",
            "created_at": int(self._created_s),
            "status": status,
            "model": self._options.model,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "background": False,
            "store": self._stores,
            "instructions": self._options.instructions,
            "tools": self._options.tools,
            **repeated(self._fields),
        }
