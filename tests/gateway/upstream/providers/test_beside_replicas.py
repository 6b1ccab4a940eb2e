"""What reaches a provider, and from whom."""

import json
import logging

import pytest

from gateway.config.settings import Settings, SettingsError
from gateway.config.sources import load_settings
from gateway.protocol.errors import ApiError
from gateway.upstream.fleet import Fleet
from gateway.upstream.replicas.health import ModelCard
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.messages import user
from tests.support.providers import FakeOpenAI
from tests.support.talk import Talk

QUESTION = [user("Hello?")]
KEYS = {name: f"{name}-key-0123456789abcdef" for name in ("red", "blue", "green", "grey")}
SOURCE = "dns://localhost:9"
HOSTING = {"provider": "openai", "base_url": "http://127.0.0.1:9", "context_tokens": 1000}


def as_tenant(name):
    return {"authorization": f"Bearer {KEYS[name]}"}


def test_a_provider_gets_only_the_calls_that_name_it(host, running, kind):
    engine = running(FakeEngine())
    policies = {"default": {"max_turns": 3, "keep_turns": 1, "summary_model": MODEL}}
    settings = {"replica_api_key": "replica-key", "policies": policies, "aliases": {"best": "far"}}
    gateway, provider = host(kind(), [engine], settings)
    gateway.wait_for_replicas()
    assert {card["id"] for card in gateway.http.get("/v1/models").json()["data"]} == {MODEL, "far", "best"}
    talk = Talk(gateway, headers={"x-session-id": "mine", "anthropic-beta": "b", "cookie": "c=1"}).after(2)
    talk.fields["model"] = "best"
    for _ in range(5):
        assert gateway.row_of(talk.ask()).model == "far"
        wait_until(gateway.has_no_background_work)
    assert talk.responses[-1].json()["model"] == "best" and talk.misses()[2] == "model_changed"
    assert {row.replica for row in gateway.rows(1, kind="summary")} == {engine.url}
    talk.fields["model"] = MODEL
    assert talk.ask().headers["x-warmline-replica"] == engine.url
    engine.stop()
    assert gateway.chat(QUESTION).status_code in (502, 503)

    assert len(provider.bodies) == 5 and "mine" not in json.dumps(provider.bodies)
    own = {"authorization"} if kind is FakeOpenAI else {"x-api-key", "anthropic-version"}
    plain = {"host", "accept", "accept-encoding", "content-type", "content-length", "user-agent"}
    assert all(headers.keys() == own | plain for headers in provider.headers)
    assert "provider-key" in str(provider.headers) and "replica-key" not in str(provider.headers)


def test_tenants_share_a_providers_cache_only_if_the_operator_says_so(host, monkeypatch):
    monkeypatch.setenv("GREEN_KEY", "greens-own\n")
    settings = {
        "keys": [f"{name}:{key}" for name, key in KEYS.items()],
        "shared_cache_tenants": ["red", "blue"],
        "tenants": {"blue": {"tokens_per_minute": 10}},
    }
    gateway, provider = host(FakeOpenAI(), settings=settings, tenant_keys={"green": "$GREEN_KEY"})
    statuses = {
        name: gateway.chat(QUESTION, as_tenant(name), model="far", prompt_cache_key="app").status_code
        for name in KEYS
    }
    assert statuses == {"red": 200, "blue": 200, "green": 200, "grey": 403}
    assert [h["authorization"].split()[1] for h in provider.headers] == [
        "provider-key",
        "provider-key",
        "greens-own",
    ]
    assert len({body["prompt_cache_key"] for body in provider.bodies}) == 3
    listed = [len(gateway.http.get("/v1/models", headers=as_tenant(name)).json()["data"]) for name in KEYS]
    assert listed == [1, 1, 1, 0]
    gateway.rows(1, tenant="blue")
    assert (
        gateway.chat(QUESTION, as_tenant("blue"), model="far").json()["error"]["code"]
        == "token_limit_exceeded"
    )
    assert (
        gateway.chat(QUESTION, as_tenant("red"), model="far", cache_salt="s").json()["error"]["param"]
        == "cache_salt"
    )


def test_the_cache_key_is_the_conversations_unless_the_client_has_one(host):
    gateway, provider = host(FakeOpenAI())
    for name, fields in {
        "a": {},
        "b": {},
        "c": {"prompt_cache_key": "k"},
        "d": {"prompt_cache_key": "k"},
    }.items():
        Talk(gateway, name=name, model="far", **fields).after(2)
    keys = [body["prompt_cache_key"] for body in provider.bodies]
    assert [keys.index(key) for key in keys] == [0, 0, 2, 2, 4, 4, 4, 4]
    assert (
        gateway.http.post("/v1/completions", json={"model": "far", "prompt": "a"}).json()["error"]["param"]
        == "prompt"
    )


def test_it_serves_while_the_replicas_start(host):
    gateway, _ = host(FakeOpenAI(), [FakeEngine()])
    assert gateway.http.get("/ready").is_success and gateway.chat(QUESTION, model="far").is_success
    assert gateway.chat(QUESTION).json()["error"]["code"] == "no_replica_available"


def test_a_model_between_two_pods_is_unavailable_to_those_who_may_use_it():
    own = {"aliases": {"n": "near"}, "tenants": {"red": {"models": "far"}}, "discover": SOURCE}
    fleet = Fleet(Settings(hosted={"far": HOSTING}, **own))
    fleet.replicas.set_servers({"http://127.0.0.1:9": False})
    fleet.replicas["http://127.0.0.1:9"].cards = {"near": ModelCard("near")}
    fleet.replicas.set_servers({})
    fleet.models["other"] = fleet.models["far"]
    for name in ("near", "n"):
        with pytest.raises(ApiError, match=f"No replica of `{name}` is up"):
            fleet.require_models(fleet.settings, name, "blue")
    for name, tenant in (("near", "red"), ("near", None), ("never", "blue"), ("far", "red")):
        assert fleet.require_models(fleet.settings, name, tenant) is None


def test_calls_go_through_the_proxy_that_is_set(host, running):
    proxy = running(FakeOpenAI())
    gateway, provider = host(FakeOpenAI(), proxy=proxy.url)
    assert gateway.chat(QUESTION, model="far").is_success
    assert provider.url.endswith(proxy.headers[0]["host"]) and not provider.bodies


def test_names_that_lead_nowhere_are_warned_of_once(host, running, caplog):
    engines = [running(FakeEngine()), running(FakeEngine(model="far"))]
    with caplog.at_level(logging.WARNING):
        gateway, provider = host(FakeOpenAI(), engines, {"aliases": {"a": "gone", "b": MODEL, "c": "far"}})
        wait_until(lambda: "alias" in caplog.text)
        engines[0].model = "new"
        wait_until(lambda: f"alias b stands for {MODEL}" in caplog.text)
    assert caplog.text.count("alias a stands for gone") == caplog.text.count("far is a hosted model") == 1
    assert "alias c" not in caplog.text and gateway.chat(QUESTION, model="far").is_success and provider.bodies


@pytest.mark.parametrize(
    ("own", "others", "message"),
    [
        ({"base_url": None}, {}, "hosted.far.base_url"),
        ({"base_url": "http://u:p@127.0.0.1:9"}, {}, "a key goes in `api_key`"),
        ({"cache_ttl": "1h"}, {}, "only for the provider anthropic"),
        ({"api_kye": "k"}, {}, "did you mean api_key"),
        ({"api_key": "$NOT_SET"}, {}, "hosted.far.api_key: the variable NOT_SET is not set"),
        ({"tenant_keys": {"red": "a\r\nb"}}, {}, "hosted.far.tenant_keys.red: a key must be"),
        ({}, {"aliases": {"far": "near"}}, "is the name of a hosted model"),
        (
            {},
            {"aliases": {"f": "far"}, "policies": {"chat": {"summary_model": "f"}}},
            "only calls that name it",
        ),
    ],
)
def test_a_bad_setting_stops_the_start_with_its_name(own, others, message):
    with pytest.raises(SettingsError, match=message):
        Fleet(load_settings({"hosted": {"far": HOSTING | own}, **others}))


def test_a_file_and_a_variable_make_one_model(tmp_path, monkeypatch):
    given = json.dumps(HOSTING | {"provider": "anthropic"})[:-1] + ", api_version: 2023-06-01}"
    (tmp_path / "w.yaml").write_text(f"hosted:\n  far: {given}")
    monkeypatch.setenv("WARMLINE_HOSTED__FAR__API_KEY", "12345")
    model = Fleet(load_settings({}, tmp_path / "w.yaml")).hosted["far"]
    assert model.headers("any") == {"anthropic-version": "2023-06-01", "x-api-key": "12345"}


@pytest.mark.parametrize(
    ("provider", "path", "expected"),
    [
        ("openai", "", "/v1/chat/completions"),
        ("openai", "/v1/", "/v1/chat/completions"),
        ("openai", "/v1beta/openai", "/v1beta/openai/chat/completions"),
        ("anthropic", "/", "/v1/messages"),
        ("anthropic", "/anthropic/v1", "/anthropic/v1/messages"),
    ],
)
def test_the_base_url_is_as_the_sdk_takes_it(provider, path, expected):
    hosting = HOSTING | {"provider": provider, "base_url": HOSTING["base_url"] + path}
    assert Settings(hosted={"far": hosting}).hosted["far"].url == HOSTING["base_url"] + expected
