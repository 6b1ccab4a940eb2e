"""What the console is served from. These need no browser."""

import re
from unittest.mock import ANY

import pytest

from gateway.protocol.error_page import error_page
from gateway.protocol.errors import ApiError
from tests.fakes.background import wait_until
from tests.fakes.template import MODEL
from tests.support.messages import assistant, prose, user


def replicas(gateway):
    return gateway.http.get("/admin/fleet").json()["replicas"]


def test_the_page_and_its_files_are_served_under_a_strict_policy_and_nothing_else_is(start):
    gateway, _ = start()
    for path, kind in [("", "text/html"), ("/main.js", "text/javascript"), ("/page.css", "text/css")]:
        response = gateway.http.get(f"/console{path}")
        policy = response.headers["content-security-policy"]
        assert response.status_code == 200 and response.headers["content-type"].startswith(kind)
        assert "default-src 'none'" in policy and "trusted-types 'none'" in policy and "unsafe" not in policy
    for name in ("absent.js", "routes.py", "..%2Froutes.py"):
        assert gateway.http.get(f"/console/{name}").status_code == 404
    assert gateway.http.get("/console/?tenant=a").headers["location"].endswith("/console?tenant=a")


def test_only_an_admin_key_reads_them(start):
    gateway, _ = start(settings={"keys": "a:a-0123456789abcdef,ops:ops-0123456789abcdef:admin"})
    for path in ("/console", "/console/main.js", "/admin/fleet"):
        logins = [None, ("", "a-0123456789abcdef"), ("", "ops-0123456789abcdef")]
        assert [gateway.http.get(path, auth=login).status_code for login in logins] == [401, 401, 200]


def test_only_a_browser_that_opens_the_console_is_refused_with_a_page(start):
    gateway, _ = start()
    for path, accept, kind in [
        ("/console", "text/html,*/*", "text/html"),
        ("/console", "*/*", "application/json"),
        ("/v1/models", "text/html,*/*", "application/json"),
    ]:
        response = gateway.http.get(path, headers={"accept": accept, "host": "unlisted.example"})
        assert (response.status_code, response.headers["content-type"].split(";")[0]) == (403, kind)
        assert "allowed_hosts" in response.text
    page = error_page(ApiError(401, "Send a header.", code="missing_api_key"))
    assert b"needs an admin key" in page and b"header" not in page
    assert b"&lt;script&gt;" in error_page(ApiError(403, "<script>"))


def test_the_fleet_has_each_replicas_state_load_and_resident_tokens(start):
    gateway, engine = start(reply="Yes.")
    opening = [user(prose(2000))]
    for messages in (opening, [*opening, assistant("Yes."), user(prose(1000, 1))], [user("hi")]):
        gateway.chat(messages).raise_for_status()
    wait_until(gateway.is_idle)
    [replica] = replicas(gateway)
    assert replica == {
        "url": engine.url,
        "state": "up",
        "fault": None,
        "models": [MODEL],
        "running_calls": 0,
        "queued_tokens": 0,
        "waiting_calls": 0,
        "claimed_tokens": ANY,
        "kv_tokens": 2**28,
        "tiers": None,
        "resident_conversations": 2,
        "resident_tokens": pytest.approx(sum(call.prompt_tokens for call in engine.received[1:]), rel=0.02),
    }

    engine.token_s = 1
    body = {"model": MODEL, "messages": [user("slowly")], "stream": True}
    engine.reply = prose(500)
    with gateway.http.stream("POST", "/v1/chat/completions", json=body):
        [busy] = replicas(gateway)
    assert (busy["running_calls"], busy["resident_conversations"]) == (1, 3)

    engine.stop()
    [down] = wait_until(lambda: [replica for replica in replicas(gateway) if replica["state"] == "down"])
    assert (down["fault"], down["resident_tokens"]) == ("it cannot be reached", 0)


def test_a_restarted_replica_holds_nothing_in_the_fleet_or_the_metrics_before_any_new_call(start):
    gateway, engine = start(reply="Yes.")
    gateway.chat([user(prose(2000))]).raise_for_status()

    def held():
        [replica] = replicas(gateway)
        gauges = re.findall(r"_(?:claimed|resident)_tokens{.*} (.*)", gateway.http.get("/metrics").text)
        assert len(gauges) == 2
        own = [replica[name] for name in ("claimed_tokens", "resident_conversations", "resident_tokens")]
        return any([*own, *map(float, gauges)])

    assert held()
    engine.healthy = False
    wait_until(lambda: not any(gateway.replicas_up()))
    assert not held()
    gateway.restart(engine)
    assert not held()
    gateway.chat([user("hi")]).raise_for_status()
    assert replicas(gateway)[0]["resident_conversations"] == 1
