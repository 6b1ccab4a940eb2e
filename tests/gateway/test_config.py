import socket
import subprocess
import sys

import pytest

from gateway.config.settings import SettingsError
from gateway.config.sources import load_settings

REPLICAS = {"replicas": ["http://127.0.0.1:1"]}


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(flags=REPLICAS, variables=None, file=""):
        for name, value in (variables or {}).items():
            monkeypatch.setenv(f"WARMLINE_{name}", value)
        path = tmp_path / "warmline.yaml"
        path.write_bytes(file.encode() if isinstance(file, str) else file)
        return load_settings(flags, path)

    return load


def test_flags_beat_variables_which_beat_the_file(load):
    settings = load(
        {"port": 1},
        {
            "PORT": "2",
            "POLICY": "chat",
            "REPLICAS": "http://a:1/v1/, http://b:2",
            "POLICIES__CHAT__MAX_CHARS": "0",
        },
        "port: 3\npolicy: agent\ndrain_s: 4\npolicies:\n  chat: {max_chars: 9, max_messages: 60}",
    )
    assert (settings.port, settings.policy, settings.drain_s) == (1, "chat", 4)
    assert settings.replicas == ["http://a:1", "http://b:2"]
    assert (settings.policies["chat"].max_chars, settings.policies["chat"].max_messages) == (0, 60)


def test_the_variable_that_holds_a_commands_key_is_no_unknown_setting(load):
    assert load(variables={"ADMIN_KEY": "mine"}).keys == []


def test_a_blank_is_the_default_where_that_opens_nothing(load):
    settings = load(variables={"OTLP_ENDPOINT": "", "NO_AUTH": ""}, file="aliases:\nmax_body_mb:")
    assert (settings.otlp_endpoint, settings.no_auth, settings.max_body_mb) == (None, False, 32)


def test_a_policy_takes_what_it_does_not_set_from_its_base(load):
    policies = load(file="policies:\n  default: {round_cap: 0.3}\n  mine: {base: chat, keep: 0.25}").policies
    assert (policies["mine"].keep, policies["mine"].max_messages, policies["mine"].round_cap) == (
        0.25,
        40,
        0.3,
    )
    assert (policies["observe"].round_cap, policies["agent"].round_cap) == (0.3, 0.2)


@pytest.mark.parametrize(
    ("text", "patterns"),
    [
        (r"Today is \w+, \d{1,2} \w+", [r"Today is \w+, \d{1,2} \w+"]),
        ("[0-9a-f]{8}\r\n\n(?s)<a>.*?</a>\n", ["[0-9a-f]{8}", "(?s)<a>.*?</a>"]),
        *((pattern, [pattern]) for pattern in ("[1]", "2027", "null", """["']id["']""")),
        (r'["id: \\S+", "a,b"]', [r"id: \S+", "a,b"]),
        (r'"id: \\S+"', [r"id: \S+"]),
        ("[]", []),
    ],
)
def test_a_variable_holds_patterns_by_the_line_or_as_json(load, text, patterns):
    settings = load(variables={"POLICIES__CHAT__VOLATILE": text}, file="policies: {chat: {volatile: [old]}}")
    assert list(settings.policies["chat"].volatile) == patterns


def test_a_tenant_takes_what_it_does_not_set_from_the_defaults(load):
    settings = load(
        variables={"TENANTS__A__MODELS": "x,y", "TENANT_DEFAULTS__REQUESTS_PER_MINUTE": "9"},
        file="tenant_defaults: {concurrency: 4, models: [z]}\n"
        "tenants:\n a: {concurrency: 0}\n b:\n c: {models: '*'}",
    )
    found = [(t.models, t.concurrency, t.requests_per_minute) for t in map(settings.tenant, "abcd")]
    assert found == [(("x", "y"), 0, 9), (("z",), 4, 9), (None, 4, 9), (("z",), 4, 9)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(file="# Größe\r\nport: 9\r\n\r\n".encode(encoding)).port == 9


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"flags": {}}, "replicas: none given"),
        ({"flags": {"replicas": ["localhost:8100"]}}, "replicas.0: .*http"),
        ({"flags": {"replicas": ["http://me:hunter2@a"]}}, "replicas.0: .*replica_api_key"),
        ({"variables": {"KEYS": "hunter2-hunter2-hunter2"}}, "keys: entry 1: write TENANT:KEY"),
        ({"variables": {"KEYS": "a:0123456789abcdef,b:hunter2"}}, "keys: entry 2: a key is 16 to"),
        ({"variables": {"KEYS": " , "}}, "keys: .*holds no key"),
        ({"file": "keys_file:"}, "keys_file: it is blank"),
        ({"file": "keys:"}, "keys: it is blank"),
        ({"file": "tenants: {a: {tokens_per_day: 10,000}}"}, "tenants.a: write each number without commas"),
        ({"file": "gpu_hour_price: $2.50"}, "gpu_hour_price: Input should be a valid number"),
        ({"file": "data_dir: ''"}, "data_dir: it is blank"),
        ({"file": "host: ''"}, "host: "),
        ({"file": "tenant_defaults:"}, "tenant_defaults: it is blank"),
        ({"file": "tenants:\n a:\n  models:"}, 'tenants.a.models: it is blank.*"\\*" allows all'),
        ({"file": "tenant_defaults: {policies: null}"}, "tenant_defaults.policies: it is blank"),
        ({"file": "hosted: {m: {proxy: }}"}, "hosted.m.proxy: it is blank"),
        ({"variables": {"KEYS": ""}}, "keys: it is blank in WARMLINE_KEYS"),
        ({"variables": {"KEYS_FILE": " "}}, "keys_file: it is blank"),
        ({"variables": {"CONFIG": ""}}, "config: it is blank"),
        ({"variables": {"DATABASE_URL": ""}}, "database_url: it is blank"),
        ({"variables": {"TENANTS__A__CONCURRENCY": ""}}, "tenants.a.concurrency: it is blank"),
        ({"variables": {"TENANTS": '{"a": {"models": null}}'}}, "tenants.a.models: it is blank"),
        ({"file": "keys: {a: hunter2}"}, "keys: give a list"),
        ({"file": "allowed_hosts: ['http://a']"}, "allowed_hosts.0: .*without scheme"),
        *(
            ({"variables": {"CORS_ORIGINS": origin}}, "cors_origins.0: give an origin")
            for origin in ("*", "null", "a.example", "https://*.example", "https://a.example/app")
        ),
        ({"file": "tenants: {Big Team: {}}"}, "tenants.Big Team: a tenant's name"),
        ({"file": "tenants: {a: {concurency: 1}}"}, "tenants.a.concurency: .*did you mean concurrency"),
        ({"file": "tenants: {a: {tokens_per_minute: -1}}"}, "tenants.a.tokens_per_minute: "),
        ({"file": "tenants: {a: {policies: [fast]}}"}, "tenants.a.policies: 'fast'"),
        ({"file": "tenant_defaults: {policy: fast}"}, "tenant_defaults.policy: 'fast'"),
        ({"variables": {"PROT": "1"}}, "WARMLINE_PROT: no such setting; did you mean WARMLINE_PORT"),
        ({"variables": {"PORT": "many"}}, "port: .*integer"),
        ({"variables": {"SECRET": "hunter2"}}, "secret: .*16"),
        ({"variables": {"MODEL_POLICIES": "chat"}}, "model_policies.*JSON"),
        ({"variables": {"POLICIES__CHAT__MAX_MESAGES": "1"}}, "policies.chat.max_mesages: .*max_messages"),
        ({"variables": {"POLICIES__CHAT__VOLATILE": r'["id: \S+"]'}}, "volatile.*Double each backslash"),
        ({"variables": {"POLICIES__CHAT__VOLATILE": "a\n(b"}}, "policies.chat.volatile.1: .*not a regular"),
        ({"file": "data-dir: x"}, "data-dir: no such setting; did you mean data_dir"),
        ({"file": "_env_file: x"}, "_env_file: no such setting"),
        ({"file": "port: 1\nport: 2"}, 'duplicate key "port"'),
        ({"file": "keys: [hunter2]\nkeys: hunter2"}, '(?s)duplicate key "keys".*line 2'),
        ({"file": "keys: [a:hunter2"}, "cannot read"),
        ({"file": "policy: fast"}, "policy: 'fast' is not one of default, chat"),
        ({"file": "model_policies: {m: fast}"}, "model_policies.m: 'fast'"),
        ({"file": "policies: {a: {cut_at: 0.5}}"}, r"policies.a: cut_to \(0.6\) must be below"),
        ({"file": "policies: {a: {result_cap: 25}}"}, "policies.a.result_cap: "),
        ({"file": "policies: {a: {base: b}, b: {base: a}}"}, "policies: .*based on itself"),
        ({"file": "policies: {a: {base: c}}"}, "policies: the base of a"),
        ({"file": "policies: [a]"}, "policies: "),
        ({"file": "allow_fields: [seed]"}, "allow_fields.0: 'seed'"),
        ({"file": "- a"}, "must hold `name: value`"),
        ({"file": "port: [1"}, "(?s)cannot read .*line 1"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(load, given, message):
    with pytest.raises(SettingsError, match=message) as refusal:
        load(**given)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("setting", ["port", "data_dir", "tokenizer"])
def test_the_command_names_a_setting_that_does_not_work(tmp_path, setting):
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = {"port": taken.getsockname()[1], "data_dir": tmp_path / "data"}
        flags |= {} if setting == "port" else {setting: tmp_path / "file"}
        command = [sys.executable, "-m", "warmline", "gateway", "--replica", "http://127.0.0.1:1"]
        command += [f"--{name.replace('_', '-')}={value}" for name, value in flags.items()]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert f"{setting}: " in result.stderr and "Traceback" not in result.stderr
