"""Retrieve and delete a stored response, and list its input."""

import asyncio
from collections.abc import Sequence

import msgspec
from fastapi import FastAPI, Request, Response
from msgspec import Raw
from xxhash import xxh3_128_hexdigest

from gateway.protocol.chat import Json
from gateway.protocol.errors import invalid
from gateway.protocol.jsontext import decode_verbatim
from gateway.protocol.reading import read, unsupported
from gateway.protocol.responses.items import Heading
from gateway.protocol.responses.output import ID_PREFIXES
from gateway.state.archive import Archive

_LIMITS = {str(limit): limit for limit in range(1, 101)}


def add_response_routes(app: FastAPI, archive: Archive) -> None:
    @app.post("/v1/responses/compact")
    async def compact() -> None:
        raise unsupported("compact", "compaction", "The gateway's policies cut long histories.")

    @app.post("/v1/responses/{response_id}/cancel")
    async def cancel() -> None:
        raise unsupported("cancel", "background mode", "Close a call's connection to stop it.")

    @app.get("/v1/responses/{response_id}")
    async def retrieve(request: Request, response_id: str) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise unsupported("stream", "a stored response as a stream")
        return _json(await archive.response(request.user.tenant, response_id))

    @app.delete("/v1/responses/{response_id}")
    async def delete(request: Request, response_id: str) -> dict[str, object]:
        await archive.delete(request.user.tenant, response_id)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    @app.get("/v1/responses/{response_id}/input_items")
    async def input_items(
        request: Request, response_id: str, after: str | None = None, limit: str = "20", order: str = "desc"
    ) -> Response:
        if limit not in _LIMITS:
            raise invalid("limit", "`limit` must be from 1 to 100.")
        if order not in ("asc", "desc"):
            raise invalid("order", "`order` must be asc or desc.")
        items = await archive.input_items(request.user.tenant, response_id)
        return _json(await asyncio.to_thread(_page, items, after, _LIMITS[limit], order))


def _json(body: bytes) -> Response:
    return Response(body, media_type="application/json")


def _page(items: Sequence[Raw], after: str | None, limit: int, order: str) -> bytes:
    by_id = _named(items)
    ids = list(by_id if order == "asc" else reversed(by_id))
    if after and after not in by_id:
        raise invalid("after", "`after` is not the id of one of this response's input items.")
    start = ids.index(after) + 1 if after else 0
    shown = ids[start : start + limit]
    page = {
        "object": "list",
        "data": [_listed(item_id, by_id[item_id]) for item_id in shown],
        "first_id": shown[0] if shown else None,
        "last_id": shown[-1] if shown else None,
        "has_more": start + limit < len(ids),
    }
    return msgspec.json.encode(page)


def _named(items: Sequence[Raw]) -> dict[str, Raw]:
    """An id is a page's cursor, so an item without one of its own gets one that never changes."""
    by_id: dict[str, Raw] = {}
    for index, raw in enumerate(items):
        heading = read(raw, Heading, "input")
        item_id = heading.id
        if not item_id or item_id in by_id:
            item_id = f"{ID_PREFIXES.get(heading.kind or '', 'item')}_{xxh3_128_hexdigest(raw, index)}"
        by_id[item_id] = raw
    return by_id


def _listed(item_id: str, raw: Raw) -> Json:
    """A request may abbreviate an item, and a list may not."""
    given = {name: value for name, value in decode_verbatim(raw).items() if value is not None}
    item: Json = {"type": "message", "status": "completed", **given, "id": item_id}
    if item["type"] == "message":
        content = item["content"]
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        item["content"] = [_listed_part(part, item["role"]) for part in parts]
    return {"summary": [], **item} if item["type"] == "reasoning" else item


def _listed_part(part: Json, role: str) -> Json:
    if part["type"] in ("input_image", "refusal"):
        return {"detail": "auto", **part} if part["type"] == "input_image" else part
    if role == "assistant":
        return {"annotations": [], **part, "type": "output_text"}
    return part | {"type": "input_text"}
