"""The second stage: hash and count a request's messages, and find the call that it continues."""

from collections.abc import Awaitable, Callable
from functools import cache, partial
from typing import NamedTuple, TypeVar

from gateway.cluster.client import ClusterClient
from gateway.cluster.messages import FindEnds, Found
from gateway.conversation.prefix_keys import PrefixKeys, TextBlocks, seed_for
from gateway.misses.places import Texts
from gateway.prompt.policy import Policy
from gateway.prompt.transcript import Inputs, Transcript
from gateway.protocol.errors import invalid
from gateway.protocol.message import BadMessage
from gateway.protocol.request import Request
from gateway.tasks import in_thread_if_long
from gateway.upstream.fleet import Fleet
from gateway.upstream.media import MediaCounter
from gateway.upstream.model import ServedModel

T = TypeVar("T")

# Tokenizing more than this on the event loop would stall other streams.
_INLINE_NEW_BYTES = 16_384
# A pass over a message takes as long as one over so many bytes.
_MESSAGE_BYTES = 1024


class History(NamedTuple):
    prefix_keys: PrefixKeys
    texts: Texts
    # A raw prompt has none.
    transcript: Transcript | None = None


class HistoryReader:
    def __init__(self, secret: bytes, cluster: ClusterClient, fleet: Fleet) -> None:
        self._cluster, self._media = cluster, MediaCounter(fleet)
        self._seed = cache(partial(seed_for, secret))

    async def read(self, tenant: str, request: Request, model: ServedModel, policy: Policy) -> History:
        seed = self._seed(tenant)
        if request.dialect == "completions":
            blocks = TextBlocks(seed, request.model, request.prompt)
            found = await self._cluster.ask(FindEnds(blocks.keys, blocks.end), Found)
            return History(blocks.prefix_keys(found.ends), Texts((), (), None, ()))
        inputs = Inputs(request.model, request.messages, request.tools, request.parameters)
        try:
            transcript = await prepared(request, partial(model.reader.read, seed, inputs, policy.volatile))
        except BadMessage as error:
            raise invalid(f"messages[{error.index}]", str(error)) from None
        transcript = await self._media.counted(transcript, inputs.parameters)
        head = transcript.head.raw_messages
        texts = Texts(head, head, request.tools, transcript.raw_history, request.tools)
        return History(transcript.prefix_keys, texts, transcript)


def prepared(request: Request, work: Callable[[], T]) -> Awaitable[T]:
    size_bytes = max(request.size_bytes, _MESSAGE_BYTES * len(request.messages))
    return in_thread_if_long(work, size_bytes, _INLINE_NEW_BYTES)
