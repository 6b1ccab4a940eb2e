"""One Responses call."""

import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import count

from msgspec import Raw

from gateway.pipeline.body import SMALL_BYTES
from gateway.pipeline.inflight import Hold
from gateway.pipeline.translate.translator import ThinkingWish, Translator
from gateway.protocol.answer import BlockEvent
from gateway.protocol.chat import Json
from gateway.protocol.errors import ApiError
from gateway.protocol.reading import read
from gateway.protocol.request import SplitBody, check_count, split_fields
from gateway.protocol.responses.items import Heading
from gateway.protocol.responses.output import Output, usage
from gateway.protocol.responses.request import as_chat, read_request, repeated
from gateway.protocol.responses.tools import Tools
from gateway.state.archive import Archive
from gateway.tasks import in_thread_if_large

_PARAMS = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text.format"}
_CUT_BY = {"length": "max_output_tokens", "content_filter": "content_filter"}


class ResponsesTranslator(Translator):
    cut_request = '`truncation: "auto"`'

    def __init__(self, request_id: str, tenant: str, archive: Archive, hold: Hold, counts_only: bool) -> None:
        super().__init__(f"resp_{request_id}", request_id)
        self._request_id, self._tenant, self._archive = request_id, tenant, archive
        self._hold, self._counts_only, self._created_s = hold, counts_only, time.time()
        self._numbers = count()

    async def chat_body(self, body: bytes) -> SplitBody:
        references = await in_thread_if_large(len(body), partial(self._read, body))
        options, archive = self._options, self._archive
        if options.store:
            archive.require("store")
        self._stores = archive.is_on and options.store is not False
        self._items = await archive.conversation(
            self._tenant, options.previous_response_id, options.items, references
        )
        check_count("input", len(self._items))
        # A short request can bring back a long conversation.
        if (items_bytes := sum(map(len, self._items))) > SMALL_BYTES:
            self._hold.grow_to(items_bytes)
        if self._stores and not self._counts_only:
            # What it takes from the store may be stored anew, as under another first item.
            taken_bytes = max(0, items_bytes - sum(map(len, options.items)))
            await archive.reserve(self._request_id, self._tenant, len(body) + taken_bytes)
        translate = partial(as_chat, self._fields, options, self._output.tools, self._items, self.ignored)
        return await in_thread_if_large(len(body) + items_bytes, translate)

    def count(self, tokens: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": tokens}

    def own_words(self, error: ApiError) -> ApiError:
        param = _PARAMS.get(error.param or "") if error.code != "unsupported_parameter" else None
        return ApiError(error.status, error.message, code=error.code, param=param) if param else error

    def _wish(self) -> ThinkingWish:
        return ThinkingWish(None, self._options.reasoning.effort, "reasoning.effort")

    def _read(self, body: bytes) -> dict[int, str]:
        self._fields = split_fields(body)
        self._options = read_request(self._fields)
        self._output = Output(self._request_id, Tools(self._options.tools, self.ignored))
        return _references(self._options.items)

    async def _finish(self) -> Json:
        answer = self._answer
        response = self._response("incomplete" if answer.is_cut else "completed") | {
            "completed_at": None if answer.is_cut else int(time.time()),
            "output": [self._output.item(block) for block in answer.blocks],
            "usage": usage(answer.tokens),
        }
        if reason := _CUT_BY.get(answer.finish_reason or ""):
            response["incomplete_details"] = {"reason": reason}
        response |= self.added_fields() | ({"truncation": "auto"} if self.removed else {})
        if self._stores:
            response["store"] = await self._archive.save(self._tenant, response, self._items, self._created_s)
        return response

    def _opening(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield {"type": f"response.{name}", "response": self._response("in_progress")}

    def _tell(self, step: BlockEvent) -> Iterator[Json]:
        return self._output.events(step)

    def _closing(self, whole: Json) -> Iterator[Json]:
        yield {"type": f"response.{whole['status']}", "response": whole}

    def _failing(self, error: ApiError) -> Iterator[Json]:
        if not self._has_begun:
            yield from self._opening()
        # OpenAI's SDK raises at an event with an `error`, and Codex reads only the failed response.
        told = error.for_openai()
        yield {**told["error"], **told, "type": "error"}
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


def _references(items: Sequence[Raw]) -> dict[int, str]:
    """By position, the ids that stand for stored items."""
    headings = (read(raw, Heading, f"input[{index}]") for index, raw in enumerate(items))
    return {index: item.id or "" for index, item in enumerate(headings) if item.kind == "item_reference"}
