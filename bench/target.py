"""What the bench talks to: a URL that takes the calls, and the engines behind it that count them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import httpx
from prometheus_client.parser import text_string_to_metric_families

from bench.errors import BenchError
from bench.text import Filler
from bench.workloads import Request

PREFILL_METRIC = "vllm:request_prefill_time_seconds"
CALL_LIMIT_S = 900
RECORDING_LIMIT_S = 10


@dataclass(frozen=True)
class Served:
    model: str
    context_tokens: int
    engine_version: str
    tokens_per_word: float


@dataclass(frozen=True)
class PrefillTotals:
    calls: int
    seconds: float


class Target:
    def __init__(self, url: str, engine_urls: Sequence[str]) -> None:
        self._url, self._engine_urls = url, engine_urls
        # Servers drop idle connections after seconds, and a call must not be lost to that race.
        limits = httpx.Limits(keepalive_expiry=1)
        self._client = httpx.Client(trust_env=False, timeout=CALL_LIMIT_S, limits=limits)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    def describe(self) -> Served:
        engine, words = self._engine_urls[0], 2000
        card = self._send("GET", f"{engine}/v1/models").json()["data"][0]
        # In pieces, because an engine refuses to count more than its context holds.
        filler, piece_words = Filler("calibration"), 200
        bodies = [
            {"model": card["id"], "prompt": f" {filler.text(piece_words)}", "add_special_tokens": False}
            for _ in range(words // piece_words)
        ]
        tokens = sum(self._send("POST", f"{engine}/tokenize", json=body).json()["count"] for body in bodies)
        version = self._send("GET", f"{engine}/version").json()["version"]
        return Served(card["id"], card["max_model_len"], version, tokens / words)

    def call(self, request: Request) -> tuple[int, int]:
        """The prompt's tokens, and how many of them were cached."""
        # Under this policy the gateway neither caps nor cuts, so the engine gets the workload as written.
        headers = {"x-warmline-policy": "stable"}
        response = self._send("POST", f"{self._url}/v1/chat/completions", json=request, headers=headers)
        usage = response.json()["usage"]
        # Older vLLMs leave the details out on a miss.
        return usage["prompt_tokens"], (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    def prefill_totals(self) -> PrefillTotals:
        samples = [
            sample
            for url in self._engine_urls
            for family in text_string_to_metric_families(self._send("GET", f"{url}/metrics").text)
            for sample in family.samples
        ]
        counts = [sample.value for sample in samples if sample.name == f"{PREFILL_METRIC}_count"]
        seconds = [sample.value for sample in samples if sample.name == f"{PREFILL_METRIC}_sum"]
        return PrefillTotals(round(sum(counts)), sum(seconds))

    def prefill_totals_after_call(self, before: PrefillTotals) -> PrefillTotals:
        """An engine may answer a call first and record it after."""
        deadline_s = time.monotonic() + RECORDING_LIMIT_S
        while (after := self.prefill_totals()).calls == before.calls:
            if time.monotonic() > deadline_s:
                raise BenchError(f"the engine did not record {PREFILL_METRIC}; is --disable-log-stats set?")
            time.sleep(0.01)
        if after.calls != before.calls + 1:
            raise BenchError("the engine served other calls during the run, so its prefill time is not ours")
        return after

    def _send(self, method: str, url: str, **options: Any) -> httpx.Response:
        try:
            response = self._client.request(method, url, **options)
        except httpx.TransportError as error:
            raise BenchError(f"{url} did not answer: {error!r}") from error
        if not response.is_success:
            raise BenchError(f"{url} answered {response.status_code}: {response.text[:500]}")
        return response
