import asyncio

from gateway.config.settings import Settings
from serving.doctor.checkup import check_up
from serving.doctor.target import Target


def test_an_engine_as_the_launcher_starts_it_passes_every_check(engine):
    findings = asyncio.run(check_up(Target(Settings(replicas=[str(engine.base_url)]))))
    levels = {finding.check: finding.level for finding in findings if finding.level != "ok"}
    # SmolLM2's template renders no tools. The fake's does, but it calls none.
    drops = {} if engine.get("/version").json()["version"] == "fake" else {"messages": "warning"}
    is_vllm = engine.get("/v1/models").json()["data"][0]["owned_by"] == "vllm"
    # The fake has none, and nor has vLLM on a machine that is short of memory.
    no_tier = {"tiers": "warning"} if is_vllm and "kv_offload_" not in engine.get("/metrics").text else {}
    assert levels == {"room": "skipped", "tools": "skipped"} | drops | no_tier
