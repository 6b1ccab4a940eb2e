"""Carry one engine response to the client."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from gateway.api.client import Client
from gateway.api.errors import ApiError, ReplicaFailed, from_engine
from gateway.api.reply import Event, Reply, error_in
from gateway.api.request import Request
from gateway.api.sse import DONE, encode_event
from gateway.replicas.upstream import Response

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode

# Called once, before the client hears anything. It gives the fields to add to the response.
OnOutput = Callable[[], Awaitable[Mapping[str, Any]]]


async def read_whole(response: Response, reply: Reply) -> bytes:
    body = await response.read()
    if response.status != 200:
        raise from_engine(response.status, error_in(body), reply.prompt_field)
    if not reply.add(body).choices:
        raise ReplicaFailed("sent a reply with no choices")
    return body


async def relay(
    request: Request, response: Response, reply: Reply, client: Client, on_output: OnOutput
) -> None:
    """Nothing goes to the client before the reply has output, so until then a failure can be retried."""
    if request.stream and response.status == 200:
        await _relay_stream(request, response, reply, client, on_output)
    else:
        body = await read_whole(response, reply)
        await client.send_json(200, _with_fields(body, {**request.renaming, **await on_output()}))


async def _relay_stream(
    request: Request, response: Response, reply: Reply, client: Client, on_output: OnOutput
) -> None:
    unsent, renaming = bytearray(), request.renaming
    added: Mapping[str, Any] | None = None
    while events := await response.events():
        try:
            for data in events:
                if data == DONE and reply.has_output:
                    await response.finish()
                    return await client.send_events(bytes(unsent) + encode_event(DONE), last=True)
                if data == DONE:
                    raise ReplicaFailed("ended a stream that had no answer")
                event = reply.add(data)
                data = _with_fields(data, renaming)
                if added is None and reply.has_output:
                    added = await on_output()
                unsent += _as_asked(
                    request, event, _with_fields(data, added) if reply.finish_reason else data
                )
        except (ApiError, ReplicaFailed):
            # What came before the failure is the client's, if it has seen the start.
            if client.streaming and unsent:
                await client.send_events(bytes(unsent))
            raise
        if reply.has_output and unsent:
            await client.send_events(bytes(unsent))
            unsent.clear()
    raise ReplicaFailed("closed a stream before its end")


def _with_fields(data: bytes, added: Mapping[str, Any] | None) -> bytes:
    return msgspec.json.encode({**_decode_fields(data), **added}) if added else data


def _as_asked(request: Request, event: Event, data: bytes) -> bytes:
    """The event with only the usage that the client asked for."""
    if event.usage is None or request.running_usage:
        return encode_event(data)
    if not event.choices:
        return encode_event(data) if request.final_usage else b""
    fields = _decode_fields(data)
    del fields["usage"]
    return encode_event(msgspec.json.encode(fields))
