"""Budgets as arithmetic, and as clients and operators meet them."""

import json
import time
from datetime import datetime
from types import SimpleNamespace

import anthropic
import openai
import pytest
from jsonschema import Draft202012Validator
from pydantic import ValidationError
from typer.testing import CliRunner

from gateway.cluster import budgets as shared
from gateway.config.tenant import Tenant
from gateway.http.openapi import description
from gateway.http.paths import ROUTES
from gateway.ledger.write.deletion import Retention, forget_tenant, sweep
from gateway.ledger.write.spill import Spill
from gateway.protocol.errors import ApiError
from gateway.store.folder import open_store
from gateway.store.ledger_tables import DAY_S
from gateway.store.spending import KEPT_DAYS, store_counts, stored_counts
from gateway.tenants.budgets import budgets_of, refuse_if_spent
from gateway.tenants.limits import charged_tokens
from gateway.tenants.spending import Spending
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.pooling import REQUESTS, FakePoolingEngine
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.messages import user
from tests.support.providers import FakeOpenAI, hosting
from tests.support.sockets import CHAT, MESSAGES, request_for
from warmline.cli import app

NAMES = ("chat", "embed", "hosted", "free", "ops")
KEYS = {name: f"{name}-0123456789abcdef" for name in NAMES}
KEYED = {"keys": [f"{name}:{key}{':admin' * (name == 'ops')}" for name, key in KEYS.items()]}
AS = {name: {"x-api-key": key} for name, key in KEYS.items()}
HI = [user("hi")]


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


def day(text):
    return int(seconds(f"{text}T00:00Z") // DAY_S)


@pytest.fixture
def clock(monkeypatch):
    """It stands still, so that no test meets midnight."""
    clock = SimpleNamespace(now_s=time.time(), time=lambda: clock.now_s)
    monkeypatch.setattr(shared, "time", clock)
    return clock


@pytest.mark.parametrize(
    ("now", "name", "used", "resets"),
    [
        ("2028-02-29T23:59:59Z", "tokens_per_day", 100, "2028-03-01"),
        ("2028-02-29T23:59:59Z", "tokens_per_month", 110, "2028-03-01"),
        ("2028-02-01T00:00:00Z", "gpu_seconds_per_day", 5.0, "2028-02-02"),
        ("2028-01-31T12:00:00Z", "gpu_seconds_per_month", 0.5, "2028-02-01"),
        ("2028-03-01T00:00:00Z", "tokens_per_month", 0, "2028-04-01"),
        ("2028-12-31T00:00:00Z", "tokens_per_month", 0, "2029-01-01"),
    ],
)
def test_a_budget_covers_a_calendar_day_or_month_in_utc(now, name, used, resets):
    spending = Spending("run")
    for date, tokens in (("2028-01-31", 1), ("2028-02-01", 10), ("2028-02-29", 100)):
        spending.charge("a", day(date), tokens, tokens / 2)
        spending.charge("b", day(date), 7, 7.0)
    [budget] = budgets_of("a", Tenant(**{name: 1000}), spending, seconds(now))
    assert budget == (name, 1000, used, seconds(f"{resets}T00:00Z"))


def test_counts_add_up_once_however_often_and_in_whatever_order_they_are_heard():
    here, there = Spending("here"), Spending("there")
    told = [there.charge("a", 5, 10, 0.0), there.charge("a", 5, 0, 2.0), there.charge("a", 5, 1, 0.0)]
    stale = here.charge("a", 5, 100, 0.0)
    here.charge("a", 5, 100, 0.0)
    here.merge([*told, stale, *reversed(told)])
    both = budgets_of("a", Tenant(tokens_per_day=1, gpu_seconds_per_day=1), here, 5 * DAY_S)
    assert [budget.used for budget in both] == [211, 2.0]


def test_a_refusal_names_the_spent_budget_that_reopens_last():
    spending, now_s = Spending("run"), seconds("2027-01-30T00:00Z")
    spending.charge("a", day("2027-01-30"), 1000, 1234.5678)
    refuse_if_spent(budgets_of("a", Tenant(tokens_per_day=1001), spending, now_s), now_s)
    settings = Tenant(tokens_per_day=1000, gpu_seconds_per_month=1200, tokens_per_month=5000)
    with pytest.raises(ApiError) as refusal:
        refuse_if_spent(budgets_of("a", settings, spending, now_s), now_s)
    assert "`gpu_seconds_per_month`: it has used 1,234.568 of 1,200 GPU seconds" in refusal.value.message
    assert "until 2027-02-01T00:00:00Z" in refusal.value.message
    assert refusal.value.headers["retry-after"] == str(2 * DAY_S)


@pytest.mark.parametrize("value", [-1, "nan", "inf", "1h"])
def test_a_budget_is_a_finite_amount(value):
    with pytest.raises(ValidationError):
        Tenant(gpu_seconds_per_day=value)


def test_neither_forgetting_nor_the_shortest_retention_deletes_a_months_spending(tmp_path, database_url):
    database, first = open_store(tmp_path, None, database_url).database, day("2027-01-01")
    store_counts(database, counts := [Spending("run").charge("a", first, 10, 1.5)])
    forget_tenant(database, tmp_path, "a")
    for later, kept in ((31, counts), (KEPT_DAYS, [])):
        list(sweep(database, Spill(tmp_path), Retention(1, 1), (first + later) * DAY_S))
        assert stored_counts(database, 0) == kept
    database.dispose()


def test_a_spent_budget_refuses_every_api_until_it_is_raised_or_reopens(running, tmp_path, clock):
    engines, provider = [running(FakeEngine()), running(FakePoolingEngine())], running(FakeOpenAI())
    settings = KEYED | {
        "hosted": {"far": hosting(provider)},
        "shared_cache_tenants": ["*"],
        "tenant_defaults": {"tokens_per_day": 3},
        "tenants": {"free": {"tokens_per_day": 0}},
    }
    gateway = running(
        RunningGateway([each.url for each in engines], tmp_path, **settings)
    ).wait_for_replicas()
    spenders = {
        "chat": (MESSAGES, request_for(MESSAGES, stream=True)),
        "embed": ("/v1/embeddings", REQUESTS["/v1/embeddings"]),
        "hosted": (CHAT, request_for(CHAT, model="far")),
    }

    def status(tenant, path=CHAT, body=None):
        return gateway.http.post(path, json=body or request_for(path), headers=AS[tenant]).status_code

    for tenant, call in spenders.items():
        assert [status(tenant, *call), status(tenant, *call), status("free", *call)] == [200, 402, 200]
    logs = [*(engine.received for engine in engines), provider.bodies]
    received = list(map(len, logs))
    assert {status("embed", path, REQUESTS.get(path)) for path in ROUTES} == {402}
    assert list(map(len, logs)) == received

    # With their default retries, each SDK asks once.
    with pytest.raises(openai.APIStatusError) as refusal:
        sdk = running(openai.OpenAI(base_url=f"{gateway.url}/v1", api_key=KEYS["hosted"]))
        sdk.responses.create(model=MODEL, input="hi", stream=True)
    assert (refusal.value.type, refusal.value.code) == ("insufficient_quota", "budget_exceeded")
    with pytest.raises(anthropic.APIStatusError) as refusal:
        sdk = running(anthropic.Anthropic(base_url=gateway.url, api_key=KEYS["hosted"]))
        sdk.messages.create(model=MODEL, max_tokens=5, messages=HI)
    assert refusal.value.body["error"]["type"] == "billing_error"
    assert len(gateway.rows(3, tenant="hosted", outcome="budget_exceeded")) == 3

    used = {name: sum(map(charged_tokens, gateway.rows(tenant=name))) for name in NAMES}
    assert f"`tokens_per_day`: it has used {used['hosted']} of 3 tokens" in str(refusal.value)
    words = ["budgets", "--url", gateway.url, "--key", KEYS["ops"]]
    listed = json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)
    assert {row["tenant"]: (row["used"], row["left"]) for row in listed} == {
        "ops": (0, 3),
        **{name: (used[name], 0) for name in spenders},
    }
    lines = [line.split()[:5] for line in CliRunner().invoke(app, words).stdout.splitlines()]
    assert ["embed", "tokens_per_day", "3", "4", "0"] in lines
    metrics = gateway.http.get("/metrics", headers=AS["ops"]).text
    assert 'warmline_budget_used{budget="tokens_per_day",tenant="embed"} 4.0' in metrics
    assert 'warmline_budget_limit{budget="tokens_per_day",tenant="embed"} 3.0' in metrics
    assert 'warmline_refusals_total{reason="budget_exceeded",tenant="hosted"} 3.0' in metrics

    # A budget that is set later counts what came before it.
    tenants = {"chat": Tenant(tokens_per_day=10**6), "free": Tenant(tokens_per_day=used["free"])}
    assert gateway.app.settings.replace(gateway.app.settings.current.model_copy(update={"tenants": tenants}))
    assert (status("chat"), status("free")) == (200, 402)
    clock.now_s += DAY_S
    assert status("free") == 200


def test_spending_is_stored_as_it_runs_and_holds_after_a_restart(running, tmp_path, clock):
    urls, settings = [running(FakeEngine()).url], {"tenant_defaults": {"tokens_per_month": 3}}
    with RunningGateway(urls, tmp_path) as gateway:
        assert gateway.wait_for_replicas().chat(HI).status_code == 200
    with RunningGateway(urls, tmp_path, **settings) as gateway:
        assert gateway.wait_for_replicas().chat(HI).status_code == 402
        clock.now_s += 31 * DAY_S
        assert gateway.chat(HI).status_code == 200
        wait_until(lambda: len({each.day for each in stored_counts(gateway.app.ledger.database, 0)}) == 2)


def test_a_tenant_reads_its_own_usage_and_nothing_else(start, clock):
    gateway, _ = start(
        settings=KEYED | {"tenants": {"chat": {"tokens_per_month": 1000, "gpu_seconds_per_day": 900}}}
    )
    answers = [gateway.chat(HI, AS[name]) for name in ("chat", "free", "free")]
    row, *_ = map(gateway.row_of, answers)

    def usage(name, query=""):
        return gateway.http.get(f"/v1/usage?{query}", headers=AS[name])

    api, own = json.loads(description()), usage("chat").json()
    schema = api["paths"]["/v1/usage"]["get"]["responses"]["200"]["content"]["application/json"]["schema"]
    Draft202012Validator({**schema, "components": api["components"]}).validate(own)
    assert (own["total"]["calls"], own["groups"][0]["input_tokens"]) == (1, row.input_tokens)
    assert [(each["used"], each["left"]) for each in own["budgets"]] == [
        (charged_tokens(row), 1000 - charged_tokens(row)),
        pytest.approx((row.gpu_s, 900 - row.gpu_s), abs=1e-5),
    ]
    for by in ("tenant", "key,model,month", "day", "cause"):
        text = usage("chat", f"by={by}").raise_for_status().text
        assert "free" not in text and "idle" not in text
    assert [usage(name).json()["total"]["calls"] for name in ("free", "ops")] == [2, 0]
    assert {usage("chat", query).status_code for query in ("tenant=free", "by=x", "since=x")} == {400}
    assert row.gpu_s > 0 and gateway.http.get("/v1/usage").status_code == 401
    assert gateway.http.get("/admin/budgets", headers=AS["chat"]).status_code == 403
