"""Replicas that are found, not named. tests/k8s has the watch on a real API server."""

import socket

import pytest
from lightkube.resources.discovery_v1 import EndpointSlice

from gateway.config.discovery import DnsName, Service, parse_source, url_of
from gateway.config.settings import SettingsError, replica_url
from gateway.config.sources import load_settings
from gateway.store.replicas import stored_replicas
from gateway.upstream.replicas import dns
from gateway.upstream.replicas.health import Replica
from gateway.upstream.replicas.pool import ReplicaPool
from gateway.upstream.replicas.slices import replicas_in
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.gateway.upstream.replicas.test_membership import replicas, states
from tests.support.gateway import RunningGateway
from tests.support.messages import user


@pytest.mark.parametrize(
    ("address", "source"),
    [
        ("kubernetes://vllm", Service("vllm", None, None)),
        ("kubernetes://vllm.llm:8000", Service("vllm", "llm", 8000)),
        ("kubernetes://vllm:web", Service("vllm", None, "web")),
        ("dns://my_engine.example.com.:8000", DnsName("my_engine.example.com.", 8000)),
    ],
)
def test_addresses(address, source):
    assert parse_source(address) == source


@pytest.mark.parametrize(
    "address",
    ["vllm:80", "dns://vllm", "dns://vllm:0", "dns://a..b:1", "kubernetes://a.b.svc", "kubernetes://a,b=c"],
)
def test_a_bad_address_stops_the_start(address):
    with pytest.raises(SettingsError, match=r"discover.0: (write kubernetes://|a port is)"):
        load_settings({"discover": [address]})


@pytest.mark.parametrize(
    ("address", "port"), [("192.0.2.1", 80), ("192.0.2.1", 443), ("2001:DB8:0::1", 8000)]
)
def test_a_found_url_is_spelled_as_an_admins_would_be(address, port):
    assert replica_url(url_of(address, port)) == url_of(address, port)


def slice_of(*endpoints, kind="IPv4", **ports):
    return EndpointSlice.from_dict(
        {
            "addressType": kind,
            "endpoints": [{"addresses": [address], "conditions": state} for address, state in endpoints]
            or None,
            "ports": [{"name": name, "port": port} for name, port in ports.items()] or None,
        }
    )


A, READY, ENDING = "192.0.2.1", {"ready": True}, {"ready": False, "serving": True, "terminating": True}
V6 = slice_of(("2001:db8::1", READY), kind="IPv6", web=1)


@pytest.mark.parametrize(
    ("slices", "port", "found"),
    [
        ([slice_of()], "http", {}),
        ([slice_of((A, {}), web=1)], None, {f"http://{A}:1": False}),
        ([slice_of((A, {"ready": False}), metrics=2, http=1)], None, {f"http://{A}:1": True}),
        ([slice_of((A, ENDING), metrics=2, web=1)], "web", {f"http://{A}:1": True}),
        # With publishNotReadyAddresses.
        ([slice_of((A, ENDING | READY))], 3, {f"http://{A}:3": True}),
        ([slice_of((A, READY), web=1), slice_of((A, ENDING), web=1)], None, {f"http://{A}:1": False}),
        ([V6], None, {"http://[2001:db8::1]:1": False}),
        ([V6, slice_of((A, READY), web=1)], None, {f"http://{A}:1": False}),
        ([slice_of(("example.com", READY), kind="FQDN", web=1)], None, {}),
    ],
)
def test_slices(slices, port, found):
    assert replicas_in(slices, port) == found


def test_a_port_that_the_service_lacks_is_named():
    with pytest.raises(LookupError, match="no port named 'http'"):
        replicas_in([slice_of((A, READY), a=1, b=2)], None)


@pytest.mark.parametrize("text", [None, "token: [secret", "token: secret"])
def test_a_bad_kubeconfig_stops_the_start_and_is_not_quoted(tmp_path, monkeypatch, text):
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    if text:
        (tmp_path / "config").write_text(text)
    with pytest.raises(SettingsError, match="needs a pod's service account or a kubeconfig") as error:
        RunningGateway([], tmp_path, discover=["kubernetes://vllm"])
    assert "token" not in str(error.value).replace(str(tmp_path), "")


def test_a_name_is_followed_and_a_failed_lookup_changes_nothing(running, tmp_path, monkeypatch):
    engine, answer = running(FakeEngine()), []

    async def resolve(_):
        if answer is None:
            raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")
        return answer

    def discovers(value):
        return f'warmline_discovery_up{{source="{source}"}} {value}' in gateway.http.get("/metrics").text

    monkeypatch.setattr(dns, "resolve", resolve)
    source = f"dns://engines.test:{engine.port}"
    gateway = running(RunningGateway([], tmp_path, discover=[source]))
    assert gateway.http.get("/health").is_success and gateway.chat([user("hi")]).status_code == 503

    answer = ["127.0.0.1", "::1"]
    wait_until(lambda: gateway.chat([user("hi")]).is_success)
    assert states(gateway) == {engine.url: "up"} and discovers(1)
    answer = None
    wait_until(lambda: discovers(0))
    assert gateway.chat([user("hi")]).is_success

    # An admin's cordon holds for as long as the replica is listed, and not for the next at its address.
    replicas(gateway, "cordon", engine.url)
    answer = ["127.0.0.1"]
    wait_until(lambda: discovers(1))
    assert states(gateway) == {engine.url: "cordoned"}
    answer = []
    wait_until(lambda: not states(gateway) and not stored_replicas(gateway.app.ledger.database))
    answer = ["127.0.0.1"]
    wait_until(lambda: states(gateway) == {engine.url: "up"})


def test_a_former_replica_is_forgotten_an_hour_after_its_last_call():
    members = ReplicaPool(2.0)
    members.former |= {url: Replica(url) for url in ("idle", "busy")}
    members["busy"].hang_detector.open_calls.add("call")
    for now_s, kept in ((0, {"idle", "busy"}), (3000, {"idle", "busy"}), (4000, {"busy"}), (9000, {"busy"})):
        members.forget_old(now_s)
        assert members.former.keys() == kept
