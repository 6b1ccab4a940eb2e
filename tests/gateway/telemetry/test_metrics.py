from types import SimpleNamespace

from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from gateway.prompt.policy import Policy, policy_fields
from gateway.store.entry import Entry
from gateway.telemetry.metrics import Metrics
from tests.fakes.background import wait_until
from tests.fakes.template import MODEL
from tests.support.messages import user

KEY = "ops-0123456789abcdef"
OPS = {"x-api-key": KEY}
OWN = {"repairs": {"volatile": ["id-[0-9]+"]}, "capped": {"result_cap": 0.2}}
POLICIES = {name: Policy(**fields) for name, fields in policy_fields(OWN).items()}


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def total(text, name, **labels):
    found = (s for s in samples(text) if s.name == f"warmline_{name}" and labels.items() <= s.labels.items())
    return sum(sample.value for sample in found)


def counted(entries):
    metrics = Metrics(SimpleNamespace(models={"m": None}, replicas={}), ["listed"], POLICIES)
    for entry in entries:
        metrics.count(entry)
    return generate_latest(metrics.registry).decode()


def test_an_entry_feeds_each_metric():
    miss = {"cause": "evicted", "lost_tokens": 70, "prefill_s": 2, "saved_s": 3, "lost_s": 1.5}
    timed = {"outcome": "ok", "first_token_ms": 200, "elapsed_ms": 4000}
    own = Entry(tenant="a", model="m", kind="warm", **timed)
    text = counted([Entry(tenant="a", model="m", guard="rounds", **miss, **timed), own])
    assert [total(text, "prefill_seconds_total", kind=k) for k in ("spent", "saved", "lost")] == [2, 3, 1.5]
    assert total(text, "lost_tokens_total", tenant="a", model="m", cause="evicted") == 70
    assert total(text, "guards_total", guard="rounds") == total(text, "calls_total", kind="warm") == 1
    assert [total(text, f"{name}_seconds_sum") for name in ("first_token", "call_duration")] == [0.2, 4]


def test_a_shortened_call_is_counted_by_whether_its_policy_was_chosen_to_remove_text():
    reasons = {"default": "overflow", "repairs": "overflow", "agent": "policy", "capped": "policy"}
    removals = [{}, {"cut_tokens": 30}, {"capped_tokens": 5, "cut_tokens": 1}]
    entries = [Entry(model="m", policy=name, input_tokens=9, **each) for name in reasons for each in removals]
    text = counted([*entries, Entry(model="m", policy="chat", input_tokens=9)])
    found = [each for each in samples(text) if each.name == "warmline_shortened_calls_total"]
    # The series is there from a policy's first call, or a rate would miss its first rise.
    assert {(each.labels["policy"], each.labels["reason"]): each.value for each in found} == {
        **dict.fromkeys(reasons.items(), 2),
        ("chat", "policy"): 0,
    }
    assert [total(text, "tokens_total", kind=kind) for kind in ("capped", "cut", "cached")] == [20, 124, 0]


def test_labels_are_bounded_and_nothing_goes_uncounted():
    def odd(count):
        return [
            Entry(tenant=f"t{n}", model=f"m{n}", outcome=f"e{n}", guard=f"g{n}", policy=f"p{n}", cut_tokens=1)
            for n in range(count)
        ]

    assert len(samples(counted(odd(200)))) == len(samples(counted(odd(2000))))
    text = counted([*odd(2000), Entry(tenant="listed", model="m")])
    assert total(text, "calls_total", model="_other", outcome="_other") == 2000
    assert total(text, "calls_total", tenant="listed", model="m") == 1


def test_the_ledgers_backlog_and_losses_are_shown(start, monkeypatch):
    gateway, _ = start()
    for name, rows in {"waiting_rows": 1, "spilled_rows": 2, "dropped_rows": 3}.items():
        monkeypatch.setattr(type(gateway.app.ledger), name, rows)
    text = gateway.http.get("/metrics").text
    assert [total(text, "ledger_pending_rows", place=place) for place in ("memory", "disk")] == [1, 2]
    assert total(text, "ledger_dropped_rows_total") == 3


def test_a_route_that_fails_answers_in_the_usual_shape(start, monkeypatch):
    gateway, _ = start()
    monkeypatch.setattr("gateway.http.routes.choose_encoder", None)
    response = gateway.http.get("/metrics")
    assert (response.status_code, response.json()["error"]["code"]) == (500, "internal_error")
    assert response.headers["x-request-id"]


def test_a_gateways_metrics_agree_with_its_engine(start):
    gateway, engine = start(settings={"keys": f"ops:{KEY}:admin"}, token_s=0.02)

    def scraped(name, **labels):
        return total(gateway.http.get("/metrics", headers=OPS).text, name, **labels)

    usages = [gateway.chat([user("word " * 200)], OPS).json()["usage"] for _ in range(2)]
    gateway.chat([user("hi")], {"x-api-key": "wrong"})
    gateway.chat([user("hi")], OPS, model="made-up")
    wait_until(lambda: scraped("calls_total", tenant="ops") == 3)
    assert [scraped("tokens_total", model=MODEL, kind=kind) for kind in ("input", "cached", "output")] == [
        sum(call.prompt_tokens for call in engine.received),
        sum(call.cached_tokens for call in engine.received),
        sum(usage["completion_tokens"] for usage in usages),
    ]
    assert scraped("refusals_total", tenant="_none", reason="invalid_api_key") == 1
    assert "made-up" not in gateway.http.get("/metrics", headers=OPS).text

    body = {"model": MODEL, "messages": [user("hi")], "stream": True, "ignore_eos": True, "max_tokens": 9000}
    with gateway.http.stream("POST", "/v1/chat/completions", json=body, headers=OPS):
        assert (scraped("calls_in_flight"), scraped("replica_up", replica=engine.url)) == (1, 1)
    engine.stop()
    wait_until(lambda: scraped("calls_in_flight") == scraped("replica_up") == 0)
