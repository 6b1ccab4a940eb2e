"""Carry one engine response to the client."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from gateway.pipeline.client import Client
from gateway.protocol.chunk import Parsed, error_in
from gateway.protocol.encoder import Encoder
from gateway.protocol.errors import ApiError, ReplicaFailed, from_engine
from gateway.protocol.reply import Reply
from gateway.protocol.sse import DONE
from gateway.upstream.client import Response


class Output(NamedTuple):
    """The client, in its own API."""

    client: Client
    encoder: Encoder
    # Awaited before the client hears the end.
    on_end: Callable[[], Awaitable[None]]

    async def send_whole(self, reply: Parsed) -> None:
        await self.on_end()
        await self.client.send_json(200, await self.encoder.whole(reply))

    async def send(self, chunks: Sequence[Parsed]) -> None:
        await self.client.send_events(self.encoder.events(chunks, last=False))

    async def send_last(self, chunks: Sequence[Parsed]) -> None:
        await self.on_end()
        events = self.encoder.events(chunks, last=True)
        try:
            ending = await self.encoder.ending()
        except ApiError:
            await self.client.send_events(events)
            raise
        await self.client.send_events(events + ending, last=True)


async def read_whole(response: Response, reply: Reply) -> Parsed:
    body = await response.read()
    if response.status != 200:
        raise from_engine(response.status, error_in(body), reply.prompt_field)
    if not (chunk := reply.add(body)).choices:
        raise ReplicaFailed("sent a reply with no choices")
    return chunk, body


async def relay_stream(
    response: Response, reply: Reply, output: Output, on_first_token: Callable[[], Awaitable[None]]
) -> None:
    """Nothing goes to the client before the reply has output, so until then a failure can be retried."""
    unsent: list[Parsed] = []
    while events := await response.events():
        try:
            for data in events:
                if data == DONE:
                    if not reply.has_output:
                        raise ReplicaFailed("ended a stream that had no answer")
                    await response.finish()
                    # Storing the response can fail, and these must not then be sent again.
                    rest, unsent = unsent, []
                    return await output.send_last(rest)
                had_output = reply.has_output
                unsent.append((reply.add(data), data))
                if reply.has_output and not had_output:
                    await on_first_token()
        except (ApiError, ReplicaFailed):
            # What came before the failure is the client's, if it has seen the start.
            if output.client.streaming and unsent:
                await output.send(unsent)
            raise
        if reply.has_output and unsent:
            await output.send(unsent)
            unsent.clear()
    raise ReplicaFailed("closed a stream before its end")
