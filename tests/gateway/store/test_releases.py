"""What a released gateway stored opens whole, and that gateway can still use it afterwards."""

import csv
import json
import subprocess
import tarfile
import time
from types import SimpleNamespace

import msgspec
import pytest
import sqlalchemy
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from typer.testing import CliRunner

from gateway.conversation.tree import CallNode
from gateway.ledger.reports.text import usage_text
from gateway.ledger.transcripts.exchanges import Exchange, TranscriptStep
from gateway.ledger.write.spill import Batch
from gateway.misses.trace import CacheId, Trace
from gateway.prompt.fingerprint import PromptFingerprint
from gateway.prompt.repair.blocks import BlockWatch
from gateway.prompt.repair.lessons import Lesson
from gateway.prompt.repair.state import RepairState, StoredClocks
from gateway.prompt.repair.values import Reading
from gateway.prompt.repair.watch import Watch, _Run
from gateway.state.archive import _Head
from gateway.store.folder import open_store
from gateway.store.migrate import VERSIONS
from gateway.store.tables import metadata, visits
from tests.fakes.background import wait_until
from tests.fakes.template import MODEL
from tests.generators import release
from tests.generators.release import bearer, take_turn
from tests.support.gateway import RunningGateway
from warmline.cli import app

# By store format version.
COMMITS = {1: "8625c64"}

# Code may rename an attribute. A tag stays, and in an array so does its place; new ones come last.
TAGS = {
    CallNode: "conversation session head family at_s id parent replica prompt_tokens open detour cached_head",
    Trace: "sketch seat input_tokens turn homes ended_s called warmed_cut shadow shadow_tokens held_tokens "
    "eager_shadow eager_shadow_tokens reasoned",
    CacheId: "replica boot rendering date",
    PromptFingerprint: "model parameters rules instructions systems watch tool_set tool_order tools "
    "tool_meanings "
    "meanings spellings argument_orders answered cut summarised written drafts passing_tokens edited "
    "repairs head_end",
    StoredClocks: "clocks readings",
    RepairState: "request head question blocks fixed",
    Watch: "readings runs moved call turn first_s last_s",
    _Run: "changes direction call turn has_reversed opened_turn left",
    Reading: "anchor kind digest number affix may_be_decimal",
    BlockWatch: "marks word_marks moved suspected changes turn noted later_messages has_shuffled",
    Lesson: "topic anchor landmarks score chars",
    TranscriptStep: "at_s fields replies parts version",
    Batch: "entries exchanges",
    Exchange: "tenant conversation at_s fields digests replies texts",
    _Head: "instructions tools leading",
}


@pytest.mark.parametrize("kind", TAGS, ids=lambda kind: kind.__name__)
def test_stored_values_keep_their_tags(kind):
    tags = tuple(TAGS[kind].split())
    assert kind.__struct_encode_fields__[: len(tags)] == tags


@pytest.fixture(params=COMMITS)
def stored(request, tmp_path, database_url, running):
    seen = release.unpack(request.param, tmp_path, database_url)
    replicas = running(release.engines())
    # Nothing that the recording's gateway sent has left the cache.
    replicas[1].cache.prefill(replicas[1].prompt_ids(seen["sent"]), seen["sent"]["cache_salt"])
    return SimpleNamespace(
        **seen, commit=COMMITS[request.param], folder=tmp_path, database_url=database_url, replicas=replicas
    )


@pytest.fixture
def a_minute_later(stored, monkeypatch):
    now = time.time
    since_s = now() - stored.at_s - 60
    monkeypatch.setattr(time, "time", lambda: now() - since_s)


def gateway_on(stored, running):
    urls, settings = [each.url for each in stored.replicas], release.SETTINGS
    gateway = RunningGateway(urls, stored.folder / "data", database_url=stored.database_url, **settings)
    running(gateway).wait_for_replicas().http.headers.update(bearer(stored.keys["admin"]))
    wait_until(lambda: len(gateway.http.get("/v1/models").json()["data"]) == 2)
    return gateway


def holds(new, old):
    """Whether a report still says all that it said. It may say more."""
    if isinstance(old, dict):
        # A remedy is advice for today's gateway, and is not stored.
        return all(name in new and (name == "remedy" or holds(new[name], old[name])) for name in old)
    return len(new) == len(old) and all(map(holds, new, old)) if isinstance(old, list) else new == old


def test_a_released_store_opens_whole(stored, a_minute_later, running):
    gateway, keys = gateway_on(stored, running), stored.keys
    http, client = gateway.http, bearer(keys["client"])
    statuses = {role: http.get("/admin/usage", headers=bearer(key)).status_code for role, key in keys.items()}
    assert statuses == {"admin": 200, "client": 403, "revoked": 401}
    assert [row["cordoned"] for row in http.get("/admin/replicas").json()["replicas"]] == [False, True, False]

    assert len(gateway.rows(1, tenant="ops")) == 1, "the spilled row is loaded"
    for path, text in stored.reports.items():
        now = http.get(f"/admin/{path}{'&' if '?' in path else '?'}tenant=shop").text
        if path.startswith("transcript"):
            assert now == text and stored.history[-1]["content"] in now
        else:
            assert holds(
                json.loads(now), json.loads(text) | {"scope": {}} if "scope" in text else json.loads(text)
            )

    old = http.get("/admin/usage?tenant=shop&by=key").json()
    assert [(row["key"], row["gpu_s"], row["cost"]) for row in old["groups"]] == [(None, None, None)]
    assert old["total"]["gpu_s_per_turn"] is None and "unknown" in usage_text(old)
    assert gateway.rows(tenant="ops")[0].gpu_s is None

    for response in stored.responses:
        assert http.get(f"/v1/responses/{response['id']}", headers=client).json() == response
    body = {"model": MODEL, "input": "Again?", "previous_response_id": stored.responses[-1]["id"]}
    http.post("/v1/responses", json=body, headers=client).raise_for_status()
    said = [
        each["content"] for each in stored.replicas[0].received[-1].body["messages"] if each["role"] == "user"
    ]
    assert said == ["My name is Ada.", "What is it?", "Again?"]

    row = gateway.row_of(take_turn(http, keys["client"], stored.history))
    before = json.loads(stored.reports["explain?conversation=kept"])["conversations"][0]
    assert (row.conversation, row.turn, row.cause) == (before["conversation"], 18, None)
    [call] = stored.replicas[1].received
    assert "Summary 1 ends." in json.dumps(call.body["messages"]) and "Question 2:" not in str(call.body)
    # All but the closing note, which had the time.
    assert call.cached_tokens > before["calls"][-1]["input_tokens"] - 100
    assert stored.history[-1]["content"] in http.get("/admin/transcript?conversation=kept").text


def test_a_migrated_store_has_exactly_the_tables_that_a_new_one_has(stored):
    def differ(_context, _found, _wanted, found_type, wanted_type):
        return found_type.python_type is not wanted_type.python_type

    database = open_store(stored.folder, None, stored.database_url).database
    with database.connect() as connection:
        context = MigrationContext.configure(connection, opts={"compare_type": differ})
        assert compare_metadata(context, [metadata, VERSIONS]) == []
        # Alembic does not compare primary keys.
        for name, table in metadata.tables.items():
            key = sqlalchemy.inspect(connection).get_pk_constraint(name)["constrained_columns"]
            assert key == table.primary_key.columns.keys() != []
    database.dispose()


def test_commands_read_a_released_store_that_no_new_gateway_has_opened(stored, monkeypatch):
    if stored.database_url:
        monkeypatch.setenv("WARMLINE_DATABASE_URL", stored.database_url)
    result = CliRunner().invoke(app, ["usage", "--json", "--data-dir", str(stored.folder / "data")])
    before = json.loads(stored.reports["usage"])
    assert holds(json.loads(result.stdout), before)
    result = CliRunner().invoke(app, ["usage", "--csv", "--data-dir", str(stored.folder / "data")])
    columns = list(before["groups"][0])
    assert next(csv.reader(result.stdout.splitlines()))[: len(columns)] == columns


def test_a_backup_of_a_released_store_restores_its_keys_and_its_spilled_row(tmp_path):
    keys, file, restored = (
        release.unpack(1, tmp_path, None)["keys"],
        tmp_path / "b.tar",
        tmp_path / "restored",
    )
    result = CliRunner().invoke(app, ["backup", str(file), "--data-dir", str(tmp_path / "data")])
    assert f"Stored keys: {len(keys)}." in result.stdout
    with tarfile.open(file) as archive:
        archive.extractall(restored, filter="data")
    files = [
        {path.relative_to(folder): path.read_bytes() for path in (folder / "secret", *folder.glob("spill/*"))}
        for folder in (tmp_path / "data", restored)
    ]
    assert files[0] == files[1] and len(files[0]) > 1


def test_a_stored_value_of_another_version_costs_a_miss_and_fails_no_call(stored, a_minute_later, running):
    gateway = gateway_on(stored, running)
    with gateway.app.ledger.database.begin() as connection:
        for row in connection.execute(visits.select()).all():
            later = msgspec.msgpack.encode(msgspec.msgpack.decode(row.trace) | {"version": 2})
            connection.execute(visits.update().filter_by(id=row.id).values(trace=later))
    assert gateway.row_of(take_turn(gateway.http, stored.keys["client"], stored.history)).cause == "cold"


def test_a_released_gateway_starts_on_the_migrated_store_and_takes_turns_with_this_one(stored, running):
    checkout = stored.folder / "checkout"
    archive = subprocess.run(["git", "archive", stored.commit], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this copy of the project lacks the commit {stored.commit}")
    checkout.mkdir()
    subprocess.run(["tar", "-xC", checkout], input=archive.stdout, check=True)
    new = gateway_on(stored, running)
    old = running(release.Release(checkout, stored.folder, stored.replicas, stored.database_url).gateway())
    wait_until(lambda: len(old.get("/v1/models", headers=new.http.headers).json()["data"]) == 2)
    history, rows = [], []

    def is_stored(call):
        with new.app.ledger.database.connect() as connection:
            kept = connection.execute(visits.select().where(visits.c.answered.is_not(None))).all()
        nodes = (msgspec.msgpack.decode(row.visit, type=CallNode) for row in kept)
        return any(node.at_s >= call.at_s for node in nodes)

    for turn in range(8):
        response = take_turn(old if turn % 2 else new.http, stored.keys["client"], history)
        rows.append(new.row_of(response))
        # They know of each other's calls only through the store.
        wait_until(lambda: is_stored(rows[-1]))
    assert len({(row.conversation, row.replica) for row in rows}) == 1
    # The clock is known to be one by then.
    assert [(row.turn, row.cause) for row in rows[4:]] == [(turn, None) for turn in range(5, 9)]
