"""Stored responses, as calls and routes use them. Nothing is cached, so all gateways agree at once."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct, field
from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError

from gateway.api.errors import ApiError, too_large
from gateway.config import Settings
from gateway.dialects.chat import Json
from gateway.dialects.reading import read
from gateway.dialects.responses.items import Heading
from gateway.dialects.responses.output import origin_of
from gateway.jsontext import decode_fields
from gateway.ledger.tables import DAY_S
from gateway.store import responses
from gateway.store.errors import reason
from gateway.store.sql import is_sqlite

log = logging.getLogger(__name__)

T = TypeVar("T")

_TIMEOUT_S = 10.0
_THREADS = 4


class _Head(Struct, tag_field="version", tag=1):
    """What a client may change on every call, so it is kept apart from the items that only grow."""

    instructions: str | None = field(name="instructions")
    tools: list[Raw] = field(name="tools")
    leading: list[Raw] = field(name="leading")


class _Body(Struct):
    output: list[Raw] = field(name="output")


class Archive:
    def __init__(self, database: Engine, settings: Settings) -> None:
        self._database = database
        self._keep_s, self._max_bytes = settings.response_days * DAY_S, settings.max_body_bytes
        self.is_on = bool(self._keep_s)
        # Threads of their own, so that a store that hangs holds up no other work.
        self._readers = ThreadPoolExecutor(_THREADS)
        self._writers = ThreadPoolExecutor(1 if is_sqlite(database) else _THREADS)

    def require(self, param: str) -> None:
        if not self.is_on:
            message = f"`{param}` needs stored responses, and the operator has set `response_days` to 0."
            raise ApiError(400, message, code="responses_not_stored", param=param)

    async def conversation(
        self, tenant: str, previous_id: str | None, items: Sequence[Raw], references: Mapping[int, str]
    ) -> list[Raw]:
        """The items of the previous response, then the request's own with each reference replaced."""
        whole = list(items)
        if references:
            self.require(f"input[{min(references)}]")
            for index, item in (await self._run(partial(self._referred, tenant, references))).items():
                whole[index] = item
        if previous_id:
            self.require("previous_response_id")
            if (earlier := await self._run(partial(self._items, tenant, previous_id, True))) is None:
                message = f"The previous response {_gone(previous_id)}"
                raise ApiError(400, message, code="previous_response_not_found", param="previous_response_id")
            whole = earlier + whole
        if sum(map(len, whole)) > self._max_bytes:
            raise too_large(
                f"With its stored items, the request is over the limit of {self._max_bytes:,} bytes."
            )
        return whole

    async def save(self, tenant: str, response: Json, items: Sequence[Raw]) -> None:
        """It is committed when this returns."""
        await self._run(partial(self._save, tenant, response, items), self._writers)

    async def response(self, tenant: str, response_id: str) -> bytes:
        self.require("response_id")
        found = await self._run(partial(responses.load, self._database, tenant, response_id, False))
        if found is None:
            raise _not_found(response_id)
        head = msgspec.json.decode(found.head, type=_Head)
        body = decode_fields(found.body)
        return msgspec.json.encode({**body, "instructions": head.instructions, "tools": head.tools})

    async def input_items(self, tenant: str, response_id: str) -> list[Raw]:
        self.require("response_id")
        if (items := await self._run(partial(self._items, tenant, response_id, False))) is None:
            raise _not_found(response_id)
        return items

    async def delete(self, tenant: str, response_id: str) -> None:
        if not await self._run(partial(responses.delete, self._database, tenant, response_id), self._writers):
            self.require("response_id")
            raise _not_found(response_id)

    def close(self) -> None:
        for pool in (self._readers, self._writers):
            pool.shutdown(wait=False, cancel_futures=True)

    def _save(self, tenant: str, response: Json, items: Sequence[Raw]) -> None:
        roles = (read(raw, Heading, "input").role for raw in items)
        start = next(
            (n for n, role in enumerate(roles) if role not in ("system", "developer")), len(items) - 1
        )
        head = _Head(response["instructions"], response["tools"], list(items[:start]))
        body = {name: value for name, value in response.items() if name not in _Head.__struct_encode_fields__}
        kept = responses.Kept(msgspec.json.encode(body), msgspec.json.encode(head), items[start:])
        responses.save(self._database, tenant, response["id"], kept, time.time() + self._keep_s)

    def _items(self, tenant: str, response_id: str, with_output: bool) -> list[Raw] | None:
        if (found := responses.load(self._database, tenant, response_id, True)) is None:
            return None
        output = msgspec.json.decode(found.body, type=_Body).output if with_output else ()
        return [*msgspec.json.decode(found.head, type=_Head).leading, *found.items, *output]

    def _referred(self, tenant: str, references: Mapping[int, str]) -> dict[int, Raw]:
        origins = {index: origin_of(item_id) or ("", 0) for index, item_id in references.items()}
        bodies = responses.bodies(
            self._database, tenant, {response_id for response_id, _ in origins.values()}
        )
        outputs = {name: msgspec.json.decode(body, type=_Body).output for name, body in bodies.items()}
        for index, (response_id, place) in origins.items():
            if place >= len(outputs.get(response_id, ())):
                message = f"The output item {_gone(references[index])}"
                raise ApiError(400, message, code="item_not_found", param=f"input[{index}]")
        return {index: outputs[response_id][place] for index, (response_id, place) in origins.items()}

    async def _run(self, work: Callable[[], T], pool: ThreadPoolExecutor | None = None) -> T:
        try:
            future = asyncio.get_running_loop().run_in_executor(pool or self._readers, work)
            return await asyncio.wait_for(future, _TIMEOUT_S)
        except (TimeoutError, SQLAlchemyError) as error:
            log.warning("stored responses cannot be reached: %s", reason(error))
            message = (
                "The store of responses is away. A call with `store: false` and no stored item needs none."
            )
            raise ApiError(503, message, code="store_unavailable", headers={"retry-after": "1"}) from None


def _gone(name: str) -> str:
    return f"`{name[:100]}` was not found. It was never stored, has expired or was deleted."


def _not_found(response_id: str) -> ApiError:
    return ApiError(404, f"The response {_gone(response_id)}", code="response_not_found", param="response_id")
