"""The checks of one replica."""

from contextlib import suppress
from dataclasses import dataclass, field

import httpx
import msgspec
from xxhash import xxh32_hexdigest

from gateway.upstream.model import ASSUMED_CONTEXT_TOKENS
from gateway.upstream.replicas.health import ModelCard, Replica
from gateway.upstream.replicas.metrics import Figures, read_figures
from gateway.upstream.replicas.rendering import NotRendered, Renderer
from serving.doctor.access import check_key
from serving.doctor.cache import judge_reuse, measure_reuse
from serving.doctor.differences import Profile
from serving.doctor.findings import Finding
from serving.doctor.pooling import Pooled, judge_pooled, pool_sample
from serving.doctor.samples import common_requests, template_fields
from serving.doctor.tiers import judge_tiers
from serving.doctor.tool_calls import check_tool_call

_LOG_FIX = "Check the URL and the engine's log. An engine with a key needs `replica_api_key`."


@dataclass(slots=True)
class Examined:
    url: str
    findings: list[Finding] = field(default_factory=list)
    cards: dict[str, ModelCard] = field(default_factory=dict)
    # By model. An adapter shares its base model's template, and has none here.
    profiles: dict[str, Profile] = field(default_factory=dict)
    has_disk: bool = False
    is_pooling: bool = False
    # What a pooling model made of a sample.
    pooled: Pooled | None = None


class _Version(msgspec.Struct):
    version: str


async def examine(http: httpx.AsyncClient, replica: Replica) -> Examined:
    """`replica` has been probed."""
    url, examined = replica.url, Examined(replica.url)
    if not (model := replica.base_model):
        cause = "it serves no model" if replica.up else replica.fault or "it does not answer"
        return Examined(url, [Finding("reach", "fault", f"The gateway cannot use it: {cause}.", _LOG_FIX)])
    examined.cards, examined.is_pooling = replica.cards, "generate" not in replica.tasks
    try:
        figures, version = await _figures(http, url), await _version(http, url)
        for card in replica.cards.values():
            if not card.parent:
                rendering = None if examined.is_pooling else await _rendering(Renderer(http, url, card.id))
                examined.profiles[card.id] = Profile(
                    card.root, card.max_model_len, figures.block_tokens, version, rendering
                )
        examined.findings.append(await check_key(http, url))
        if examined.is_pooling:
            examined.pooled = await pool_sample(http, replica, model)
            examined.findings.append(judge_pooled(examined.pooled, replica, replica.cards[model]))
            return examined
        examined.findings.append(_metrics(figures))
        context_tokens = replica.cards[model].max_model_len or ASSUMED_CONTEXT_TOKENS
        reuse = await measure_reuse(http, url, model, context_tokens, figures)
        examined.findings += judge_reuse(reuse, figures.cache_config)
        if replica.cards[model].owned_by == "vllm" and figures.cache_config:
            # Read again, since vLLM describes its tiers only once it has served a call.
            tiers = (await _figures(http, url)).tiers
            examined.findings.append(judge_tiers(tiers))
            examined.has_disk = bool(tiers and tiers.has_disk)
        examined.findings += await check_tool_call(Renderer(http, url, model), replica.cards[model])
    except (httpx.HTTPError, msgspec.DecodeError) as error:
        examined.findings.append(failed(error))
    return examined


def failed(error: Exception) -> Finding:
    if isinstance(error, httpx.HTTPStatusError):
        cause = f"{error.request.url.path} answers {error.response.status_code}: {error.response.text[:200]}"
    else:
        cause = str(error) or type(error).__name__
    return Finding("reach", "fault", f"A probe failed: {cause}", "Check the engine's log and its load.")


def _metrics(figures: Figures) -> Finding:
    if figures.started_ms and figures.block_tokens:
        return Finding(
            "metrics", "ok", f"It gives its start time, and blocks of {figures.block_tokens} tokens."
        )
    if figures.ranks > 1 and figures.block_tokens:
        # vLLM then runs an API process for each rank, which is worth more than the start time that it hides.
        return Finding(
            "metrics", "ok", f"It has {figures.ranks} ranks, and blocks of {figures.block_tokens} tokens."
        )
    message = "It gives no start time or no block size, so the gateway explains its misses less exactly."
    fix = "Let the gateway reach /metrics, and give vLLM --api-server-count 1 and no --disable-log-stats."
    return Finding("metrics", "warning", message, fix)


async def _figures(http: httpx.AsyncClient, url: str) -> Figures:
    return read_figures((await http.get(f"{url}/metrics")).text)


async def _version(http: httpx.AsyncClient, url: str) -> str | None:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode((await http.get(f"{url}/version")).content, type=_Version).version
    return None


async def _rendering(renderer: Renderer) -> str | None:
    prompts = []
    for request in common_requests().values():
        with suppress(NotRendered):
            prompts.append(await renderer.ids(**template_fields(request)))
    return xxh32_hexdigest(msgspec.json.encode(prompts)) if prompts else None
