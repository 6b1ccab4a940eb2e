"""Stored responses, as calls and routes use them. Nothing is cached, so all gateways agree at once."""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from msgspec import Raw, Struct, field
from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError

from gateway.config.settings import Settings
from gateway.ledger.tables import DAY_S
from gateway.protocol.chat import Json
from gateway.protocol.errors import ApiError, too_large
from gateway.protocol.jsontext import decode_fields
from gateway.protocol.reading import read
from gateway.protocol.responses.items import Heading
from gateway.protocol.responses.output import origin_of
from gateway.state import responses
from gateway.store.disk import folder_of, has_room_for_text, reserve_lent
from gateway.store.errors import reason
from gateway.store.quota import stored_bytes
from gateway.store.scrub import empty_log
from gateway.store.sql import is_sqlite

log = logging.getLogger(__name__)

T = TypeVar("T")

_TIMEOUT_S = 10.0
_THREADS = 4
# How long a deletion's answer waits for its text to leave SQLite's log, and the pause between tries.
SCRUB_WAIT_S, _SCRUB_PAUSE_S = 2.0, 0.4
_WAY_OUT = "Send `store: false`, with which a call stores nothing"


class _Head(Struct, tag_field="version", tag=1):
    """What a client may change on every call, so it is kept apart from the items that only grow."""

    instructions: str | None = field(name="instructions")
    tools: list[Raw] = field(name="tools")
    leading: list[Raw] = field(name="leading")


class _Body(Struct):
    output: list[Raw] = field(name="output")


class Archive:
    def __init__(self, database: Engine, settings: Settings) -> None:
        self._database, self._settings = database, settings
        self._keep_s, self._max_bytes = settings.response_days * DAY_S, settings.max_body_bytes
        self.is_on = bool(self._keep_s)
        # Threads of their own, so that a store that hangs holds up no other work.
        self._readers = ThreadPoolExecutor(_THREADS)
        self._writers = ThreadPoolExecutor(1 if is_sqlite(database) else _THREADS)
        self._scrubber, self._closed = ThreadPoolExecutor(1), threading.Event()
        # The most that calls in progress will store: by request, and in all by tenant.
        self._reservations: dict[str, tuple[str, int]] = {}
        self._reserved_bytes = Counter[str]()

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

    async def reserve(self, request_id: str, tenant: str, size_bytes: int) -> None:
        """Refuse a call that could not be stored, before an engine works on it. `release` must follow."""
        self._reservations[request_id] = tenant, size_bytes
        self._reserved_bytes[tenant] += size_bytes
        # Read before the store is, or a call that ended in between would be counted in neither.
        own_bytes, all_bytes = self._reserved_bytes[tenant], self._reserved_bytes.total()
        used_bytes, has_room = await self._run(partial(self._room, tenant, all_bytes))
        limits = self._settings.tenant(tenant)
        if used_bytes + own_bytes > limits.quota_bytes:
            raise _over_quota(used_bytes, limits.stored_mb, used_bytes + size_bytes <= limits.quota_bytes)
        if not has_room:
            message = f"The gateway's disk is too full to store a response. {_WAY_OUT}."
            raise ApiError(507, message, code="storage_full", param="store")

    def release(self, request_id: str) -> None:
        if reservation := self._reservations.pop(request_id, None):
            self._reserved_bytes[reservation[0]] -= reservation[1]

    async def save(self, tenant: str, response: Json, items: Sequence[Raw], began_s: float) -> bool:
        """It is committed when this returns, unless the tenant has been forgotten since `began_s`."""
        return await self._run(partial(self._save, tenant, response, items, began_s), self._writers)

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
        if not await self._run(partial(self._delete, tenant, response_id), self._writers):
            self.require("response_id")
            raise _not_found(response_id)
        scrub = asyncio.get_running_loop().run_in_executor(self._scrubber, self._scrub)
        if not (await asyncio.wait([scrub], timeout=SCRUB_WAIT_S))[0]:
            log.warning("a deleted response stays in SQLite's log until another program stops reading")

    def close(self) -> None:
        self._closed.set()
        for pool in (self._readers, self._writers, self._scrubber):
            pool.shutdown(wait=False, cancel_futures=True)

    def _room(self, tenant: str, size_bytes: int) -> tuple[int, bool]:
        with self._database.connect() as connection:
            return stored_bytes(connection, tenant), has_room_for_text(connection, size_bytes)

    def _delete(self, tenant: str, response_id: str) -> bool:
        with reserve_lent(folder_of(self._database)):
            deleted = responses.delete(self._database, tenant, response_id)
            if deleted:
                # Now, so that the reserve gets back the room that the log took.
                with suppress(SQLAlchemyError):
                    empty_log(self._database)
        return deleted

    def _scrub(self) -> None:
        while not self._closed.is_set():
            with suppress(SQLAlchemyError):
                if empty_log(self._database):
                    return
            self._closed.wait(_SCRUB_PAUSE_S)

    def _save(self, tenant: str, response: Json, items: Sequence[Raw], began_s: float) -> bool:
        roles = (read(raw, Heading, "input").role for raw in items)
        start = next(
            (n for n, role in enumerate(roles) if role not in ("system", "developer")), len(items) - 1
        )
        head = _Head(response["instructions"], response["tools"], list(items[:start]))
        body = {name: value for name, value in response.items() if name not in _Head.__struct_encode_fields__}
        kept = responses.StoredResponse(msgspec.json.encode(body), msgspec.json.encode(head), items[start:])
        return responses.save(
            self._database, tenant, response["id"], kept, began_s, time.time() + self._keep_s
        )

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
        except (OSError, SQLAlchemyError) as error:
            log.warning("stored responses cannot be reached: %s", reason(error))
            message = (
                "The store of responses is away. A call with `store: false` and no stored item needs none."
            )
            raise ApiError(503, message, code="store_unavailable", headers={"retry-after": "1"}) from None


def _over_quota(used_bytes: int, quota_mb: int, is_passing: bool) -> ApiError:
    """It is passing if the call would fit but for the tenant's other calls in progress."""
    message = (
        f"This key's tenant has stored {used_bytes / 2**20:,.1f} MiB of responses, transcripts and "
        f"summaries, and {'its calls in progress' if is_passing else 'this call'} could take it past its "
        f"quota of {quota_mb:,} MiB. {_WAY_OUT}, delete stored responses, or ask the operator to raise "
        "`stored_mb`."
    )
    status, headers = (429, {"retry-after": "1"}) if is_passing else (403, {})
    return ApiError(status, message, code="storage_quota_exceeded", param="store", headers=headers)


def _gone(name: str) -> str:
    return f"`{name[:100]}` was not found. It was never stored, has expired or was deleted."


def _not_found(response_id: str) -> ApiError:
    return ApiError(404, f"The response {_gone(response_id)}", code="response_not_found", param="response_id")
