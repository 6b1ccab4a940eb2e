"""What the chart renders, and what it refuses."""

import hashlib
import json
import tomllib
from pathlib import Path

import pytest
import yaml

from gateway.config.sources import load_settings
from serving.flags import ExtraFlags
from serving.footprint import cache_bytes, footprint
from serving.hardware import Gpu
from serving.host_memory import GIB, POD_REQUEST, HostMemory
from serving.placement import Placement
from serving.ram_tier import room_for_tiers
from serving.tiers import asked_gib, choose_tiers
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


def test_a_pooling_model_takes_no_cache_setting_from_the_defaults_and_scales_by_its_calls():
    defaults = {"maxModelLen": 32768, "kvCacheGiB": 8, "kvOffloadGiB": 64, "kvDir": {"existingClaim": "kv"}}
    models = [{"model": "a/chat"}, {"model": "a/embedder", "pooling": True, "autoscaling": {"enabled": True}}]
    monitoring = {"serviceMonitors": True, "prometheusUrl": "http://prometheus:9090"}
    objects = rendered("one-gpu", {"models": models, "engineDefaults": defaults, "monitoring": monitoring})
    chat, embedder = (
        " ".join(of_kind(objects, "Deployment")[name]["spec"]["template"]["spec"]["containers"][0]["args"])
        for name in ("llm-warmline-chat", "llm-warmline-embedder")
    )
    assert "--kv-dir" in chat and "--max-model-len=32768" in chat and "--runner" not in chat
    assert "--runner=pooling" in embedder and "--kv" not in embedder and "--max-model-len" not in embedder
    [trigger] = of_kind(objects, "ScaledObject")["llm-warmline-embedder"]["spec"]["triggers"]
    assert (trigger["name"], trigger["metadata"]["threshold"]) == ("running-calls", "8")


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
        ({"engineDefaults": {"kvOffloadGiB": "plenty"}}, "kvOffloadGiB"),
        ({"engineDefaults": {"kvOffloadGiB": 0, "kvDir": {"existingClaim": "kv"}}}, "through the RAM tier"),
        ({"engineDefaults": {"kvDir": {"maxGiB": 0}}}, "maxGiB"),
        ({"models": [{"name": "a"}]}, "missing property 'model'"),
        ({"models": [{"model": "a/m", "gpu": 2}]}, "'gpu' not allowed"),
        ({"models": [{"model": "a/m"}, {"model": "b/m"}]}, "b/m needs a `name`"),
        ({"models": [{"model": "m", "replicas": 2, "storage": {"size": "9Gi"}}]}, "ReadWriteOnce"),
        ({"models": [{"model": "m", "autoscaling": {"enabled": True}}]}, "monitoring.prometheusUrl"),
        ({"gateway": {"serviceAccount": {"create": False}}}, "name the account that exists"),
        ({"engineDefaults": {"serviceAccount": {"annotations": {"a": "b"}}}}, "need `create`"),
        ({"gateway": {"sidecars": [{"name": "proxy"}]}}, "missing property 'image'"),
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


def test_the_gateway_is_told_the_gpus_of_one_replica_of_each_model():
    cases = {
        "one": ({}, 1),
        "tensor": ({"gpus": 4}, 4),
        "ranks": ({"gpus": 8, "extraArgs": ["-tp", "2", "--data-parallel-size", "4"]}, 2),
        "twice": ({"gpus": 4, "extraArgs": ["-dp=2", "--data_parallel_size=4", "-tp=1"]}, 1),
        "limit": ({"resources": {"limits": {"nvidia.com/gpu": "2"}}, "extraArgs": ["-pp=2"]}, 2),
        "renamed": ({"gpus": 2, "servedName": "x", "extraArgs": ["--served-model-name", "renamed"]}, 2),
        "slice": ({}, 0.25),
    }
    models = [{"model": name} | own for name, (own, _) in cases.items()] + [{"model": "cpu", "gpus": 0}]

    def told(given):
        values = {"models": models, "gateway": {"settings": {"replica_gpus": given}}}
        files = of_kind(rendered("one-gpu", values), "ConfigMap")["llm-warmline"]["data"]
        return yaml.safe_load(files["settings.yaml"])["replica_gpus"]

    expected = {name: gpus for name, (_, gpus) in cases.items()}
    assert told({"slice": 0.25}) == expected
    assert told(8) == expected | {"slice": 1, "*": 8}


def test_compiled_kernels_are_kept_on_a_volume_that_outlasts_the_pod():
    claim, own = {"existingClaim": "weights"}, {"name": "TRITON_CACHE_DIR", "value": "/own"}
    models = [
        {"model": "a", "storage": {"size": "9Gi"}},
        {"model": "b", "storage": claim, "env": [own]},
        {"model": "c", "storage": claim | {"compileCache": False}},
        {"model": "d"},
    ]
    variables = [each["template"]["spec"]["containers"][0]["env"] for each in engines(models)]
    kept = [{e["name"] for e in env if e.get("value", "").startswith("/models/compile")} for env in variables]
    others = {"VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "FLASHINFER_WORKSPACE_BASE"}
    assert kept == [{own["name"], *others}, others, set(), set()] and own in variables[1]


# Values, and what version 0.1.0 of the chart rendered for an engine from them.
RELEASED = yaml.safe_load(Path(__file__).with_name("released_engines.yaml").read_text())


@pytest.mark.parametrize("case", RELEASED)
def test_an_upgrade_changes_no_request_and_replaces_only_pods_that_can_have_a_tier(case):
    [spec] = engines([{"model": "m", "image": "pinned"} | case["values"]])
    [container] = spec["template"]["spec"]["containers"]
    assert container["resources"] == case["resources"]
    can_have_a_tier = any(each["name"] == POD_REQUEST for each in container["env"])
    assert can_have_a_tier == case.get("gains", False)
    digest = hashlib.sha256(json.dumps(spec["template"], sort_keys=True).encode()).hexdigest()[:12]
    assert (digest != case["pod"]) == can_have_a_tier


WEIGHTS_GIB = {"Qwen3-4B": 7.5, "Qwen3-Coder-30B": 56.9, "Llama-3.3-70B": 131.4}


@pytest.mark.parametrize("example", EXAMPLES)
def test_each_example_has_room_for_a_tier_beside_gpus_of_80_gb(example):
    def size_bytes(quantity):
        return int(quantity.removesuffix("Gi")) * GIB

    deployments = of_kind(rendered(example), "Deployment")
    del deployments["llm-warmline"]
    assert deployments
    for deployment in deployments.values():
        pod = deployment["spec"]["template"]["spec"]
        [container] = pod["containers"]
        model, flags = container["args"][0], ExtraFlags(container["args"][1:])
        [weights_bytes] = [int(gib * GIB) for name, gib in WEIGHTS_GIB.items() if name in model]
        gpus = [Gpu(str(index), "", "", 80 * GIB, 80 * GIB) for index in range(flags.gpus_per_replica)]
        placement = Placement(tuple(gpus))
        [shm] = [each["emptyDir"]["sizeLimit"] for each in pod["volumes"] if each["name"] == "shm"]
        request_bytes = size_bytes(container["resources"]["requests"]["memory"])
        assert asked_gib(flags) or POD_REQUEST in [each["name"] for each in container["env"]]
        memory = HostMemory(1024 * GIB, 1024 * GIB, size_bytes(shm), None, request_bytes)
        room = room_for_tiers(memory, footprint([placement], flags, weights_bytes), 0)
        cache = cache_bytes(placement, flags, weights_bytes)
        [tier] = choose_tiers(asked_gib(flags), [cache], 1, room)
        assert 1.5 * cache < float(tier.gib) * GIB <= room.size_bytes


@pytest.mark.parametrize(
    ("own", "memory", "shm", "is_sized_by_the_launcher"),
    [
        ({}, "32Gi", "20Gi", True),
        ({"resources": {"requests": {"memory": "99Gi"}}}, "99Gi", "99Gi", True),
        ({"kvOffloadGiB": 8}, "24Gi", "12Gi", False),
    ],
)
def test_a_shared_folder_is_mounted_and_has_memory_to_be_read_through(
    own, memory, shm, is_sized_by_the_launcher
):
    [spec] = engines([{"model": "m", "kvDir": {"existingClaim": "kv", "maxHours": 0.5}} | own])
    pod = spec["template"]["spec"]
    [container] = pod["containers"]
    assert container["args"][-3:] == ["--kv-dir=/kv", "--kv-dir-gib=256", "--kv-dir-hours=0.5"]
    assert {"name": "kv", "mountPath": "/kv"} in container["volumeMounts"]
    assert pod["volumes"][1:] == [
        {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": shm}},
        {"name": "kv", "persistentVolumeClaim": {"claimName": "kv"}},
    ]
    assert container["resources"]["requests"]["memory"] == memory
    assert (POD_REQUEST in [each["name"] for each in container["env"]]) == is_sized_by_the_launcher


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


def test_only_gateways_reach_the_port_on_which_their_leader_listens():
    objects = rendered("highly-available")
    deployment = of_kind(objects, "Deployment")["llm-warmline"]["spec"]
    variables = {
        each["name"]: each.get("value") for each in deployment["template"]["spec"]["containers"][0]["env"]
    }
    ports = [{"port": int(variables["WARMLINE_CLUSTER_PORT"])}]
    rules = of_kind(objects, "NetworkPolicy")["llm-warmline"]["spec"]["ingress"]
    assert [rule["from"] for rule in rules if rule["ports"] == ports] == [
        [{"podSelector": deployment["selector"]}]
    ]


def test_the_operators_objects_fit_their_published_schemas():
    from cloudcoil.models.keda.v1alpha1 import ScaledObject
    from cloudcoil.models.prometheus_operator.v1 import PrometheusRule, ServiceMonitor

    for model in (ScaledObject, PrometheusRule, ServiceMonitor):
        objects = of_kind(rendered("highly-available"), model.__name__)
        assert objects
        for each in objects.values():
            # An unknown field would be dropped on the way.
            assert model.model_validate(each).model_dump(by_alias=True, exclude_unset=True) == each
