"""The chart on a real API server, with its gateways as real processes on a real PostgreSQL."""

import os
import re
import sys
from base64 import b64decode
from pathlib import Path

import httpx
import psycopg
import pytest

from tests.fakes.background import wait_until
from tests.fakes.template import MODEL, encode
from tests.k8s.cluster import Cluster, own_network
from tests.k8s.containers import Container
from tests.k8s.node import Node
from tests.k8s.programs import EXAMPLES, ROOT, Failed, of_kind, rendered, require, run, template
from tests.k8s.traffic import Balancer, streaming
from tests.support.messages import user
from tests.support.postgres import Postgres, find_programs
from tests.support.talk import Talk

STRICT = ("apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-")
CLIENT_KEY = "client-0123456789abcdef"
SERVED = "small"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require(
        "helm", "kubectl", "etcd", "kube-apiserver", "kube-controller-manager", "ip", "unshare", "openssl"
    )
    encode("This downloads the tokenizer while there is a network.")
    with own_network(), Cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


def secret_of(cluster, namespace):
    data = cluster.get(f"/api/v1/namespaces/{namespace}/secrets/llm-warmline")["data"]
    return {key: b64decode(value).decode() for key, value in data.items()}


def pod_templates(cluster, namespace):
    deployments = cluster.get(f"/apis/apps/v1/namespaces/{namespace}/deployments")["items"]
    return {each["metadata"]["name"]: each["spec"]["template"] for each in deployments}


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_is_valid_and_installs_upgrades_and_rolls_back(cluster, example):
    namespace = cluster.restricted_namespace(example)
    cluster.kubectl(namespace, *STRICT, text=template(example, namespace=namespace))
    cluster.deploy(namespace, example)
    secret, before = secret_of(cluster, namespace), pod_templates(cluster, namespace)
    assert len(set(secret.values())) == 3

    cluster.deploy(namespace, example, {"gateway": {"settings": {"policy": "agent", "max_wait_s": 9}}})
    after = pod_templates(cluster, namespace)
    # No engine restarts for a setting that the gateway needs a restart for.
    assert [name for name in before if before[name] != after[name]] == ["llm-warmline"]
    assert secret_of(cluster, namespace) == secret

    cluster.helm(namespace, "rollback", "llm")
    assert (pod_templates(cluster, namespace), secret_of(cluster, namespace)) == (before, secret)


def test_the_secret_and_the_data_outlast_an_uninstall(cluster):
    namespace = cluster.restricted_namespace("again")
    cluster.deploy(namespace, "one-gpu")
    secret = secret_of(cluster, namespace)
    cluster.helm(namespace, "uninstall", "llm")
    claim = cluster.get(f"/api/v1/namespaces/{namespace}/persistentvolumeclaims/llm-warmline")
    assert "deletionTimestamp" not in claim["metadata"]
    cluster.deploy(namespace, "one-gpu")
    assert secret_of(cluster, namespace) == secret


def test_the_plain_manifests_are_valid_and_the_validation_can_fail(cluster):
    namespace = cluster.restricted_namespace("warmline")
    manifests = (ROOT / "k8s/manifests/one-gpu.yaml").read_text()
    cluster.kubectl(namespace, *STRICT, text=manifests)
    for right, wrong, complaint in [
        ("enableServiceLinks", "enableServiceLink", "unknown field"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "restricted"),
    ]:
        with pytest.raises(Failed, match=complaint):
            cluster.kubectl(namespace, *STRICT, text=manifests.replace(right, wrong))


def test_the_longest_names_are_valid(cluster):
    namespace = cluster.restricted_namespace("123")
    models = [{"model": f"org/{'M.' * 19}{number}"} for number in range(2)]
    text = template("highly-available", {"models": models}, "r" * 53, namespace)
    cluster.kubectl(namespace, *STRICT, text=text)


class Client:
    """One gateway pod, as `Talk` wants it."""

    def __init__(self, pod, key):
        self.http = httpx.Client(base_url=pod.url, headers={"x-api-key": key}, timeout=60, trust_env=False)

    def chat(self, messages, headers=None):
        return self.http.post("/v1/chat/completions", json={"model": SERVED, "messages": messages})

    def states(self):
        return {row["url"]: row["state"] for row in self.http.get("/admin/replicas").json()["replicas"]}

    def newcomers(self, name):
        return {self.chat([user(f"{name} {n}")]).headers["x-warmline-replica"] for n in range(4)}

    def discovers(self):
        return re.search(r"^warmline_discovery_up\S+ (\d)", self.http.get("/metrics").text, re.M)[1] == "1"


def test_the_gateway_follows_pods_with_the_charts_settings_and_account(cluster, running, tmp_path):
    namespace = cluster.restricted_namespace("follows")
    values = {"models": [{"model": MODEL, "servedName": SERVED, "lingerSeconds": 0}]}
    cluster.deploy(namespace, "one-gpu", values)
    node = running(Node(cluster, namespace, tmp_path, gpus=0))

    def scale(replicas):
        cluster.kubectl(namespace, "scale", f"deployment/llm-warmline-{SERVED}", f"--replicas={replicas}")

    [pod] = node.until(lambda: list(node.pods.values()))
    node.until(lambda: "listening on" in pod.container.log.read_text())
    gateway = Client(pod, secret_of(cluster, namespace)["admin-key"])
    running(gateway.http)
    assert [gateway.http.get(path).status_code for path in ("/health", "/ready")] == [200, 503]
    assert gateway.chat([user("hi")]).status_code == 503 and not pod.ready

    node.gpus = 2
    node.until(lambda: pod.ready and node.serving("engine"))
    [first] = node.serving("engine")
    talk = Talk(gateway).after(2)
    made = run(sys.executable, "-m", "warmline", "keys", "create", "app", env=pod.container.environment)
    node.until(lambda: gateway.http.get("/v1/models", headers={"x-api-key": made.strip()}).is_success)
    scale(2)
    node.until(lambda: list(gateway.states().values()) == ["up", "up"])
    [second] = set(gateway.states()) - {first.url}
    assert talk.after(1).stayed()

    before = pod_templates(cluster, namespace)
    values["models"][0]["replicas"] = 2
    settings = {"aliases": {"other": SERVED}, "gpu_hour_price": 2}
    settings |= {"tenants": {"app": {"models": []}}, "policies": {"own": {"max_rounds": 5}}}
    cluster.deploy(namespace, "one-gpu", values | {"gateway": {"settings": settings}})
    assert pod_templates(cluster, namespace) == before
    pod.container.update_volumes()
    node.until(lambda: gateway.http.get("/v1/models/other").is_success)
    assert gateway.http.get("/v1/models", headers={"x-api-key": made.strip()}).json()["data"] == []

    with cluster.api_server_down():
        node.until(lambda: not gateway.discovers())
        assert talk.after(1).stayed() and len(gateway.states()) == 2
    first.may_stop.clear()
    cluster.kubectl(namespace, "delete", "pod", first.name, "--wait=false")
    node.until(lambda: gateway.states()[first.url] == "cordoned")
    assert gateway.discovers() and gateway.newcomers("late") == {second}
    assert talk.after(1).stayed() and set(talk.misses()[1:]) == {None}

    first.may_stop.set()
    node.until(lambda: first.url not in gateway.states())
    assert talk.ask().headers["x-warmline-replica"] != first.url
    assert "Traceback" not in pod.container.log.read_text()


def test_pods_get_accounts_and_sidecars_and_the_gateways_account_only_reads_slices(cluster):
    namespace = cluster.restricted_namespace("rights")
    helper = {"name": "helper", "image": "registry.example.com/helper"}
    extras = {"initContainers": [helper | {"name": "first"}], "sidecars": [helper]}
    made = {"create": True, "name": "weights", "annotations": {"example.com/role": "reader"}}
    values = {
        "gateway": extras | {"serviceAccount": {"create": False, "name": "own"}},
        "engineDefaults": extras | {"serviceAccount": made},
        "models": [{"model": "a"}, {"model": "b"}, {"model": "c", "serviceAccount": {"name": ""}}],
    }
    path = f"/api/v1/namespaces/{namespace}"
    cluster.post(f"{path}/serviceaccounts", {"metadata": {"name": "own"}})
    cluster.deploy(namespace, "one-gpu", values)
    # A pod is admitted only if its account exists and every container meets the restricted level.
    wait_until(lambda: len(cluster.get(f"{path}/pods")["items"]) == 4, timeout_s=180)
    pods = [each["spec"] for each in cluster.get(f"{path}/pods")["items"]]
    assert sorted(pod["serviceAccountName"] for pod in pods) == ["llm-warmline-c", "own", *["weights"] * 2]
    for pod in pods:
        started = [(each["name"], each.get("restartPolicy")) for each in pod["initContainers"]]
        assert started == [("first", None), ("helper", "Always")]
    annotations = cluster.get(f"{path}/serviceaccounts/weights")["metadata"]["annotations"]
    assert annotations["example.com/role"] == "reader"

    slices = "/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices"
    with cluster.client(cluster.token_of(namespace, "own")) as http:
        assert http.get(slices.format(namespace)).is_success
        assert http.post(slices.format(namespace), json={}).status_code == 403
        assert http.get(slices.format("default")).status_code == 403
        assert http.get(f"/api/v1/namespaces/{namespace}/secrets").status_code == 403


def helm_test(cluster, namespace, values, folder):
    """The exit code and the output of the chart's test pod."""
    [pod] = of_kind(rendered("highly-available", values, namespace=namespace), "Pod").values()
    pod["metadata"]["namespace"] = namespace
    [spec] = pod["spec"]["containers"]
    # There is no cluster DNS.
    assert spec["args"][0] == "http://llm-warmline:8000"
    spec["args"][0] = Balancer.url
    container = Container(cluster, pod, folder, spec["command"][1:])
    return container.process.wait(), container.log.read_text()


def namespace_with_secrets(cluster, name, database_url):
    """Those that the highly available example expects."""
    path = f"/api/v1/namespaces/{cluster.restricted_namespace(name)}/secrets"
    secrets = {
        "warmline-database": {"url": database_url},
        "warmline-clients": {"keys": f"app:{CLIENT_KEY}\n"},
    }
    for secret, data in secrets.items():
        cluster.post(path, {"metadata": {"name": secret}, "stringData": data})
    return name


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("engine", ["fake", "vllm"])
def test_replacing_every_engine_and_gateway_under_load_fails_no_call(cluster, running, tmp_path, engine):
    model, options, output_tokens = {"model": MODEL}, {}, 60
    if not find_programs():
        pytest.skip("PostgreSQL is not installed: apt-get install postgresql")
    if engine == "vllm":
        if not (os.environ.get("WARMLINE_VLLM") and os.environ.get("ROLLOUT_MODEL")):
            pytest.skip("set WARMLINE_VLLM, and ROLLOUT_MODEL to a small model's folder; it takes minutes")
        model = {"model": os.environ["ROLLOUT_MODEL"], "maxModelLen": 8192, "kvCacheGiB": 0.25}
        # With no route out, vLLM must be told its own address.
        variables = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        variables |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "WARMLINE_VLLM": os.environ["WARMLINE_VLLM"]}
        options = {"engine": ("-m", "warmline", "engine"), "engine_variables": variables}
        output_tokens = 100
    namespace = namespace_with_secrets(cluster, f"rollout-{engine}", running(Postgres()).new_database())
    model |= {"servedName": SERVED, "replicas": 2, "lingerSeconds": 1, "rollout": {"minReadySeconds": 2}}
    values = {"gateway": {"replicas": 2, "noticeSeconds": 3}, "models": [model]}
    cluster.deploy(namespace, "highly-available", values)
    # No GPU is spare.
    node = running(Node(cluster, namespace, tmp_path, gpus=2, **options))

    def is_whole():
        return len(node.serving("gateway")) == len(node.serving("engine")) == 2 and len(node.pods) == 4

    node.until(is_whole, 600)
    old = set(node.pods)
    running(Balancer(cluster, namespace, "llm-warmline"))
    with streaming(Balancer.url, CLIENT_KEY, SERVED, 6, output_tokens) as calls:
        node.until(lambda: len(calls) >= 12)
        cluster.deploy(namespace, "highly-available", values | {"images": {"tag": "next"}})
        node.until(lambda: not old & node.pods.keys() and is_whole(), 900)
        engines = {pod.url for pod in [*node.ended, *node.pods.values()] if pod.role == "engine"}
        node.until(lambda: engines <= {call.replica for call in calls})

    cached_share = sum(call.cached_tokens for call in calls) / sum(call.input_tokens for call in calls)
    print(
        f"{len(calls)} calls, {sum(bool(c.fault) for c in calls)} failed, {cached_share:.0%} of input cached"
    )
    assert [call.fault for call in calls if call.fault] == []
    assert len(engines) == 4 and {pod.name for pod in node.ended} == old
    for name in {call.conversation for call in calls}:
        # It moves only when its engine goes.
        path = [call.replica for call in calls if call.conversation == name]
        assert set(path) - {path[-1]} <= {pod.url for pod in node.ended}, path

    code, output = helm_test(cluster, namespace, values, tmp_path / "test")
    assert code == 0 and f"{SERVED}: " in output, output
    code, output = helm_test(cluster, namespace, {"models": [{"model": "absent"}]}, tmp_path / "failing")
    assert code == 1 and "absent: no whole answer (404)" in output, output


def ports_between_gateways(cluster, namespace):
    """Those that the installed NetworkPolicy opens to every gateway pod. Nothing here enforces it."""
    path = f"/apis/networking.k8s.io/v1/namespaces/{namespace}/networkpolicies/llm-warmline"
    labels = pod_templates(cluster, namespace)["llm-warmline"]["metadata"]["labels"]
    return {
        port["port"]
        for rule in cluster.get(path)["spec"]["ingress"]
        for peer in rule["from"]
        if peer.keys() == {"podSelector"} and peer["podSelector"]["matchLabels"].items() <= labels.items()
        for port in rule["ports"]
    }


@pytest.mark.timeout(1500)
@pytest.mark.skipif(not os.environ.get("RELEASED"), reason="set RELEASED to a checkout of the last release")
def test_an_upgrade_from_the_last_release_and_its_rollback_fail_no_call(cluster, running, tmp_path):
    released, database_url = Path(os.environ["RELEASED"]).resolve(), running(Postgres()).new_database()
    namespace = namespace_with_secrets(cluster, "from-release", database_url)
    values = {
        "gateway": {"noticeSeconds": 3},
        # The engines stay, so no conversation has a reason to move.
        "engineDefaults": {"image": "registry.example.com/engine:pinned"},
        "models": [{"model": MODEL, "servedName": SERVED, "replicas": 2}],
    }
    cluster.deploy(namespace, "highly-available", values | {"images": {"tag": "released"}}, released)
    node = running(Node(cluster, namespace, tmp_path, gpus=2, checkouts={"released": released}))
    # A gateway that is stopping waits for its open connections.
    headers = {"x-api-key": secret_of(cluster, namespace)["admin-key"], "connection": "close"}
    http = running(httpx.Client(headers=headers, timeout=60, trust_env=False))

    def gauge(name):
        pages = {pod.address: http.get(f"{pod.url}/metrics").text for pod in node.serving("gateway")}
        return {address: re.findall(rf"^{name} (\d)", page, re.M) for address, page in pages.items()}

    def wait_for_three(checkout):
        def is_done():
            pods = [pod for pod in list(node.pods.values()) if pod.role == "gateway"]
            sources = [pod.ready and pod.container.environment["PYTHONPATH"] for pod in pods]
            return sources == [str(checkout)] * 3 and len(node.serving("engine")) == 2

        node.until(is_done, 600)
        node.until(lambda: list(gauge("warmline_gateways").values()) == [["3"]] * 3)

    def after_more_calls():
        before = len(calls)
        node.until(lambda: len(calls) >= before + 24)
        return len(calls)

    wait_for_three(released)
    # The last release has no compile cache, so turning it on would replace the engines.
    values["engineDefaults"]["storage"] = {"compileCache": False}
    running(Balancer(cluster, namespace, "llm-warmline"))
    with streaming(Balancer.url, CLIENT_KEY, SERVED, 6, 30) as calls:
        upgraded_at = after_more_calls()
        cluster.deploy(namespace, "highly-available", values | {"images": {"tag": "next"}})
        wait_for_three(ROOT)
        [leader] = [address for address, leads in gauge("warmline_leader").items() if leads == ["1"]]
        [port] = ports_between_gateways(cluster, namespace)
        with psycopg.connect(database_url) as connection:
            holders = "select application_name from pg_locks join pg_stat_activity using (pid)"
            assert (f"warmline {leader} {port}",) in connection.execute(holders).fetchall()
        rolled_back_at = after_more_calls()
        cluster.helm(namespace, "rollback", "llm")
        wait_for_three(released)
        after_more_calls()

    paths = {(call.conversation, call.replica) for call in calls}
    print(f"{len(calls)} calls, the upgrade after {upgraded_at} and the rollback after {rolled_back_at}")
    print(f"{len(paths) - len(dict(paths))} of {len(dict(paths))} conversations moved")
    assert [call.fault for call in calls if call.fault] == []
    assert [pod.role for pod in node.ended] == ["gateway"] * 6
    assert not [
        pod.name for pod in [*node.ended, *node.pods.values()] if "Traceback" in pod.container.log.read_text()
    ]
    with psycopg.connect(database_url, autocommit=True) as connection:
        recorded = "select count(*) from ledger_calls where kind = 'client' and outcome = 'ok'"
        node.until(lambda: connection.execute(recorded).fetchone() == (len(calls),), 30)
