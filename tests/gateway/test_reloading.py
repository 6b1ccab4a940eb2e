"""Settings that change while the gateway runs."""

import json
import os
import pty
import signal
import socket
import subprocess
import sys

import httpx
import pytest
from ruamel.yaml import YAML

from gateway.config import reloader
from gateway.config.live import LiveSettings
from gateway.config.settings import Settings, SettingsError
from gateway.config.tenant import Tenant
from gateway.config.truncation import lost_limit
from gateway.protocol.errors import ApiError
from gateway.tenants.limits import Limiter
from tests.fakes.background import free_port, wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.messages import user
from tests.support.talk import Talk
from tests.support.volumes import project

LIMITS = """\
policy: default
tenants:
  blue:
    concurrency: 40
    models:
      - one
      - two
  red: {requests_per_minute: 1}
  green:
    tokens_per_minute: 9000
"""
KEYS = {tenant: tenant.ljust(20, "k") for tenant in ("admin", "red", "grey")}


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reloading")
    (path := folder / "settings.yaml").write_text("{}")
    keys = [f"{tenant}:{key}:admin" for tenant, key in KEYS.items()]
    with pytest.MonkeyPatch.context() as patch, FakeEngine() as engine:
        patch.setattr(reloader, "POLL_S", 0.01)
        with RunningGateway([engine.url], folder / "data", config=path, keys=keys) as gateway:
            gateway.http.headers["x-api-key"] = KEYS["admin"]
            yield gateway.wait_for_replicas(), path


def by_rename(path, text):
    (new := path.with_name("new")).write_text(text)
    new.replace(path)


def as_a_config_map(path, text):
    project(path.parent, {path.name: text})


def in_place(path, text):
    path.write_bytes(text.encode())


def as_notepad(path, text):
    in_place(path, "\ufeff" + text.replace("\n", "\r\n"))


def load(served, text, write=by_rename):
    """Write the file with a new alias at its start, and wait for that alias."""
    (gateway, path), marker = served, os.urandom(4).hex()
    write(path, f"aliases: {{m{marker}: {MODEL}}}\n{text}")
    wait_until(lambda: gateway.http.get(f"/v1/models/m{marker}").status_code == 200)
    return f"m{marker}"


def gauge(gateway, name):
    return float(gateway.http.get("/metrics").text.split(f"\nwarmline_settings_{name} ")[1].split()[0])


@pytest.mark.parametrize("write", [in_place, as_notepad, by_rename, as_a_config_map, as_a_config_map])
def test_a_change_applies_to_the_next_call_and_conversations_go_on(served, write):
    gateway, name = served[0], f"p{os.urandom(4).hex()}"
    talk = Talk(gateway).after(1)
    before = talk.ask()
    alias = load(served, f"policy: {name}\npolicies: {{{name}: {{max_rounds: 7}}}}\n", write)
    after = talk.ask()
    assert after.headers["x-warmline-policy"] == name
    assert after.headers["x-warmline-conversation"] == before.headers["x-warmline-conversation"]
    assert gateway.row_of(after).cached_tokens > 0
    assert gateway.chat([user("hi")], model=alias).status_code == 200
    assert f'policy="{name}"' in gateway.http.get("/metrics").text


def test_a_limit_comes_keeps_its_balance_and_goes(served):
    def status():
        return served[0].chat([user("hi")], {"x-api-key": KEYS["grey"]}).status_code

    assert status() == 200
    load(served, "tenants: {grey: {requests_per_minute: 1}}\n")
    assert status() == 200
    load(served, "tenants: {grey: {requests_per_minute: 1, concurrency: 9}}\n")
    assert status() == 429
    load(served, "tenant_defaults: {requests_per_minute: 1}\ntenants: {grey: {requests_per_minute: 0}}\n")
    assert [status(), status()] == [200, 200]
    load(served, "")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "No such file"),
        ("", "it is empty"),
        ("# Limits\n", "it is empty"),
        ("tenants: [\n", "line 2"),
        ("policy: 2027-13-01\n", "month must be"),
        ("polcy: chat\n", "polcy: no such setting; did you mean policy?"),
        (LIMITS.replace("default", "gone"), "policy: 'gone' is not one of"),
        (LIMITS.partition("  red")[0], "half written, since it has lost its end, and with it tenants.red"),
    ],
)
def test_a_bad_file_is_refused_and_the_settings_stay(served, caplog, text, cause):
    gateway, path = served
    load(served, LIMITS)
    wait_until(lambda: not gauge(gateway, "refused"))
    settings = gateway.app.settings.current
    path.unlink() if text is None else path.write_text(text)
    wait_until(lambda: cause in caplog.text)
    gateway.reloader.ask()
    wait_until(lambda: caplog.text.count(f"{path} is refused") >= 2)
    assert gauge(gateway, "refused") == 1 and gateway.app.settings.current is settings
    assert 429 in [gateway.chat([user("hi")], {"x-api-key": KEYS["red"]}).status_code for _ in range(2)]
    in_place(path, LIMITS)
    wait_until(lambda: not gauge(gateway, "refused"))


@pytest.mark.parametrize(("write", "end"), [(by_rename, ""), (as_a_config_map, ""), (in_place, "...\n")])
def test_the_last_tenants_can_be_removed(served, write, end):
    load(served, LIMITS)
    load(served, LIMITS.partition("  red")[0] + end, write)
    assert list(served[0].app.settings.current.tenants) == ["blue"]


def test_no_beginning_of_a_file_lifts_a_limit():
    parse = YAML(typ="safe").load
    before, held = parse(LIMITS), 0
    for end in range(len(LIMITS)):
        text = LIMITS.replace("40", "50")[:end]
        try:
            after = parse(text)
            tenants = Settings(**after).tenants
        except Exception:
            continue
        if not (len(tenants) == 3 and tenants["green"].tokens_per_minute):
            assert lost_limit(before, after, text), text
            held += 1
    assert held > 10
    for edited in (
        LIMITS.replace("green", "teal"),
        "tenants: {}\n",
        '{"policy": "default"}',
        "policy: x\n...",
    ):
        assert not lost_limit(before, parse(edited), edited)


def test_a_misspelt_tenant_is_warned_of(served, caplog):
    load(served, "tenants: {gray: {concurrency: 1}, red: {concurrency: 1}}")
    assert "no key names the tenant gray, so its settings apply to no call; did you mean grey?" in caplog.text
    assert "tenant red" not in caplog.text


def test_a_setting_that_needs_a_restart_is_named_and_not_applied(served, caplog):
    gateway = served[0]
    load(served, "max_body_mb: 1\ntranscripts: true\n")
    wait_until(lambda: "only a restart applies the new `transcripts`, `max_body_mb`" in caplog.text)
    assert gauge(gateway, "awaiting_restart") == 2 and gateway.app.settings.current.max_body_mb == 32
    load(served, "")
    assert gauge(gateway, "awaiting_restart") == 0


def test_an_alias_cannot_rest_on_a_change_that_needs_a_restart():
    hosted = {"far": {"provider": "openai", "base_url": "http://127.0.0.1:1", "context_tokens": 8000}}
    for running, wanted in [
        (Settings(), Settings(hosted=hosted, aliases={"near": "far"})),
        (Settings(hosted=hosted), Settings(aliases={"far": "near"})),
    ]:
        live = LiveSettings(running)
        with pytest.raises(SettingsError, match=r"aliases: .* `hosted` needs a restart"):
            live.replace(wanted)
        assert live.current is running


def test_a_call_in_progress_keeps_the_settings_that_it_began_with(served):
    gateway = served[0]
    alias = load(served, "policy: agent\n")
    body = json.dumps({"model": alias, "messages": [user("hi")]})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nx-api-key: {KEYS['admin']}\r\n"
    wait_until(lambda: "warmline_calls_in_flight 0.0" in gateway.http.get("/metrics").text)
    with socket.create_connection(("127.0.0.1", gateway.http.base_url.port)) as client:
        client.sendall(f"{head}content-length: {len(body)}\r\n\r\n{body[:5]}".encode())
        wait_until(lambda: "warmline_calls_in_flight 1.0" in gateway.http.get("/metrics").text)
        load(served, "policy: chat\n")
        assert gateway.chat([user("hi")], model=alias).status_code == 404
        client.sendall(body[5:].encode())
        answer = client.recv(65536)
    assert answer.startswith(b"HTTP/1.1 200") and b"x-warmline-policy: agent" in answer


@pytest.mark.parametrize(
    ("old", "used", "new", "left"), [(10, 8, 15, 7), (10, 8, 5, 2), (10, 1, 5, 5), (0, 9, 3, 3)]
)
def test_a_new_limit_keeps_what_was_used(old, used, new, left):
    limits = {"t": Tenant(requests_per_minute=old)}
    limiter = Limiter(limits.get)
    for _ in range(used):
        limiter.admit("t", 0)
    limits["t"] = Tenant(requests_per_minute=new)
    limiter.follow_limits(0)
    for _ in range(left):
        limiter.admit("t", 0)
    with pytest.raises(ApiError):
        limiter.admit("t", 0)


def test_sighup_reloads_and_a_closed_terminal_stops_the_gateway(tmp_path):
    (path := tmp_path / "settings.yaml").write_text("policy: chat\n")
    port, log = free_port(), tmp_path / "log"
    command = ["-m", "warmline", "gateway", "--replica", "http://127.0.0.1:1", "--port", str(port)]
    command += ["--data-dir", str(tmp_path / "data"), "--config", str(path)]
    take_terminal = (
        "import fcntl, os, signal, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY);"
        "signal.signal(signal.SIGHUP, signal.SIG_DFL);"
        "os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    )
    window, terminal = (os.fdopen(each, "rb") for each in pty.openpty())
    with window, terminal, log.open("w") as output:
        argv = [sys.executable, "-c", take_terminal, *command]
        process = subprocess.Popen(argv, stdin=terminal, stderr=output, start_new_session=True)
        try:
            wait_until(lambda: "listening on" in log.read_text(), timeout_s=120)
            process.send_signal(signal.SIGHUP)
            wait_until(lambda: "changes nothing" in log.read_text(), timeout_s=120)
            assert httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False, timeout=60).is_success
            window.close()
            assert process.wait(120) == -signal.SIGTERM and "stopping, with 0 calls" in log.read_text()
        finally:
            process.kill()
            process.wait()
