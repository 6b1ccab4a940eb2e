"""Learn what a server takes and how it counts. The same calls warm it up."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace

import httpx
import msgspec

from bench.errors import BenchError
from bench.measure.arms import Arm, Requests
from bench.measure.client import CallFailed, ChatClient
from bench.workloads.model import TOOLS, Call, Tool, text_message
from bench.workloads.text import Filler
from gateway.upstream.replicas.ranks import split_rank

_SHORT_WORDS, _LONG_WORDS = 40, 240


@dataclass(frozen=True)
class Served:
    model: str
    context_tokens: int | None
    tokens_per_word: float
    renders_tools: bool
    # Whether it takes `ignore_eos` and `cache_salt`.
    is_vllm: bool


class _Card(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _Cards(msgspec.Struct):
    data: list[_Card]


def probe(http: httpx.Client, urls: Sequence[str], model: str | None, api_key: str | None) -> Served:
    """Describes the first URL. If any refuses vLLM's fields none gets them, so all are sent the same."""
    card = _card(http, split_rank(urls[0])[0], model)
    found = [asyncio.run(_try(url, card, api_key)) for url in dict.fromkeys(urls)]
    return replace(found[0], is_vllm=all(each.is_vllm for each in found))


def _card(http: httpx.Client, url: str, model: str | None) -> _Card:
    try:
        response = http.get(f"{url}/v1/models")
    except httpx.TransportError as error:
        raise BenchError(f"{url} did not answer: {error}") from error
    if response.status_code in (401, 403):
        raise BenchError(
            f"{url} answered {response.status_code}; give its key with --api-key or BENCH_API_KEY"
        )
    try:
        cards = msgspec.json.decode(response.content, type=_Cards).data
    except msgspec.DecodeError:
        cards = []
    if model:
        return next((card for card in cards if card.id == model), _Card(model))
    if not cards:
        raise BenchError(f"{url}/v1/models answered {response.status_code} and lists no model; name one")
    # Among several, the first might be a hosted one that is paid for by the token.
    if len(cards) > 1:
        names = ", ".join(card.id for card in cards[:10])
        raise BenchError(f"{url} serves several models; name one, as in `warmline bench MODEL …`: {names}")
    return cards[0]


async def _try(url: str, card: _Card, api_key: str | None) -> Served:
    requests, text = (
        Requests(Arm("", [url]), card.id, 0, is_vllm=True),
        Filler("probe").text(_LONG_WORDS).split(),
    )

    async def tokens(words: int, tools: Sequence[Tool] = ()) -> int:
        call = Call([text_message("user", " ".join(text[:words]))], tools, output_tokens=2)
        return (await client.call(url, requests.body(call), requests.headers(0))).sent_tokens

    try:
        async with ChatClient(api_key) as client:
            try:
                short = await tokens(_SHORT_WORDS)
            except CallFailed as failure:
                if failure.status not in (400, 422):
                    raise
                requests = replace(requests, is_vllm=False)
                short = await tokens(_SHORT_WORDS)
            long, with_tools = await tokens(_LONG_WORDS), await tokens(_SHORT_WORDS, TOOLS)
    except CallFailed as failure:
        hint = ". Every URL and replica must know the model by one name" if failure.status == 404 else ""
        raise BenchError(f"a first call to {url} failed: {failure}{hint}") from None
    if long <= short:
        raise BenchError(f"{url} reports the same `prompt_tokens` for a short and a long prompt")
    tokens_per_word = (long - short) / (_LONG_WORDS - _SHORT_WORDS)
    return Served(card.id, card.max_model_len, tokens_per_word, with_tools > short, requests.is_vllm)
