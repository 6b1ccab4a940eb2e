"""The date, in the real templates that write one."""

import asyncio
from datetime import datetime, timedelta, timezone

import httpx
import pytest

from gateway.upstream.replicas.rendering import Renderer
from serving.doctor.template import check_template
from tests.support.talk import Talk

# Hours ahead of UTC. These two zones never have the same date.
WEST, EAST = -12, 14
FORMATS = {
    "llama-3_2": "Today Date: %d %b %Y",
    "gpt-oss": "Current date: %Y-%m-%d",
    "mistral-medium-jinja": "The current date is %Y-%m-%d",
}
each_dated = pytest.mark.parametrize("name", FORMATS)


@pytest.fixture
def move_to(frontends, name):
    """Set the engine's time zone. Gives the date there, as the template writes it."""

    def move_to(hours):
        frontends[name].post("/time_zone", f"UTC{-hours:+}")
        return datetime.now(timezone(timedelta(hours=hours))).strftime(FORMATS[name])

    yield move_to
    move_to(0)


@each_dated
def test_the_model_reads_the_real_date_and_a_new_one_costs_one_miss(gateway, frontends, name, move_to):
    talk, causes = Talk(gateway, None, name, model=name), []
    for hours in (WEST, WEST, WEST, EAST, EAST):
        today = move_to(hours)
        causes.append(gateway.row_of(talk.ask(1500)).cause)
        assert today in frontends[name].script()[-1]
    assert causes == ["cold", None, None, "date_changed", None]


@each_dated
def test_the_doctor_is_content_with_the_date(frontends, name):
    async def check():
        async with httpx.AsyncClient(trust_env=False) as http:
            return await check_template(Renderer(http, frontends[name].url, name))

    [finding] = [finding for finding in asyncio.run(check()) if finding.check == "date"]
    assert finding.level == "ok" and "one miss a day" in finding.message
