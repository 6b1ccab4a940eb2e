"""The alerts, the dashboard and the scaler. tests/contract/test_chart_metrics.py has vLLM's side."""

import json
import re

from prometheus_client.parser import text_string_to_metric_families

from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine, day
from tests.k8s.programs import ROOT, of_kind, rendered, require, run
from tests.k8s.queries import selectors
from tests.support.gateway import RunningGateway
from tests.support.messages import user
from tests.support.talk import Talk

VALUES = {
    "models": [{"model": "m", "autoscaling": {"enabled": True}}],
    "monitoring": {"runbookUrl": "https://example.com/runbook"},
}


def rules():
    return of_kind(rendered("highly-available", VALUES), "PrometheusRule")["llm-warmline"]["spec"]


def scaler_queries():
    models = [*VALUES["models"], {"model": "e", "pooling": True, "autoscaling": {"enabled": True}}]
    scalers = of_kind(rendered("highly-available", VALUES | {"models": models}), "ScaledObject").values()
    return {
        each["name"]: each["metadata"]["query"] for scaler in scalers for each in scaler["spec"]["triggers"]
    }


def panel_queries():
    """By the panel's title and the legend."""
    files = of_kind(rendered("highly-available", VALUES), "ConfigMap")["llm-warmline-dashboard"]["data"]
    [dashboard] = map(json.loads, files.values())
    return {
        f"{panel['title']}/{target['legendFormat']}": target["expr"].replace("$__rate_interval", "5m")
        for panel in dashboard["panels"]
        for target in panel["targets"]
    }


def all_queries():
    alerts = [rule["expr"] for rule in rules()["groups"][0]["rules"]]
    return [*panel_queries().values(), *alerts, *scaler_queries().values()]


def test_alerts_panels_and_the_scaler_pass_promtool(tmp_path):
    require("promtool")
    cases = (ROOT / "tests/k8s/alerts.test.yaml").read_text()
    # The Prometheus Operator names a job after its Service.
    gateway, engines = sorted(of_kind(rendered("highly-available", VALUES), "Service"))
    filled = {
        "{$G": f'{{namespace="serving",job="{gateway}"',
        "{$E": f'{{namespace="serving",job="{engines}"',
    }
    filled |= {f"${name}": json.dumps(query) for name, query in scaler_queries().items()}
    filled |= {f"$({name})": json.dumps(query) for name, query in panel_queries().items()}
    for name, text in filled.items():
        cases = cases.replace(name, text)
    (tmp_path / "cases.yaml").write_text(cases)
    (tmp_path / "rules.json").write_text(json.dumps(rules()))
    run("promtool", "test", "rules", "cases.yaml", cwd=tmp_path)

    runbook = (ROOT / "docs/runbook.md").read_text()
    for rule in rules()["groups"][0]["rules"]:
        assert f'alertname="{rule["alert"]}"' in cases and f"\n## {rule['alert']}\n" in runbook


def test_every_query_parses_and_names_only_the_metrics_that_are_checked(tmp_path):
    require("promtool")
    records = [{"record": f"query_{number}", "expr": query} for number, query in enumerate(all_queries())]
    (tmp_path / "all.json").write_text(json.dumps({"groups": [{"name": "all", "rules": records}]}))
    run("promtool", "check", "rules", tmp_path / "all.json")
    named = set(re.findall(r"\b(?:warmline_|vllm:|process_)\w+|\bup\b", " ".join(all_queries())))
    assert named == {name for name, _ in selectors()}


def test_the_gateway_exports_each_metric_with_the_labels_that_are_matched(tmp_path, monkeypatch):
    monkeypatch.setattr("gateway.pipeline.background.idle.INTERVAL_S", 0.1)
    with (
        FakeEngine(template="dated") as engine,
        RunningGateway([engine.url], tmp_path, discover=[f"dns://localhost:{engine.port}"]) as gateway,
    ):
        talk = Talk(gateway.wait_for_replicas()).after(1)
        engine.evict()
        gateway.row_of(talk.ask())
        gateway.set_date(day(1), engine)
        talk.ask()
        gateway.chat([user("hi")], {"x-warmline-policy": "agent"}, stream=True)
        gateway.rows(4)
        gateway.http.get("/v1/models", headers={"origin": "https://example.com"})
        wait_until(lambda: 'cause="evicted"' in gateway.http.get("/metrics").text)
        wait_until(lambda: "warmline_idle_gpu_seconds_total{" in gateway.http.get("/metrics").text)
        families = text_string_to_metric_families(gateway.http.get("/metrics").text)
    samples = [sample for family in families for sample in family.samples]
    # Prometheus makes `up` itself.
    for name, matchers in {each for each in selectors() if not each[0].startswith(("vllm:", "up"))}:
        labels, equal = re.findall(r"(\w+)[=!]", matchers), re.findall(r'(\w+)="([^"]*)"', matchers)
        assert any(
            sample.name == name and sample.labels.keys() >= {*labels} and sample.labels.items() >= {*equal}
            for sample in samples
        ), (name, matchers)
