"""Replicas that are added, cordoned and removed under a running gateway."""

import json

import pytest
from typer.testing import CliRunner

from gateway.store.replicas import StoredReplica
from gateway.upstream.membership import members
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.messages import user
from tests.support.talk import Talk
from warmline.cli import app

CLIENT, ADMIN = "client-0123456789abcdef", "admin-0123456789abcdef"


def replicas(gateway, *words, code=0, **environment):
    result = CliRunner().invoke(app, ["replicas", *words, "--url", gateway.url], env=environment)
    assert result.exit_code == code, result.output
    return result.stdout if code == 0 else result.stderr


def states(gateway):
    return {row["url"]: row["state"] for row in json.loads(replicas(gateway, "list", "--json"))}


@pytest.mark.parametrize(
    ("stored", "fleet"),
    [
        ([("a", "cordoned", False), ("c", "open", True)], {"a": True, "b": False, "c": False}),
        ([("a", "removed", False)], {"b": False}),
        ([("of another start", "cordoned", False)], {"a": False, "b": False}),
        ([("a", "removed", False), ("b", "removed", False)], {"a": False, "b": False}),
    ],
)
def test_members(stored, fleet):
    assert members(["a", "b"], [StoredReplica(*row) for row in stored]) == fleet


def test_changes_reach_another_gateway_and_outlast_a_restart(running, tmp_path, database_url):
    a, b, c = (running(FakeEngine()).url for _ in range(3))
    after = {a: "cordoned", c: "up"}

    def gateway():
        return RunningGateway([a, b], tmp_path, database_url=database_url)

    with gateway() as first, gateway() as second:
        assert c in replicas(first.wait_for_replicas(), "add", f"{c}/v1/")
        replicas(first, "cordon", a)
        replicas(first, "remove", b)
        wait_until(lambda: states(first) == states(second) == after)
    with gateway() as again:
        wait_until(lambda: states(again) == after)
        for words in (("add", b), ("uncordon", a), ("cordon", c), ("uncordon", c), ("remove", c)):
            replicas(again, *words)
        wait_until(lambda: states(again) == {a: "up", b: "up"})


def test_a_cordoned_replica_keeps_its_conversation_and_takes_no_new_one(start):
    gateway, home, other = start(replicas=2)
    talk = Talk(gateway).after(1)

    def newcomers(name):
        return {gateway.chat([user(f"{name} {n}")]).headers["x-warmline-replica"] for n in range(6)}

    replicas(gateway, "cordon", home.url)
    assert newcomers("during") == {other.url}
    assert talk.after(2).stayed() and len(home.received) == 3
    replicas(gateway, "uncordon", home.url)
    assert home.url in newcomers("after")


def test_a_removed_replica_finishes_its_stream_and_its_conversation_moves(start, caplog):
    gateway, home, other = start(replicas=2, token_s=0.01)
    talk = Talk(gateway).after(1)
    body = {"model": MODEL, "messages": [*talk.messages, user("go")], "stream": True, "ignore_eos": True}
    with gateway.http.stream("POST", "/v1/chat/completions", json=body | {"max_tokens": 150}) as stream:
        replicas(gateway, "cordon", home.url)
        assert states(gateway)[home.url] == "draining"
        replicas(gateway, "remove", home.url)
        assert states(gateway)[home.url] == "leaving"
        assert talk.ask().headers["x-warmline-replica"] == other.url
        assert stream.read().endswith(b"data: [DONE]\n\n")
    row = gateway.row_of(stream)
    assert (row.outcome, row.replica, row.output_tokens) == ("ok", home.url, 150)
    assert states(gateway) == {other.url: "up"} and "Traceback" not in caplog.text


def test_bad_changes_are_refused(start):
    gateway, engine = start()
    for words, cause in {
        ("add", "engine:8000"): "`url` is invalid",
        ("add", engine.url.replace("//", "//me:secret@")): "give only scheme",
        ("add", gateway.url): "the gateway's own address",
        ("cordon", f"{engine.url}/other"): "is not one of the replicas",
        ("remove", engine.url): "the only replica",
    }.items():
        assert cause in replicas(gateway, *words, code=1)
    for body, status in ((b"[", 400), (b'{"url": "\xff"}', 400), (b'{"url": 1}', 400), (b" " * 20_000, 413)):
        headers = {"content-type": "application/json"}
        assert gateway.http.post("/admin/replicas/add", content=body, headers=headers).status_code == status
    assert states(gateway) == {engine.url: "up"}


def test_without_keys_neither_a_page_nor_a_proxied_caller_changes_the_fleet(start):
    gateway, engine = start()
    for headers, status in (
        ({"origin": "https://example.com"}, 403),
        ({"origin": gateway.url, "sec-fetch-site": "same-origin"}, 403),
        ({"content-type": "text/plain"}, 415),
        ({"x-forwarded-for": "192.0.2.1"}, 403),
    ):
        response = gateway.http.post("/admin/replicas/cordon", json={"url": engine.url}, headers=headers)
        assert response.status_code == status
    assert states(gateway) == {engine.url: "up"}


def test_adding_needs_an_admin_key_and_the_key_that_the_replica_will_be_sent(start, running):
    settings = {"keys": f"a:{CLIENT},ops:{ADMIN}:admin", "replica_api_key": "engine-key"}
    gateway, _ = start(settings=settings)
    new = running(FakeEngine(model="new", api_key="engine-key"))
    proof = {"WARMLINE_REPLICA_API_KEY": "engine-key"}
    assert "admin key" in replicas(gateway, "add", new.url, "--key", CLIENT, code=1, **proof)
    assert "needs that key too" in replicas(gateway, "add", new.url, "--key", ADMIN, code=1)
    assert new.url not in replicas(gateway, "list", "--key", ADMIN)
    replicas(gateway, "add", new.url, "--key", ADMIN, **proof)
    wait_until(lambda: gateway.chat([user("hi")], {"x-api-key": CLIENT}, model="new").is_success)
