"""Each finding with its cause present and absent, through the command."""

import codecs
import json
import time
from datetime import date

import pytest
from aiohttp import web
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from gateway.ledger.write.rollups import add_calls
from gateway.store.entry import Entry
from gateway.store.folder import open_store
from serving.doctor import access, sharing
from serving.doctor.cache import Reuse, judge_reuse
from serving.doctor.template import judge_date
from tests.fakes import engine as fake
from tests.fakes import template
from tests.fakes.background import wait_until
from tests.fakes.blocks import BlockCache
from tests.fakes.engine import Refused
from tests.fakes.pooling import FakePoolingEngine
from tests.support.gateway import RunningGateway
from tests.support.messages import system, user
from tests.support.talk import calling
from warmline.cli import app


class FakeEngine(fake.FakeEngine):
    """With a RAM tier, as the launcher starts vLLM."""

    def __init__(self, **options):
        super().__init__(**{"ram_tokens": 2**30} | options)


@pytest.fixture
def doctor(tmp_path, caplog):
    # The command quietens this logger. The fixture puts its level back.
    caplog.set_level(0, "gateway")

    def doctor(*words):
        # Every call names its servers: the default address is not the test's to probe.
        words = [
            f"--replica={word.url}" if isinstance(word, fake.FakeEngine) else str(word) for word in words
        ]
        assert any(word.startswith(("--replica", "--url", "--config")) for word in words)
        return CliRunner().invoke(app, ["doctor", "--data-dir", str(tmp_path / "data"), *words])

    return doctor


@pytest.fixture
def troubles(doctor):
    """The level of each check that found something."""

    def troubles(*words):
        result = doctor(*words, "--json")
        report = json.loads(result.stdout)
        found = [each for each in report["findings"] if each["level"] in ("warning", "fault")]
        assert all(each["fix"] for each in found)
        levels = {each["check"]: each["level"] for each in found}
        assert (result.exit_code, report["ok"]) == ((1, False) if "fault" in levels.values() else (0, True))
        return levels

    return troubles


def engine_with(attributes=None, **options):
    engine = FakeEngine(**options)
    vars(engine).update(attributes or {})
    return engine


@pytest.mark.parametrize(
    ("options", "attributes", "expected"),
    [
        ({}, {}, {}),
        ({"ram_tokens": 0}, {}, {"tiers": "warning"}),
        ({"ram_tokens": 1000}, {}, {"tiers": "warning"}),
        ({"ranks": 2}, {}, {}),
        ({"block_tokens": 528}, {}, {}),
        ({"context_tokens": 1024}, {}, {}),
        ({"caching": False}, {}, {"caching": "fault"}),
        ({}, {"caching": False}, {"caching": "fault"}),
        ({"reports_cached": False}, {}, {"reporting": "fault"}),
        ({"caching": False, "reports_cached": False}, {}, {"caching": "fault", "reporting": "fault"}),
        ({}, {"checkpoints_only": True}, {"note": "fault"}),
        ({"block_tokens": 528}, {"checkpoints_only": True}, {"note": "fault"}),
        ({}, {"has_metrics": False, "tokenizes": False}, {"metrics": "warning"}),
        ({}, {"healthy": False}, {"reach": "fault"}),
        ({"api_key": "not given"}, {}, {"reach": "fault"}),
        ({"template": "dated"}, {}, {}),
        ({"template": "dated_tools"}, {"today": "2 March 2026, 17:12"}, {"date": "warning"}),
        ({"template": "strips_reasoning"}, {}, {"append-only": "warning"}),
        ({"template": "rewrites_tool_loop"}, {}, {"append-only": "warning"}),
        ({"template": "moves_tools"}, {}, {"append-only": "warning"}),
        ({"template": "drops"}, {}, {}),
        ({"template": "no_tools"}, {}, {"messages": "warning"}),
        ({"root": "/no/such/folder"}, {}, {"counts": "warning"}),
    ],
    ids=repr,
)
def test_one_replica(running, troubles, options, attributes, expected):
    assert troubles(running(engine_with(attributes, **options))) == expected


def test_a_template_that_drops_the_system_prompt(running, troubles):
    engine = running(FakeEngine())
    render = engine.prompt_ids
    engine.prompt_ids = lambda body: render(
        body | {"messages": [message for message in body["messages"] if message["role"] != "system"]}
    )
    assert troubles(engine) == {"messages": "fault"}


def test_a_call_that_fails_is_a_fault_and_its_error_stays_text(running, doctor):
    async def fails(_):
        return web.Response(status=500, text="out of\x1b[2J\nmemory")

    engine = running(FakeEngine())
    engine.script.append(fails)
    result = doctor(engine)
    assert result.exit_code == 1
    assert "answers 500: out of\ufffd[2J\ufffdmemory" in result.stdout


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {}),
        ({"model": "another", "context_tokens": 4096}, {}),
        ({"context_tokens": 4096}, {"replicas": "warning"}),
        ({"block_tokens": 32}, {"replicas": "warning"}),
        ({"template": "no_tools"}, {"replicas": "fault"}),
    ],
    ids=repr,
)
def test_two_replicas(running, troubles, options, expected):
    assert troubles(running(FakeEngine()), running(FakeEngine(**options))) == expected


def test_one_dead_replica_does_not_hide_the_others(running, troubles):
    assert troubles(FakeEngine(), running(FakeEngine(caching=False))) == {
        "reach": "fault",
        "caching": "fault",
    }


def saved_tokenizer(folder, pieces):
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, "?"))
    tokenizer.pre_tokenizer = pieces
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.mark.parametrize(
    ("pieces", "level"),
    [(pre_tokenizers.WhitespaceSplit(), "fault"), (pre_tokenizers.FixedLength(1), "warning")],
)
def test_another_models_tokenizer(running, troubles, tmp_path, pieces, level):
    folder = saved_tokenizer(tmp_path, pieces)
    assert troubles(running(FakeEngine()), "--tokenizer", folder) == {"counts": level}


@pytest.mark.parametrize(
    ("words", "expected"), [(500, {}), (2500, {"room": "warning"}), (3700, {"room": "fault"})]
)
def test_room(running, troubles, tmp_path, words, expected):
    body = {"model": "a-hosted-model", "messages": [system(" rule" * words), user("hi")]}
    sample = tmp_path / "request.json"
    sample.write_bytes(codecs.BOM_UTF8 + json.dumps(body, indent=1).replace("\n", "\r\n").encode())
    assert troubles(running(FakeEngine(context_tokens=4096)), "--request", sample) == expected


@pytest.mark.parametrize(
    ("head_tokens", "age_days", "expected"), [(1000, 0, {}), (2500, 0, {"room": "warning"}), (2500, 3, {})]
)
def test_room_by_the_ledger(running, troubles, tmp_path, head_tokens, age_days, expected):
    call = {"model": template.MODEL, "at_s": time.time() - age_days * 86_400, "input_tokens": 3000}
    database = open_store(tmp_path / "data", None).database
    with database.begin() as connection:
        add_calls(connection, [Entry(**call, head="a", head_tokens=head_tokens) for _ in range(3)])
    database.dispose()
    assert troubles(running(FakeEngine(context_tokens=4096))) == expected


@pytest.mark.parametrize(("key", "expected"), [(None, {"key": "fault"}), ("secret", {})])
def test_an_engine_beyond_loopback_needs_a_key(running, troubles, monkeypatch, tmp_path, key, expected):
    engine = running(FakeEngine(api_key=key))
    assert access.listeners(engine.port) == ["127.0.0.1"]
    monkeypatch.setattr(access, "listeners", lambda port: ["0.0.0.0"])
    (tmp_path / "w.yaml").write_text(f"replicas: [{engine.url}]\nreplica_api_key: secret\n")
    assert troubles("--config", tmp_path / "w.yaml") == expected


@pytest.mark.parametrize(("host", "level"), [("localhost", "ok"), ("::1", "ok"), ("engine.example", "fault")])
def test_an_open_engine_is_judged_by_its_host(host, level):
    assert access.judge_open(host, []).level == level


def test_a_note_that_no_flag_can_help_is_only_a_warning():
    *_, note = judge_reuse(Reuse(1200, 0, 1152), {"prefix_cache_retention_interval": "None"})
    assert (note.check, note.level) == ("note", "warning")


@pytest.mark.parametrize(
    ("text", "level", "words"),
    [
        ("Today Date: 02 Mar 2026", "ok", "one miss a day"),
        ("Current date: 2026-03-02", "ok", "one miss a day"),
        ("March 1, 2026", "ok", "one miss a day"),
        ("2026年3月3日", "ok", "one miss a day"),
        ("Today Date: 26 Jul 2024", "ok", "does not write"),
        ("Knowledge cutoff: January 2026", "ok", "does not write"),
        ("Current date: 2026-03-02 17:12:40", "warning", "time of day"),
        ("It is 5:12 PM.", "warning", "time of day"),
        ("Today Date: unknown", "warning", "unknown"),
    ],
)
def test_dates(text, level, words):
    finding = judge_date(text, date(2026, 3, 2))
    assert finding.level == level and words in finding.message


def test_midnight_between_two_probes_is_no_fault(running, troubles):
    engine, other = (running(FakeEngine(template="dated")) for _ in range(2))

    def reply(_):
        engine.today = other.today = fake.day(1) if len(engine.received) >= 2 else engine.today

    engine.reply = reply
    assert troubles(engine, other) == {}
    assert engine.today == fake.day(1)


def test_probes_are_few_small_and_salted_anew(running, troubles):
    engine = running(FakeEngine())
    assert troubles(engine) == troubles(engine) == {}
    assert len({call.body["cache_salt"] for call in engine.received}) == 2 * 2
    assert sum(call.prompt_tokens - call.cached_tokens for call in engine.received) < 2 * 1700
    assert [call.body["max_tokens"] for call in engine.received] == [1, 1, 1, 1024, 1024] * 2


def test_a_gateway_names_its_replicas_and_its_tokenizer(running, troubles, tmp_path):
    urls = [running(FakeEngine(caching=caching)).url for caching in (True, False)]
    folder = saved_tokenizer(tmp_path, pre_tokenizers.WhitespaceSplit())
    gateway = running(RunningGateway(urls, tmp_path / "data", tokenizer=str(folder))).wait_for_replicas()
    assert troubles("--url", f"{gateway.url}/v1") == {"caching": "fault", "counts": "fault"}


def test_a_gateway_with_keys_names_its_replicas_to_an_admin(running, doctor, troubles, tmp_path, monkeypatch):
    key = "an-admins-long-key"
    gateway = running(RunningGateway([running(FakeEngine()).url], tmp_path / "data", keys=f"ops:{key}:admin"))
    assert "only to an admin" in doctor("--url", gateway.url).stderr
    assert troubles("--url", gateway.url, "--key", key) == {}
    monkeypatch.setenv("WARMLINE_ADMIN_KEY", key)
    assert troubles("--url", gateway.url) == {}


def test_the_text_report(running, doctor):
    engine = running(FakeEngine(reports_cached=False))
    lines = [" ".join(line.split()) for line in doctor(engine).stdout.splitlines()]
    assert (lines[0], lines[-1]) == (engine.url, "Faults: 1. Warnings: 0. Skipped: 3.")
    assert {template.MODEL, "Fix: Start the engine with --enable-prompt-tokens-details."} <= set(lines)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("[]", "must be a JSON object"),
        ('{"model": "m"}', "`messages` is required"),
        ('{"model": "m", "messages": [{"role": "chef"}]}', "`role` must be one of"),
    ],
)
def test_a_bad_sample_is_named(running, doctor, tmp_path, content, message):
    if content:
        (tmp_path / "sample").write_text(content)
    result = doctor(running(FakeEngine()), "--request", tmp_path / "sample")
    assert result.exit_code == 2
    assert message in result.stderr


def test_an_address_that_is_no_gateway_is_named(running, doctor):
    engine = running(FakeEngine())
    result = doctor("--url", engine.url)
    assert result.exit_code == 2
    assert f"no gateway answers at {engine.url}" in result.stderr


GLM_CALL = "<tool_call>look_up<arg_key>query</arg_key><arg_value>Lisbon</arg_value></tool_call>"


def refuses_tools(body):
    if "tools" in body:
        raise Refused('"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser')


@pytest.mark.parametrize(
    ("options", "level", "words"),
    [
        ({"reply": calling("look_up", query="Lisbon")}, "ok", "whole and streamed"),
        ({"reply": calling("example_function")}, "ok", "whole and streamed"),
        ({"reply": GLM_CALL}, "fault", "--tool-call-parser glm47"),
        ({"reply": {"reasoning": "x", "content": "<|tool_call>call:look_up{}"}}, "fault", "as text"),
        (
            {"reply": lambda body: {"content": ""} if body.get("stream") else calling("look_up")},
            "fault",
            "came streamed as an empty answer",
        ),
        ({"reply": calling("look_up<arg_key>")}, "fault", "a broken call"),
        ({"reply": "I could look_up Lisbon."}, "skipped", "did not call"),
        ({"reply": "word " * 2000}, "skipped", "ran out of tokens"),
        ({"reply": GLM_CALL, "template": "no_tools"}, "skipped", "shows the model no tools"),
        ({"reply": refuses_tools}, "warning", "--enable-auto-tool-choice"),
    ],
)
def test_a_tool_call(running, doctor, options, level, words):
    findings = json.loads(doctor(running(FakeEngine(**options)), "--json").stdout)["findings"]
    [found] = [each for each in findings if each["check"] == "tools"]
    assert found["level"] == level and words in f"{found['message']} {found['fix']}"


def test_reasoning_that_is_left_in_the_answer(running, troubles):
    reply = calling("look_up") | {"content": "A search.</think>"}
    assert troubles(running(FakeEngine(reply=reply))) == {"reasoning": "warning"}


def test_an_engine_of_several_ranks_is_checked_once(running, tmp_path, doctor):
    engine = running(FakeEngine(ranks=2))
    gateway = running(RunningGateway([engine.url], tmp_path / "data"))
    wait_until(lambda: gateway.replicas_up() == [True, True])
    findings = json.loads(doctor("--url", gateway.url, "--json").stdout)["findings"]
    assert [(each["subject"], each["level"]) for each in findings if each["check"] == "caching"] == [
        (engine.url, "ok")
    ]


@pytest.mark.parametrize(("is_shared", "expected"), [(True, {}), (False, {"sharing": "warning"})])
def test_disk_tiers_that_are_not_one_folder(running, troubles, monkeypatch, is_shared, expected):
    monkeypatch.setattr(sharing, "WRITE_S", 0)
    disk = BlockCache(16)
    engines = [running(FakeEngine(disk=disk if is_shared else BlockCache(16))) for _ in range(2)]
    assert troubles(*engines) == expected


def test_a_rank_is_named_as_the_list_of_replicas_names_it(running, troubles):
    engine = running(FakeEngine(ranks=2))
    engine.metrics.shows_start_time = False
    assert troubles(f"--replica={engine.url}#rank=1") == {}


def test_a_pooling_model_is_tried_by_its_own_task_and_its_replicas_must_agree(running, doctor, troubles):
    one, other = running(FakePoolingEngine()), running(FakePoolingEngine())
    classifier = running(FakePoolingEngine(["classify"], dimensions=2, model="judge"))
    result = doctor(one, other, classifier)
    assert result.exit_code == 0 and "Warnings: 0. Skipped: 0." in result.stdout
    assert (
        "Its tasks are classify, tokenize. An input of up to 256 tokens gives a vector of size 2"
        in result.stdout
    )
    other.weights = 1
    assert troubles(one, other) == {"outputs": "fault"}
    other.vector = lambda _: [0.5, None]
    assert troubles(other) == {"pooling": "fault"}
