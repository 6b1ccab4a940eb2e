"""Carry one engine response to the client."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from gateway.pipeline.client import Client
from gateway.protocol.errors import ApiError, ReplicaFailed, from_engine
from gateway.protocol.jsontext import decode_fields
from gateway.protocol.reply import Event, Reply, error_in
from gateway.protocol.request import Request
from gateway.protocol.sse import DONE, encode_event
from gateway.upstream.client import Response


class Hooks(NamedTuple):
    """Each is called once: before the client hears anything, and before it hears the end."""

    on_output: Callable[[], Awaitable[None]]
    closing_fields: Callable[[], Awaitable[Mapping[str, Any]]]
    # Those of the closing fields that a stream opens with too, since SDKs keep only the first chunk's.
    opening_fields: Mapping[str, Any]


async def read_whole(response: Response, reply: Reply) -> bytes:
    body = await response.read()
    if response.status != 200:
        raise from_engine(response.status, error_in(body), reply.prompt_field)
    if not reply.add(body).choices:
        raise ReplicaFailed("sent a reply with no choices")
    return body


async def relay(request: Request, response: Response, reply: Reply, client: Client, hooks: Hooks) -> None:
    """Nothing goes to the client before the reply has output, so until then a failure can be retried."""
    if request.stream and response.status == 200:
        await _relay_stream(request, response, reply, client, hooks)
    else:
        body = await read_whole(response, reply)
        await hooks.on_output()
        await client.send_json(200, _with_fields(body, {**request.renaming, **await hooks.closing_fields()}))


async def _relay_stream(
    request: Request, response: Response, reply: Reply, client: Client, hooks: Hooks
) -> None:
    unsent, renaming = bytearray(), request.renaming
    added, holds_end = {**renaming, **hooks.opening_fields}, request.comparison_id or hooks.opening_fields
    # The latest finish and the usage after it. They wait for [DONE] if there are fields to add to them.
    ending: list[tuple[Event, bytes]] = []
    while events := await response.events():
        try:
            for data in events:
                if data == DONE and reply.has_output:
                    await response.finish()
                    unsent += _released(request, ending, await hooks.closing_fields())
                    # Storing the response can fail, and these must not then be sent again.
                    rest, unsent = bytes(unsent), bytearray()
                    return await client.send_events(rest + encode_event(DONE), last=True)
                if data == DONE:
                    raise ReplicaFailed("ended a stream that had no answer")
                had_output = reply.has_output
                event = reply.add(data)
                data, added = _with_fields(data, added), renaming
                if reply.has_output and not had_output:
                    await hooks.on_output()
                if event.choices and ending:
                    unsent += _released(request, ending, {})
                if holds_end and (ending or any(c.finish_reason for c in event.choices or ())):
                    ending.append((event, data))
                else:
                    unsent += _as_asked(request, event, data)
        except (ApiError, ReplicaFailed):
            # What came before the failure is the client's, if it has seen the start.
            if client.streaming and unsent:
                await client.send_events(bytes(unsent))
            raise
        if reply.has_output and unsent:
            await client.send_events(bytes(unsent))
            unsent.clear()
    raise ReplicaFailed("closed a stream before its end")


def _released(request: Request, held: list[tuple[Event, bytes]], added: Mapping[str, Any]) -> bytes:
    events = b"".join(_as_asked(request, event, _with_fields(data, added)) for event, data in held)
    held.clear()
    return events


def _with_fields(data: bytes, added: Mapping[str, Any]) -> bytes:
    return msgspec.json.encode({**decode_fields(data), **added}) if added else data


def _as_asked(request: Request, event: Event, data: bytes) -> bytes:
    """The event with only the usage that the client asked for."""
    if event.usage is None or request.running_usage:
        return encode_event(data)
    if not event.choices:
        return encode_event(data) if request.final_usage else b""
    fields = decode_fields(data)
    del fields["usage"]
    return encode_event(msgspec.json.encode(fields))
