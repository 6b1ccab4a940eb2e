"""Count images and clips as the engine does.

Cuts depend on these counts, so each is a function of the model and the part alone: whichever gateway asks,
and whenever, gets the same one. A call's own usage would come too late for that call's cuts.
"""

import asyncio
import random
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import httpx
import msgspec
from cachetools import LRUCache
from msgspec import Raw, structs

from gateway.prompt.tokens import MEDIA_TOKENS
from gateway.prompt.transcript import Transcript
from gateway.protocol.errors import unavailable
from gateway.protocol.message import Part, parse_message
from gateway.protocol.unreadable import PERCEIVED
from gateway.upstream.fleet import Fleet
from gateway.upstream.replicas.rendering import NotRendered

# After a restart each part is asked about again. Later ones in a history count as the last that was.
MAX_MEASURED_PARTS = 128
_KEPT_COUNTS = 50_000
_TIMEOUT_S = 30.0
# These come from what stands before an engine, and say nothing of the part.
_PASSING_STATUSES = (429, 502, 503, 504)
_TEXT = {"type": "text", "text": "a"}
_OPTIONS = "mm_processor_kwargs"


class MediaCounter:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._counts: LRUCache[tuple[object, ...], int] = LRUCache(_KEPT_COUNTS)

    async def counted(self, transcript: Transcript, parameters: Mapping[str, Raw]) -> Transcript:
        """The transcript with the engine's counts in the place of the estimates."""
        carriers = [index for index, message in enumerate(transcript.history) if message.inline_media]
        model = self._fleet.models.get(transcript.model)
        if not carriers or model is None or model.is_hosted or model.capabilities.unreadable >= PERCEIVED:
            return transcript
        options = {name: msgspec.json.decode(raw) for name, raw in parameters.items() if name == _OPTIONS}
        # With the seed, so that no tenant can time what another has sent.
        terms = (
            transcript.prefix_keys.seed,
            transcript.model,
            model.facts,
            transcript.head.parameters.get(_OPTIONS),
        )
        history, seen, tokens = list(transcript.history), 0, MEDIA_TOKENS
        for index in carriers:
            parts: list[Part] = []
            added = 0
            for position, digest in enumerate(history[index].inline_media):
                if (seen := seen + 1) <= MAX_MEASURED_PARTS:
                    if (key := (*terms, digest)) not in self._counts:
                        parts = parts or await asyncio.to_thread(_parts, transcript.raw_history[index])
                        self._counts[key] = await self._measure(transcript.model, parts[position], options)
                    tokens = self._counts[key]
                added += tokens - MEDIA_TOKENS
            history[index] = structs.replace(history[index], tokens=history[index].tokens + added)
        return structs.replace(transcript, history=history)

    async def _measure(self, model: str, part: Part, options: Mapping[str, Any]) -> int:
        # None of its servers is vLLM.
        if not self._fleet.can_salt(model):
            return MEDIA_TOKENS
        # An engine decodes the part to count it, so that work is spread.
        renderers = self._fleet.renderers(model)
        for renderer in random.sample(renderers, len(renderers)):
            renderer = replace(renderer, timeout_s=_TIMEOUT_S)
            with suppress(httpx.RequestError):
                try:
                    with_it = await renderer.ids([{"role": "user", "content": [part, _TEXT]}], **options)
                    without = await renderer.ids([{"role": "user", "content": [_TEXT]}])
                    return max(0, len(with_it) - len(without))
                except NotRendered as refusal:
                    if refusal.status not in _PASSING_STATUSES:
                        return MEDIA_TOKENS
        # A guess would place this call's cuts otherwise than the next call's.
        raise unavailable(f"No replica of `{model}` is up to count the tokens of an image or a clip.")


def _parts(message: Raw) -> list[Part]:
    return parse_message(message).inline_media
