import asyncio

from gateway.config import Settings
from serving.doctor.checkup import check_up
from serving.doctor.target import Target


def test_an_engine_as_the_launcher_starts_it_passes_every_check(engine):
    findings = asyncio.run(check_up(Target(Settings(replicas=[str(engine.base_url)]))))
    levels = {finding.check: finding.level for finding in findings if finding.level != "ok"}
    # SmolLM2's template renders no tools. The fake's does, but it calls none.
    drops = {} if engine.get("/version").json()["version"] == "fake" else {"messages": "warning"}
    assert levels == {"room": "skipped", "tools": "skipped"} | drops
