"""Run every check: of each replica, then of each model."""

import asyncio
from collections.abc import Mapping, Sequence

import httpx
import msgspec

from gateway.prompt.tokens import TokenCounter
from gateway.protocol.request import Request
from gateway.upstream.model import model_facts
from gateway.upstream.replicas.health import Replica
from gateway.upstream.replicas.rendering import Renderer
from gateway.upstream.replicas.template_overhead import measure_overhead
from gateway.upstream.tokenizer import tokenizer_or_estimate
from serving.doctor.differences import judge_differences
from serving.doctor.findings import Finding, about
from serving.doctor.pooling import judge_outputs
from serving.doctor.replica import Examined, examine, failed
from serving.doctor.samples import common_requests, counted
from serving.doctor.sharing import check_sharing
from serving.doctor.sizes import check_counts, judge_room
from serving.doctor.target import Target
from serving.doctor.template import check_template

# A probe waits in the engine's queue like any other call.
_TIMEOUT = httpx.Timeout(120, connect=5)


async def check_up(target: Target, request: Request | None = None) -> list[Finding]:
    settings = target.settings
    async with httpx.AsyncClient(
        headers=settings.replica_headers,
        timeout=_TIMEOUT,
        # Loading a tokenizer can outlast the engine's keep-alive.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=False,
    ) as http:
        replicas = [Replica(url) for url in dict.fromkeys(settings.replicas)]
        await asyncio.gather(*(replica.probe(http) for replica in replicas))
        dates = [replica.dates.current for replica in replicas]
        findings = await _check_all(http, replicas, target, request)
        if all([await each.has_date(http, was) for each, was in zip(replicas, dates, strict=True)]):
            return findings
        # The checks compare prompts, and midnight changed those that hold the date.
        return await _check_all(http, replicas, target, request)


async def _check_all(
    http: httpx.AsyncClient, probed: Sequence[Replica], target: Target, request: Request | None
) -> list[Finding]:
    replicas = await asyncio.gather(*(examine(http, replica) for replica in probed))
    findings = [finding for replica in replicas for finding in about(replica.url, replica.findings)]
    pooling = [replica for replica in replicas if replica.is_pooling]
    for name in sorted({name for replica in pooling for name in replica.profiles}):
        findings += about(
            name, _check_pooling_model(name, [each for each in pooling if name in each.profiles])
        )
    replicas = [replica for replica in replicas if not replica.is_pooling]
    served = {name for replica in replicas for name in replica.cards}
    for name in sorted({name for replica in replicas for name in replica.profiles}):
        # A sample for a model that is not served here, such as a hosted one, is tried on each.
        fits = request and (request.model == name or request.model not in served)
        own = {"your request": request} if request and fits else {}
        findings += about(name, await _check_model(http, name, replicas, target, own))
    return findings


def _check_pooling_model(name: str, replicas: Sequence[Examined]) -> list[Finding]:
    outputs = {replica.url: replica.pooled for replica in replicas if replica.pooled}
    faults = judge_outputs(outputs) if outputs else []
    return faults or judge_differences({replica.url: replica.profiles[name] for replica in replicas})


async def _check_model(
    http: httpx.AsyncClient,
    name: str,
    replicas: Sequence[Examined],
    target: Target,
    own: Mapping[str, Request],
) -> list[Finding]:
    profiles = {replica.url: replica.profiles[name] for replica in replicas if name in replica.profiles}
    findings = judge_differences(profiles)
    facts = target.facts.get(name) or model_facts(name, [each.cards for each in replicas], target.settings)
    url = max(profiles, key=lambda url: profiles[url].rendering is not None)
    renderer = Renderer(http, url, name)
    tokenizer = await asyncio.to_thread(tokenizer_or_estimate, facts.tokenizer_source)
    try:
        counter = TokenCounter(tokenizer, await measure_overhead(renderer, tokenizer), facts.context_tokens)
        if profiles[url].rendering:
            findings += await check_template(renderer)
        else:
            findings.append(Finding("template", "skipped", "No replica of it has /tokenize."))
        findings.append(await check_counts(renderer, counter, {**common_requests(), **own}))
        with_disk = [replica.url for replica in replicas if replica.has_disk and name in replica.profiles]
        if len(with_disk) > 1 and (block_tokens := profiles[with_disk[0]].block_tokens):
            findings.append(await check_sharing(http, with_disk, name, block_tokens))
    except (httpx.HTTPError, msgspec.DecodeError) as error:
        return [*findings, failed(error)]
    heads = {source: counted(request, counter).head.tokens for source, request in own.items()}
    if name in target.heads:
        heads["a recent call"] = target.heads[name]
    if not heads:
        cause = (
            f"No ledger was read: {target.ledger_error}" if target.ledger_error else "No recent call is known"
        )
        return [*findings, Finding("room", "skipped", f"{cause}. A sample in --request FILE will do.")]
    return [*findings, judge_room(heads, facts.context_tokens, target.settings.output_reserve)]
