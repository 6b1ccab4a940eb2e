"""The time between SIGTERM and the drain."""

from tests.fakes.background import wait_until
from tests.support.messages import user


def test_calls_are_served_and_each_closes_its_connection(start):
    gateway, _ = start(settings={"notice_s": 600})
    assert "connection" not in gateway.chat([user("hi")]).headers
    gateway._server.should_exit = True
    try:
        wait_until(lambda: gateway.http.get("/health").headers.get("connection") == "close")
        late = gateway.chat([user("hi")])
        assert (late.status_code, late.headers["connection"]) == (200, "close")
    finally:
        gateway._server.force_exit = True
