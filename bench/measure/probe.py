"""Learn what a server takes and how it counts. The same calls warm it up."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import httpx
import msgspec

from bench.errors import BenchError
from bench.measure.arms import Arm, Requests
from bench.measure.client import Answer, CallFailed, ChatClient
from bench.workloads.model import TOOLS, Call, Tool, text_message
from bench.workloads.text import Filler
from gateway.upstream.replicas.ranks import split_rank

_SHORT_WORDS, _LONG_WORDS = 40, 240
_TIMED_PROMPT_TOKENS, _TIMED_STEPS = 8000, 16


@dataclass(frozen=True)
class Served:
    model: str
    context_tokens: int | None
    tokens_per_word: float
    renders_tools: bool
    # Whether it takes `ignore_eos` and `cache_salt`.
    is_vllm: bool


class StepTimes(NamedTuple):
    call_s: float
    prefill_token_s: float
    decode_step_s: float


class _Count(msgspec.Struct):
    count: int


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


@cache
def step_times(url: str, served: Served) -> StepTimes:
    """An idle engine's speed, from a short prompt and a long one."""
    requests = Requests(Arm("", [url], defeats_cache=True), served.model, 0, served.is_vllm)
    long_tokens = min(_TIMED_PROMPT_TOKENS, (served.context_tokens or 2 * _TIMED_PROMPT_TOKENS) // 2)

    async def timed(tokens: int) -> Answer:
        text = Filler("speed", served.tokens_per_word).text(tokens)
        async with ChatClient(None) as client:
            return await client.call(
                url, requests.body(Call([text_message("user", text)], (), _TIMED_STEPS)), {}
            )

    try:
        short, long = asyncio.run(timed(1)), asyncio.run(timed(long_tokens))
    except CallFailed as failure:
        raise BenchError(f"a call to time {url} failed: {failure}") from None
    step_s = (long.whole_s - long.first_token_s) / (_TIMED_STEPS - 1)
    # No cost may be 0, as noise could make it.
    token_s = max(1e-7, (long.first_token_s - short.first_token_s) / long_tokens)
    return StepTimes(short.first_token_s, token_s, max(1e-4, step_s))


def token_counter(http: httpx.Client, url: str, model: str) -> Callable[[str], int]:
    """By the server's own tokenizer, which is asked once for each text."""
    path = f"{split_rank(url)[0]}/tokenize"

    @cache
    def count(text: str) -> int:
        try:
            reply = http.post(path, json={"model": model, "prompt": text}).raise_for_status()
            return msgspec.json.decode(reply.content, type=_Count).count
        except (httpx.HTTPError, msgspec.DecodeError) as error:
            raise BenchError(f"{path} did not count a recorded reply's tokens: {error}") from None

    return count
