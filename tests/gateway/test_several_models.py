"""Aliases, LoRA adapters, and servers that are not vLLM."""

import logging

import pytest

from gateway.config.settings import SettingsError
from gateway.config.sources import load_settings
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.strict import StrictServer
from tests.fakes.template import MODEL
from tests.gateway.test_chat import chunks_of
from tests.gateway.test_guards import AGENT, LOOP, stubborn
from tests.support.gateway import RunningGateway
from tests.support.messages import user
from tests.support.talk import TOOLS, Talk

HI = [user("hi")]
KEYS = {name: f"{name}-0123456789abcdef" for name in "ab"}
KEYED = {"keys": ",".join(f"{name}:{key}" for name, key in KEYS.items())}
A, B = ({"x-api-key": key} for key in KEYS.values())


def listed(gateway, headers=None):
    return [card["id"] for card in gateway.http.get("/v1/models", headers=headers).json()["data"]]


@pytest.fixture
def before(running, tmp_path):
    def before(*engines, **settings):
        urls = [running(engine).url for engine in engines]
        return running(RunningGateway(urls, tmp_path, **settings)).wait_for_replicas()

    return before


def test_an_alias_is_its_model_under_another_name(start):
    gateway, *engines = start(replicas=2, settings={"aliases": {"fast": MODEL, "gone": "not served"}})
    assert listed(gateway) == [MODEL, "fast"]
    assert gateway.http.get("/v1/models/fast").json()["id"] == "fast"
    assert gateway.chat(HI, model="gone").status_code == 404
    talk = Talk(gateway)
    for talk.fields["model"] in ("fast", MODEL, "fast"):
        assert talk.ask().json()["model"] == talk.fields["model"]
    assert talk.stayed() and talk.misses() == [None] * 3
    assert gateway.row_of(talk.responses[-1]).model == MODEL
    streaming = {"model": "fast", "stream": True, "stream_options": {"include_usage": True}}
    for response in (gateway.chat(HI, **streaming), gateway.chat(LOOP, AGENT, tools=TOOLS, **streaming)):
        assert {chunk["model"] for chunk in chunks_of(response)} == {"fast"}
    assert {call.body["model"] for engine in engines for call in engine.received} == {MODEL}


def test_tenants_and_policies_go_by_the_name_that_the_client_used(start):
    settings = {
        "aliases": {"fast": MODEL, "coder": MODEL},
        "model_policies": {MODEL: "chat", "coder": "agent"},
        "tenants": {"a": {"models": ["fast"]}},
    }
    gateway, _ = start(settings=settings | KEYED)
    assert listed(gateway, A) == ["fast"]
    assert [gateway.chat(HI, A, model=name).status_code for name in ("fast", "coder", MODEL)] == [
        200,
        403,
        403,
    ]
    policies = [gateway.chat(HI, B, model=name).headers["x-warmline-policy"] for name in ("fast", "coder")]
    assert policies == ["chat", "agent"]


def test_an_alias_of_an_alias_is_refused():
    with pytest.raises(SettingsError, match="aliases: 'a' must name a served model"):
        load_settings({"aliases": {"a": "b", "b": "c"}}, needs_replicas=False)


def test_an_adapter_goes_only_where_it_is_loaded(start):
    gateway, *engines = start(replicas=3, context_tokens=4096)
    assert gateway.chat(HI, model="sql").status_code == 404
    engines[1].adapters.append("sql")
    wait_until(lambda: "sql" in listed(gateway))
    assert gateway.http.get("/v1/models/sql").json()["max_model_len"] == 4096
    assert all(gateway.chat([user(f"{n}")], model="sql").is_success for n in range(6))
    assert [len(engine.received) for engine in engines] == [0, 6, 0]
    engines[1].adapters.clear()
    wait_until(lambda: gateway.chat(HI, model="sql").status_code == 404)
    assert all(gateway.replicas_up())


def test_a_strict_server_is_sent_only_what_the_client_sent(before, caplog):
    server = StrictServer()
    schedule = {"max_turns": 5, "every_turns": 3, "keep_turns": 1, "summary_model": MODEL}
    gateway = before(server, shared_cache_tenants="a", policies={"default": schedule}, **KEYED)
    assert chunks_of(gateway.chat(HI, A, stream=True))
    assert server.received[0].body == {"model": MODEL, "messages": HI, "stream": True}
    assert chunks_of(gateway.chat(HI, A, stream=True, stream_options={"include_usage": True}))[-1]["usage"]
    assert gateway.chat(HI, A, cache_salt="mine").json()["error"]["param"] == "cache_salt"
    Talk(gateway, headers=A).after(7)
    assert gateway.rows(1, kind="summary")[0].outcome == "ok"
    server.reply = stubborn
    guarded = gateway.chat(LOOP, A | AGENT, tools=TOOLS)
    assert guarded.json()["choices"][0]["message"]["content"] == "Again."
    assert [row.outcome for row in gateway.rows() if row.outcome != "ok"] == ["400"]
    assert server.strays == ["/health", "/metrics"]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_tenant_stays_off_servers_that_cannot_keep_it_apart_unless_the_operator_says(before):
    strict, alone, vllm = StrictServer(), StrictServer(model="other"), FakeEngine()
    gateway = before(strict, alone, vllm, shared_cache_tenants="b", tokenizer=MODEL, **KEYED)

    def used(key):
        return {gateway.chat([user(f"{n}")], key).headers["x-warmline-replica"] for n in range(4)}

    assert used(A) == {vllm.url}
    assert strict.url in used(B)
    assert all(call.body["cache_salt"] for call in vllm.received)
    refusal = gateway.chat(HI, A, model="other")
    assert refusal.status_code == 403 and "shared_cache_tenants" in refusal.text
    assert gateway.chat(HI, B, model="other").is_success
    vllm.stop()
    assert gateway.chat(HI, A).status_code in (502, 503)
