"""Whether a replica reuses a prompt, says so, and still does after a closing note."""

import secrets
from collections.abc import Mapping
from typing import NamedTuple

import httpx
import msgspec

from gateway.prompt.note import closing_note
from gateway.upstream.replicas.metrics import Figures
from gateway.upstream.replicas.ranks import rank_headers
from serving.doctor.findings import Finding

# A sliding-window model shows its fault only on a prompt longer than its window, seldom over 1,024.
_PAST_A_WINDOW_TOKENS = 1100
# vLLM's default, for a replica that does not say.
_BLOCK_TOKENS = 64
_FRAME_TOKENS = 128
_RETENTION = "prefix_cache_retention_interval"


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int
    prompt_tokens_details: _Details | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _Answer(msgspec.Struct):
    usage: Usage


class Reuse(NamedTuple):
    prompt_tokens: int
    # Cached tokens, or None where the replica reported none.
    after_note: int | None
    on_repeat: int | None


async def measure_reuse(
    http: httpx.AsyncClient, url: str, model: str, context_tokens: int, figures: Figures
) -> Reuse:
    """Three calls of one output token, under a salt of their own. Raises httpx's and msgspec's errors."""
    salt, block_tokens = secrets.token_hex(16), figures.block_tokens or _BLOCK_TOKENS
    window = figures.cache_config.get("sliding_window", "")
    wanted = max(int(window) if window.isdecimal() else _PAST_A_WINDOW_TOKENS, 2 * block_tokens)
    # The salt opens the text too, for a server that ignores `cache_salt`.
    shared = salt + words(min(wanted + block_tokens, context_tokens - block_tokens - 2 * _FRAME_TOKENS))

    async def usage(ending: str) -> Usage:
        return await usage_of(
            http, url, model, f"{shared}\n\n{ending}", salt, 0 if figures.ranks > 1 else None
        )

    # A block long, so that the prompt's last checkpoint lies inside the note.
    await usage(closing_note([words(block_tokens)]))
    usages = [await usage("Go on.") for _ in range(2)]
    after_note, on_repeat = (each.cached_tokens for each in usages)
    return Reuse(usages[-1].prompt_tokens, after_note, on_repeat)


async def usage_of(
    http: httpx.AsyncClient, url: str, model: str, text: str, salt: str, rank: int | None = None
) -> Usage:
    body = {
        "model": model,
        "messages": [{"role": "user", "content": text}],
        "max_tokens": 1,
        "cache_salt": salt,
    }
    response = await http.post(f"{url}/v1/chat/completions", json=body, headers=rank_headers(rank))
    return msgspec.json.decode(response.raise_for_status().content, type=_Answer).usage


def words(tokens: int) -> str:
    return " the" * tokens


def judge_reuse(reuse: Reuse, cache_config: Mapping[str, str]) -> list[Finding]:
    return [_caching(reuse, cache_config), _reporting(reuse), _note(reuse, cache_config)]


def _caching(reuse: Reuse, cache_config: Mapping[str, str]) -> Finding:
    setting = cache_config.get("enable_prefix_caching")
    if reuse.on_repeat:
        return Finding("caching", "ok", f"A repeat reused {reuse.on_repeat} of {reuse.prompt_tokens} tokens.")
    if setting == "False":
        message = "Prefix caching is off, so every call prefills its whole prompt."
        return Finding("caching", "fault", message, "Start the engine with --enable-prefix-caching.")
    if reuse.on_repeat == 0:
        fix = (
            "Start the engine with --enable-prefix-caching. If it has that, make sure that this URL "
            "leads to one engine and not to a load balancer."
        )
        return Finding("caching", "fault", f"A repeat of {reuse.prompt_tokens} tokens reused none.", fix)
    if setting == "True":
        return Finding("caching", "ok", "Prefix caching is on, by the engine's metrics.")
    return Finding("caching", "skipped", "Neither the usage nor the metrics tell whether it is on.")


def _reporting(reuse: Reuse) -> Finding:
    if reuse.on_repeat is not None:
        return Finding("reporting", "ok", "Usage gives cached tokens.")
    message = "Usage gives no cached tokens, so the gateway can neither see nor explain a miss."
    return Finding("reporting", "fault", message, "Start the engine with --enable-prompt-tokens-details.")


def _note(reuse: Reuse, cache_config: Mapping[str, str]) -> Finding:
    if not reuse.on_repeat:
        return Finding("note", "skipped", "This needs caching and reporting.")
    if reuse.after_note:
        return Finding("note", "ok", f"The call after a closing note reused {reuse.after_note} tokens.")
    message = "The call after a closing note reused nothing: the model keeps its state only at checkpoints."
    if cache_config.get(_RETENTION) == "None":
        fix = "No flag adds checkpoints. Keep clocks and other volatile text out of system prompts."
        return Finding("note", "warning", message, fix)
    return Finding("note", "fault", message, "Start the engine with --prefix-cache-retention-interval None.")
