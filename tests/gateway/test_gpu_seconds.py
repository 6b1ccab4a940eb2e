"""From calls to the ledger, the reports and the metrics. Times are checked only against each other."""

import csv
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.config.settings import Settings
from gateway.ledger.reports.spreadsheet import usage_csv
from gateway.ledger.reports.text import explain_text, usage_text
from gateway.pipeline.background import idle
from tests.fakes.background import wait_until
from tests.fakes.template import MODEL
from tests.support.messages import prose, user

KEYS = {name: f"{name}-0123456789abcdef" for name in ("first", "second", "admin")}


@pytest.mark.parametrize(
    ("given", "rates"),
    [
        ({}, (1, None)),
        ({"replica_gpus": 4, "gpu_hour_price": 0}, (4, 0)),
        ({"replica_gpus": {"other": 4}, "gpu_hour_price": {"m": 2, "*": 9}}, (1, 2)),
        ({"replica_gpus": {"m": 4, "http://a": 0.5}, "gpu_hour_price": {"*": 9}}, (0.5, 9)),
    ],
)
def test_a_replicas_gpus_and_price(given, rates):
    assert Settings(**given).gpu_rates(["http://a", "m"]) == rates


def test_every_report_gives_the_same_seconds_and_cost(start, monkeypatch):
    monkeypatch.setattr(idle, "INTERVAL_S", 0.05)
    keys = [f"shop:{KEYS['first']}", f"shop:{KEYS['second']}", f"ops:{KEYS['admin']}:admin"]
    began_s = time.monotonic()
    gateway, _ = start(
        settings={"keys": keys, "replica_gpus": {MODEL: 4}, "gpu_hour_price": 36},
        token_s=0.01,
        reply=prose(20),
    )
    gateway.http.headers["x-api-key"] = KEYS["admin"]
    rows = [
        gateway.row_of(gateway.chat([user(name)], {"x-api-key": KEYS[name]}, stream=name == "first"))
        for name in ("first", "second")
    ]
    refused = gateway.row_of(gateway.chat([user("Hi")], {"x-api-key": KEYS["first"]}, model="missing"))
    assert (refused.gpu_s, refused.key) == (0, rows[0].key) and rows[0].key != rows[1].key
    # The engine sleeps for each token.
    assert rows[0].gpu_s > 4 * 0.01 * (rows[0].output_tokens - 1) and rows[0].gpu_decode_s > 0
    for row in rows:
        assert row.gpu_s == pytest.approx(row.gpu_prefill_s + row.gpu_decode_s)
        assert row.gpu_s <= 4 * (row.elapsed_ms + 1) / 1000 and row.cost == pytest.approx(row.gpu_s / 100)
    gpu_s = pytest.approx(sum(row.gpu_s for row in rows), abs=1e-5)

    def usage(**parameters):
        return gateway.http.get("/admin/usage", params=parameters).json()

    wait_until(lambda: usage()["idle"]["gpu_s"])
    report = usage(by="tenant,key,month")
    total, idle_time = report["total"], report["idle"]
    assert total["gpu_s"] == gpu_s and 2 * total["gpu_s_per_turn"] == gpu_s
    assert total["gpu_s"] + idle_time["gpu_s"] < 4 * (time.monotonic() - began_s)
    assert idle_time["cost"] == pytest.approx(idle_time["gpu_s"] / 100, abs=1e-5)
    assert usage(tenant="shop")["idle"] is None
    assert "\nIdle  " in usage_text(report) and "A turn took" in usage_text(usage())
    charges = list(csv.DictReader(usage_csv(report, with_idle=True).splitlines()))
    assert {(each["tenant"], each["key"]): float(each["cost"]) for each in charges} == pytest.approx(
        {("_idle", ""): idle_time["cost"]} | {("shop", row.key): row.cost for row in rows}, abs=1e-5
    )

    explained = gateway.http.get("/admin/explain", params={"conversation": rows[0].conversation}).json()
    assert explained["conversations"][0]["calls"][0]["gpu_decode_s"] == rows[0].gpu_decode_s
    assert "GPU seconds in 1 turn, which cost" in explain_text(explained)

    samples = [
        s
        for family in text_string_to_metric_families(gateway.http.get("/metrics").text)
        for s in family.samples
    ]

    def metric(name):
        return sum(each.value for each in samples if each.name == f"warmline_{name}_total")

    assert (metric("gpu_seconds"), metric("turns")) == (gpu_s, 2)
    assert metric("idle_gpu_seconds") >= idle_time["gpu_s"] - 1e-5
