"""Stored responses, as calls and routes use them. Each use asks the store, so all gateways agree at once."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

import msgspec
from cachetools import TTLCache
from msgspec import Raw, Struct, field
from sqlalchemy import Engine
from sqlalchemy.exc import SQLAlchemyError

from gateway.config.live import LiveSettings
from gateway.protocol.chat import Json
from gateway.protocol.errors import ApiError
from gateway.protocol.jsontext import decode_fields
from gateway.protocol.reading import read
from gateway.protocol.responses.items import Heading
from gateway.protocol.responses.output import origin_of
from gateway.state.responses import ResponseStore, StoredResponse
from gateway.store.disk import folder_of, has_room_for_text, reserve_lent
from gateway.store.errors import reason
from gateway.store.executor import StoreExecutor
from gateway.store.ledger_tables import DAY_S
from gateway.store.quota import stored_bytes
from gateway.store.scrub import empty_log
from gateway.store.sql import is_sqlite

log = logging.getLogger(__name__)

T = TypeVar("T")

_THREADS = 4
# How long a deletion's answer waits for its text to leave SQLite's log, and the pause between tries.
SCRUB_WAIT_S, _SCRUB_PAUSE_S = 2.0, 0.4
# A tenant that has this much room to spare may use it for so long before the store is asked again.
CREDIT_BYTES, CREDIT_S = 16 * 2**20, 1.0
_WAY_OUT = "Send `store: false`, with which a call stores nothing"


class _Head(Struct, tag_field="version", tag=1):
    """What a client may change on every call, so it is kept apart from the items that only grow."""

    instructions: str | None = field(name="instructions")
    tools: list[Raw] = field(name="tools")
    leading: list[Raw] = field(name="leading")


class _Body(Struct):
    output: list[Raw] = field(name="output")


class Archive:
    def __init__(self, database: Engine, live: LiveSettings) -> None:
        self._database, self._settings, settings = database, live, live.current
        self._keep_s = settings.response_days * DAY_S
        self.is_on, self.max_bytes = bool(self._keep_s), settings.max_body_bytes
        self._store = ResponseStore(database)
        self._executor = StoreExecutor(database, _THREADS, 1 if is_sqlite(database) else _THREADS)
        self._scrubbing: asyncio.Task[None] | None = None
        # The most that calls in progress will store: by request, and in all by tenant.
        self._reservations: dict[str, tuple[str, int]] = {}
        self._reserved_bytes = Counter[str]()
        # A credit ends when this count passes it. All tenants' calls count, since they share the disk.
        self._ever_reserved_bytes = 0
        self._credits: TTLCache[str, int] = TTLCache(10_000, CREDIT_S)

    def require(self, param: str) -> None:
        if not self.is_on:
            message = f"`{param}` needs stored responses, and the operator has set `response_days` to 0."
            raise ApiError(400, message, code="responses_not_stored", param=param)

    async def conversation(self, tenant: str, previous_id: str) -> list[Raw]:
        """The input and the output of the previous response."""
        self.require("previous_response_id")
        if found := await self._needed(self._executor.run_batched(self._store.load, tenant, previous_id)):
            with suppress(msgspec.DecodeError):
                return _input(found) + _output(found.body)
        message = f"The previous response {_gone(previous_id)}"
        raise ApiError(400, message, code="previous_response_not_found", param="previous_response_id")

    async def resolved(self, tenant: str, items: Sequence[Raw]) -> list[Raw]:
        """With each reference replaced by the output item that it names."""
        return await self._needed(self._executor.run(partial(self._resolved, tenant, items)))

    async def reserve(self, request_id: str, tenant: str, size_bytes: int) -> None:
        """Refuse a call that could not be stored, before an engine works on it. `release` must follow."""
        self._reservations[request_id] = tenant, size_bytes
        self._reserved_bytes[tenant] += size_bytes
        self._ever_reserved_bytes += size_bytes
        if self._ever_reserved_bytes <= self._credits.get(tenant, 0):
            return
        # Read before the store is, or a call that ended in between would be counted in neither.
        own_bytes, all_bytes = self._reserved_bytes[tenant], self._reserved_bytes.total()
        credit_end = self._ever_reserved_bytes + CREDIT_BYTES
        room = self._executor.run_batched(self._room, tenant, all_bytes)
        used_bytes, has_room, has_more_room = await self._needed(room)
        limits = self._settings.tenant(tenant)
        if used_bytes + own_bytes > limits.quota_bytes:
            raise _over_quota(used_bytes, limits.stored_mb, used_bytes + size_bytes <= limits.quota_bytes)
        if not has_room:
            message = f"The gateway's disk is too full to store a response. {_WAY_OUT}."
            raise ApiError(507, message, code="storage_full", param="store")
        if has_more_room and used_bytes + own_bytes + CREDIT_BYTES <= limits.quota_bytes:
            self._credits[tenant] = credit_end

    def release(self, request_id: str) -> None:
        if reservation := self._reservations.pop(request_id, None):
            self._reserved_bytes[reservation[0]] -= reservation[1]

    async def save(self, tenant: str, response: Json, items: Sequence[Raw], began_s: float) -> bool:
        """It is committed when this returns, unless the tenant has been forgotten since `began_s`."""
        new = response, items, began_s
        return await self._needed(self._executor.run_batched(self._save, tenant, new, writes=True))

    async def response(self, tenant: str, response_id: str) -> bytes:
        return await self._retrieve(tenant, response_id, _whole, with_items=False)

    async def input_items(self, tenant: str, response_id: str) -> list[Raw]:
        return await self._retrieve(tenant, response_id, _input, with_items=True)

    async def delete(self, tenant: str, response_id: str) -> None:
        deleting = self._executor.run(partial(self._delete, tenant, response_id), writes=True)
        if not await self._needed(deleting):
            self.require("response_id")
            raise _not_found(response_id)
        self._scrubbing = asyncio.create_task(self._scrub(self._scrubbing))
        if not (await asyncio.wait([self._scrubbing], timeout=SCRUB_WAIT_S))[0]:
            log.warning("a deleted response stays in SQLite's log until another program stops reading")

    def close(self) -> None:
        if self._scrubbing:
            self._scrubbing.cancel()
        self._executor.close()

    async def _retrieve(
        self, tenant: str, response_id: str, use: Callable[[StoredResponse], T], with_items: bool
    ) -> T:
        self.require("response_id")
        loading = self._executor.run(partial(self._store.load, tenant, [response_id], with_items))
        if found := (await self._needed(loading))[0]:
            with suppress(msgspec.DecodeError):
                return use(found)
        raise _not_found(response_id)

    def _room(self, tenant: str, sizes_bytes: list[int]) -> list[tuple[int, bool, bool]]:
        """What the tenant has stored, and whether the disk has room for each size and for a credit too."""
        with self._database.connect() as connection:
            used_bytes, fits = stored_bytes(connection, tenant), partial(has_room_for_text, connection)
            has_more = fits(max(sizes_bytes) + CREDIT_BYTES)
            return [(used_bytes, has_more or fits(size), has_more) for size in sizes_bytes]

    def _delete(self, tenant: str, response_id: str) -> bool:
        with reserve_lent(folder_of(self._database)):
            deleted = self._store.delete(tenant, response_id)
            if deleted:
                # Now, so that the reserve gets back the room that the log took.
                with suppress(SQLAlchemyError):
                    empty_log(self._database)
        return deleted

    async def _scrub(self, earlier: Awaitable[None] | None) -> None:
        if earlier:
            await earlier
        while True:
            with suppress(OSError, SQLAlchemyError):
                if await self._executor.run(partial(empty_log, self._database)):
                    return
            await asyncio.sleep(_SCRUB_PAUSE_S)

    def _save(self, tenant: str, batch: list[tuple[Json, Sequence[Raw], float]]) -> list[bool]:
        return self._store.save(tenant, [_to_store(*new) for new in batch], time.time() + self._keep_s)

    def _resolved(self, tenant: str, items: Sequence[Raw]) -> list[Raw]:
        headings = (read(raw, Heading, f"input[{index}]") for index, raw in enumerate(items))
        names = {n: item.id or "" for n, item in enumerate(headings) if item.kind == "item_reference"}
        self.require(f"input[{min(names)}]")
        origins, whole = {n: origin_of(name) or ("", 0) for n, name in names.items()}, list(items)
        bodies = self._store.bodies(tenant, {response_id for response_id, _ in origins.values()})
        outputs = {}
        for response_id, body in bodies:
            with suppress(msgspec.DecodeError):
                outputs[response_id] = _output(body)
        for index, (response_id, place) in origins.items():
            if place >= len(outputs.get(response_id, ())):
                message = f"The output item {_gone(names[index])}"
                raise ApiError(400, message, code="item_not_found", param=f"input[{index}]")
            whole[index] = outputs[response_id][place]
        return whole

    async def _needed(self, work: Awaitable[T]) -> T:
        try:
            return await work
        except (OSError, SQLAlchemyError) as error:
            self._credits.clear()
            log.warning("stored responses cannot be reached: %s", reason(error))
            message = (
                "The database cannot be reached. Try again, or send `store: false` and the whole history."
            )
            raise ApiError(503, message, code="store_unavailable", headers={"retry-after": "1"}) from None


def _to_store(response: Json, items: Sequence[Raw], began_s: float) -> StoredResponse:
    roles = (read(raw, Heading, "input").role for raw in items)
    start = next((n for n, role in enumerate(roles) if role not in ("system", "developer")), len(items) - 1)
    head = msgspec.json.encode(_Head(response["instructions"], response["tools"], list(items[:start])))
    body = {name: value for name, value in response.items() if name not in _Head.__struct_encode_fields__}
    return StoredResponse(response["id"], msgspec.json.encode(body), head, items[start:], began_s)


def _whole(found: StoredResponse) -> bytes:
    head, body = msgspec.json.decode(found.head, type=_Head), decode_fields(found.body)
    return msgspec.json.encode({**body, "instructions": head.instructions, "tools": head.tools})


def _input(found: StoredResponse) -> list[Raw]:
    return [*msgspec.json.decode(found.head, type=_Head).leading, *found.items]


def _output(body: bytes) -> list[Raw]:
    return msgspec.json.decode(body, type=_Body).output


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
    return f"`{name[:100]}` was not found. It was never stored, has expired, was deleted or is damaged."


def _not_found(response_id: str) -> ApiError:
    return ApiError(404, f"The response {_gone(response_id)}", code="response_not_found", param="response_id")
