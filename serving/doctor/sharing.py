"""Whether the replicas of a model that have a disk tier can load each other's blocks."""

import asyncio
import secrets
from collections.abc import Sequence

import httpx

from serving.doctor.cache import usage_of, words
from serving.doctor.findings import Finding

# An engine writes a prompt's blocks after it has answered.
WRITE_S = 2.0
_BLOCKS = 3
_FIX = (
    "Mount one --kv-dir for all, and compare the subfolders that they print at launch. "
    "Those differ when the weights, the spelling of the model, vLLM's version or its flags do."
)


async def check_sharing(
    http: httpx.AsyncClient, urls: Sequence[str], model: str, block_tokens: int
) -> Finding:
    """One call of one output token to each. Raises httpx's and msgspec's errors."""
    salt, (first, *others) = secrets.token_hex(16), urls
    text = words(_BLOCKS * block_tokens)
    await usage_of(http, first, model, text, salt)
    await asyncio.sleep(WRITE_S)
    usages = await asyncio.gather(*(usage_of(http, url, model, text, salt) for url in others))
    if cold := [url for url, usage in zip(others, usages, strict=True) if not usage.cached_tokens]:
        message = f"What {first} prefilled was not found by {', '.join(cold)}, so a move costs a prefill."
        return Finding("sharing", "warning", message, _FIX)
    return Finding("sharing", "ok", f"Each replica with a disk tier loaded what {first} prefilled.")
