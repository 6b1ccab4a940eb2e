"""The time between SIGTERM and the drain."""

import time

import httpx

from tests.fakes.background import wait_until
from tests.support.messages import user


def test_a_connection_from_before_gets_one_more_answer_even_after_the_notice(start):
    gateway, _ = start(settings={"notice_s": 0.1, "drain_s": 600})
    assert "connection" not in gateway.chat([user("hi")]).headers
    gateway._server.should_exit = True
    wait_until(lambda: "connection" in httpx.get(f"{gateway.url}/health", trust_env=False).headers)
    time.sleep(0.4)
    late = gateway.chat([user("hi")])
    assert (late.status_code, late.headers["connection"]) == (200, "close")
    gateway._thread.join(60)
    assert not gateway._thread.is_alive()
