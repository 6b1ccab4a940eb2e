"""What the gateway's own probes make of each engine."""

import asyncio

import httpx

from gateway.upstream.replicas.health import Replica
from gateway.upstream.replicas.rendering import Renderer
from gateway.upstream.replicas.template_probes import probe_template
from tests.contract.client import BLOCK_TOKENS, MODEL


def test_the_gateway_learns_all_that_it_asks(engine):
    replica = Replica(str(engine.base_url).rstrip("/"))

    async def probe():
        async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
            await replica.probe(http)
            return await probe_template(Renderer(http, replica.url, MODEL))

    traits = asyncio.run(probe())
    assert (replica.up, replica.block_tokens, replica.busy_calls) == (True, BLOCK_TOKENS, 0)
    assert replica.boot == round(engine.metrics().sample("process_start_time_seconds").value * 1000)
    assert replica.rendering
    assert replica.kv_tokens >= replica.cards[MODEL].max_model_len
    assert (traits.system_in_place, traits.rewrites) == (True, None)
    # SmolLM2's template does not name the developer role. The fake's does.
    assert traits.developer_in_place == (engine.get("/version").json()["version"] == "fake")
