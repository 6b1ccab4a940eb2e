"""Tenants as their clients meet them, over real sockets."""

import json
import logging

import openai
import pytest
from typer.testing import CliRunner

from tests.contract.conftest import ENGINES, faked, launched
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.logs import logged_calls
from tests.support.messages import user
from warmline.cli import app

KEYS = {name: f"{name}-0123456789abcdef" for name in ("a", "b", "ops")}
KEYED = {"keys": f"a:{KEYS['a']},b:{KEYS['b']},ops:{KEYS['ops']}:admin"}
A, B, OPS = ({"x-api-key": key} for key in KEYS.values())
HI = [user("hi")]


def code(response):
    return response.status_code, response.json().get("error", {}).get("code")


def test_keys_are_created_listed_and_revoked_under_a_running_gateway(start, running, tmp_path, database_url):
    def keys(*words):
        words = ["keys", *words, "--data-dir", str(tmp_path / "data")]
        return CliRunner().invoke(app, words, env={"WARMLINE_DATABASE_URL": database_url})

    gateway, _ = start(settings={"database_url": database_url})
    assert gateway.chat(HI).status_code == 200
    [key] = keys("create", "search").stdout.splitlines()
    wait_until(lambda: code(gateway.chat(HI)) == (401, "missing_api_key"))
    client = running(openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=key, max_retries=0))
    assert client.chat.completions.create(model=MODEL, messages=HI).choices

    [listed] = json.loads(keys("list", "--json").stdout)
    assert (listed["tenant"], listed["role"], listed["revoked"]) == ("search", "client", None)
    assert listed["id"] in (table := keys("list").stdout) and key not in table
    assert (keys("revoke", "0").exit_code, keys("create", "Two Words").exit_code) == (1, 2)
    assert keys("revoke", listed["id"]).exit_code == 0
    wait_until(lambda: code(gateway.chat(HI, {"x-api-key": key})) == (401, "invalid_api_key"))
    assert gateway.chat(HI).status_code == 401


def test_only_an_admin_sees_the_fleet(start):
    gateway, engine = start(settings=KEYED)
    for headers in ({}, A):
        assert gateway.http.get("/ready", headers=headers).json() == {"ready": True, "replicas_up": 1}
    assert engine.url in gateway.http.get("/ready", headers=OPS).text


def test_a_page_on_another_origin_cannot_use_a_keyless_gateway(start):
    gateway, engine = start()
    body = json.dumps({"model": MODEL, "messages": HI})
    headers = {"origin": "https://page.example", "content-type": "text/plain"}
    response = gateway.http.post("/v1/chat/completions", content=body, headers=headers)
    assert (code(response), engine.received) == ((403, "origin_not_allowed"), [])
    assert engine.url not in gateway.http.get("/ready", headers={"host": "page.example"}).text


def test_a_tenant_learns_of_no_model_that_it_may_not_use(running, tmp_path):
    engines = [running(FakeEngine()), running(FakeEngine())]
    engines[1].model = "hidden"
    settings = KEYED | {"tenants": {"a": {"models": [MODEL, "gone"]}}}
    gateway = running(RunningGateway([e.url for e in engines], tmp_path, **settings)).wait_for_replicas()

    def listed(headers):
        return {card["id"] for card in gateway.http.get("/v1/models", headers=headers).json()["data"]}

    assert (listed(A), listed(B)) == ({MODEL}, {MODEL, "hidden"})
    hidden, unknown, gone = (gateway.chat(HI, A, model=name) for name in ("hidden", "unknown", "gone"))
    assert (code(hidden), code(gone)) == ((403, "model_not_allowed"), (404, "model_not_found"))
    assert hidden.text == unknown.text == gateway.http.get("/v1/models/hidden", headers=A).text
    assert "hidden" not in hidden.text + gone.text


def test_the_policy_is_the_headers_then_the_tenants_then_the_models(start):
    tenants = {"a": {"policy": "agent", "policies": ["stable"]}}
    gateway, _ = start(settings=KEYED | {"tenants": tenants, "model_policies": {MODEL: "chat"}})
    asked = [A | {"x-warmline-policy": "stable"}, A | {"x-warmline-policy": "agent"}, A, B]
    chosen = [gateway.chat(HI, headers).headers["x-warmline-policy"] for headers in asked]
    assert chosen == ["stable", "agent", "agent", "chat"]
    refused = gateway.chat(HI, A | {"x-warmline-policy": "observe"})
    assert code(refused) == (403, "policy_not_allowed")
    assert refused.json()["error"]["message"].endswith("one of stable, agent.")


def test_refusals_of_known_tenants_are_recorded_and_limit_nobody_else(start, caplog):
    caplog.set_level(logging.INFO, "gateway")
    gateway, _ = start(settings=KEYED | {"tenant_defaults": {"requests_per_minute": 1}})
    responses = [gateway.chat(HI, headers) for headers in ({}, A, A, B)]
    responses.append(gateway.http.get("/metrics", headers=B))
    assert [response.status_code for response in responses] == [401, 200, 429, 200, 403]
    assert 1 <= int(responses[2].headers["retry-after"]) <= 60
    recorded = {call["request_id"]: (call["tenant"], call["outcome"]) for call in logged_calls(caplog, 3)}
    assert [recorded.get(response.headers["x-request-id"]) for response in responses] == [
        None,
        ("a", "ok"),
        ("a", "rate_limit_exceeded"),
        ("b", "ok"),
        # It was no call to a model.
        None,
    ]


def test_tokens_are_charged_as_the_engine_counts_them_and_cached_ones_are_free(start):
    gateway, _ = start(settings=KEYED | {"tenant_defaults": {"tokens_per_minute": 3000}})
    messages = [user("word " * 2000)]
    for _ in range(4):
        messages += [gateway.chat(messages, A).json()["choices"][0]["message"], user("more")]
    assert gateway.chat([user("other " * 9000)], A).status_code == 200
    assert code(gateway.chat(HI, A)) == (429, "token_limit_exceeded")


def test_every_exit_frees_its_slot(start):
    gateway, engine = start(settings=KEYED | {"tenant_defaults": {"concurrency": 1}}, token_s=0.05)
    body = {"model": MODEL, "messages": HI, "stream": True, "ignore_eos": True, "max_tokens": 5000}
    with gateway.http.stream("POST", "/v1/chat/completions", json=body, headers=A):
        assert code(gateway.chat(HI, A)) == (429, "concurrency_limit_exceeded")
    wait_until(lambda: gateway.chat(HI, A).status_code == 200)
    assert gateway.http.post("/v1/chat/completions", content="{", headers=A).status_code == 400
    assert code(gateway.chat(HI, A, cache_salt=5)) == (400, "invalid_value")
    assert gateway.chat(HI, A, model="unknown").status_code == 404
    engine.stop()
    assert {gateway.chat(HI, A).status_code for _ in range(2)} <= {502, 503}


def test_tenants_share_neither_a_conversation_nor_a_media_id(start):
    gateway, engine = start(settings=KEYED)
    messages = [user([{"type": "image_url", "image_url": {"url": "data:,"}, "uuid": "photo"}])]
    first = gateway.chat(messages, A)
    messages += [first.json()["choices"][0]["message"], user("and?")]
    responses = [first, gateway.chat(messages, B), gateway.chat(messages, A)]
    conversations = [response.headers["x-warmline-conversation"] for response in responses]
    uuids = [call.body["messages"][0]["content"][0]["uuid"] for call in engine.received]
    for mine, theirs, mine_again in (conversations, uuids):
        assert mine == mine_again != theirs


@pytest.mark.parametrize("kind", ENGINES)
def test_a_second_tenant_gets_none_of_the_firsts_cache(kind, running, tmp_path):
    engine = running(faked() if kind == "fake" else launched(kind, tmp_path / "engine.log"))
    gateway = running(RunningGateway([str(engine.base_url)], tmp_path / "data", **KEYED)).wait_for_replicas()
    text = "The tide tables for the northern harbour. " * 20
    for path, prompt in [("chat/completions", {"messages": [user(text)]}), ("completions", {"prompt": text})]:
        for salt in ({}, {"cache_salt": "shared"}):
            body = {"model": MODEL, "max_tokens": 1, **prompt, **salt}
            answers = [
                gateway.http.post(f"/v1/{path}", json=body, headers=key).json() for key in (A, B, A, B)
            ]
            cached = [
                (a["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0) for a in answers
            ]
            assert cached[:2] == [0, 0] and cached[2] == cached[3] > 100
