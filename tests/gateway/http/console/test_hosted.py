"""Hosted models in the console's fleet."""

from playwright.sync_api import expect

from tests.support.gateway import RunningGateway
from tests.support.messages import prose
from tests.support.providers import FakeAnthropic, hosting
from tests.support.talk import Talk


def test_the_fleet_has_each_hosted_models_state_and_hit_rate(call_node, running, tmp_path):
    provider = running(FakeAnthropic())
    gateway = running(
        RunningGateway([], tmp_path, hosted={name: hosting(provider) for name in ("far", "idle")})
    )
    Talk(gateway, prose(6000), model="far").after(2)
    rows = gateway.rows(2)
    console = call_node(gateway).open()
    expect(console.page.locator("#fleet table")).to_have_count(1)
    far, idle = console.page.locator("#fleet tbody").all_inner_texts()
    assert f"{rows[1].cached_tokens / sum(row.input_tokens for row in rows):.1%}" in far
    assert "up" in far.lower() and "unused" in idle.lower()
