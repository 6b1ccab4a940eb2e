"""What the chart renders, and what it refuses."""

import tomllib

import pytest
import yaml

from gateway.config_sources import load_settings
from tests.k8s.programs import CHART, EXAMPLES, ROOT, Failed, of_kind, rendered, require, run, template


def engines(models, **values):
    deployments = of_kind(rendered("one-gpu", {"models": models, **values}), "Deployment")
    return [each["spec"] for name, each in deployments.items() if name != "llm-warmline"]


def test_the_plain_manifests_are_current_and_hold_no_secret(tmp_path):
    require("helm")
    run(ROOT / "k8s/render", tmp_path)
    kept = {path.name: path.read_text() for path in (ROOT / "k8s/manifests").iterdir()}
    assert kept == {path.name: path.read_text() for path in tmp_path.iterdir()}, "run k8s/render"
    assert not any("kind: Secret" in text for text in kept.values())


def test_the_chart_has_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_gateway_takes_the_rendered_settings(example, tmp_path):
    path = tmp_path / "settings.yaml"
    path.write_text(of_kind(rendered(example), "ConfigMap")["llm-warmline"]["data"]["settings.yaml"])
    assert load_settings({}, path).discover == ["kubernetes://llm-warmline-engines.serving:http"]


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"gateway": {"replicas": 2}}, "several gateways cannot share SQLite"),
        ({"gateway": {"replica": 2}}, "'replica' not allowed"),
        ({"gateway": {"settings": {"no_auth": True}}}, "the chart sets this"),
        ({"gateway": {"settings": {"polcy": "agent"}}}, "polcy: the gateway has no such setting"),
        ({"engineDefaults": {"extraArgs": ["--port=9"]}}, "--port cannot be set"),
        ({"images": {"registry": ""}}, "images.registry"),
        ({"models": [{"name": "a"}]}, "missing property 'model'"),
        ({"models": [{"model": "a/m", "gpu": 2}]}, "'gpu' not allowed"),
        ({"models": [{"model": "a/m"}, {"model": "b/m"}]}, "b/m needs a `name`"),
        ({"models": [{"model": "m", "replicas": 2, "storage": {"size": "9Gi"}}]}, "ReadWriteOnce"),
        ({"models": [{"model": "m", "autoscaling": {"enabled": True}}]}, "monitoring.prometheusUrl"),
        ({"monitoring": {"alerts": True}}, "monitoring.serviceMonitors"),
        ({"ingress": {"enabled": True}}, "ingress.host"),
        ({"httpRoute": {"enabled": True}}, "httpRoute.parentRefs"),
    ],
)
def test_bad_values_are_refused_with_the_cause(values, complaint):
    with pytest.raises(Failed, match=complaint):
        template("one-gpu", values)


def test_an_engine_gets_its_gpus_and_room_for_its_offload_tier():
    model = {"model": "m", "gpus": 2, "kvOffloadGiB": 100, "kvCacheGiB": 1.5, "maxModelLen": 2_000_000}
    [spec] = engines([model | {"extraArgs": ["--config=a: 'b'"]}])
    pod = spec["template"]["spec"]
    assert pod["containers"][0]["args"][-5:] == [
        "--tensor-parallel-size=2",
        "--max-model-len=2000000",
        "--kv-cache-memory-bytes=1610612736",
        "--kv-offloading-size=100",
        "--config=a: 'b'",
    ]
    assert pod["containers"][0]["resources"] == {
        "limits": {"nvidia.com/gpu": 2},
        "requests": {"cpu": "8", "memory": "128Gi"},
    }
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": "104Gi"}} in pod["volumes"]


def test_a_models_own_values_win_even_when_empty_and_reach_no_other_model():
    own = {"replicas": 0, "lingerSeconds": 0, "tolerations": [], "resources": {"limits": {"memory": "8Gi"}}}
    first, second = engines([{"model": "a", **own}, {"model": "b"}], engineDefaults={"replicas": 3})
    assert (first["replicas"], second["replicas"]) == (0, 3)
    pods = [each["template"]["spec"] for each in (first, second)]
    assert [("tolerations" in pod, "lifecycle" in pod["containers"][0]) for pod in pods] == [
        (False, False),
        (True, True),
    ]
    assert pods[0]["containers"][0]["resources"]["requests"] == {"cpu": "4"}


def test_only_gateways_and_scrapers_reach_the_engines():
    def peers(example):
        [rule] = of_kind(rendered(example), "NetworkPolicy")["llm-warmline-engines"]["spec"]["ingress"]
        return [peer["podSelector"]["matchLabels"] for peer in rule["from"]]

    gateway = of_kind(rendered("one-gpu"), "Deployment")["llm-warmline"]["spec"]["selector"]["matchLabels"]
    assert peers("one-gpu") == [gateway]
    assert peers("highly-available") == [{"app.kubernetes.io/name": "prometheus"}, gateway]


def test_the_operators_objects_fit_their_published_schemas():
    from cloudcoil.models.keda.v1alpha1 import ScaledObject
    from cloudcoil.models.prometheus_operator.v1 import PrometheusRule, ServiceMonitor

    for model in (ScaledObject, PrometheusRule, ServiceMonitor):
        objects = of_kind(rendered("highly-available"), model.__name__)
        assert objects
        for each in objects.values():
            # An unknown field would be dropped on the way.
            assert model.model_validate(each).model_dump(by_alias=True, exclude_unset=True) == each
