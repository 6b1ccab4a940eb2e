import json
import time

import pytest
from msgspec import Raw
from sqlalchemy import func, select

from gateway.ledger.reports.explain import BadQuery, NotFound
from gateway.ledger.reports.questions import transcript
from gateway.ledger.write import ledger as module
from gateway.ledger.write.deletion import Retention, forget_tenant, sweep
from gateway.ledger.write.spill import Spill
from gateway.store import ledger_tables as tables
from gateway.store.ledger_tables import DAY_S
from tests.support.ledger import call, new_ledger, rows_by_table, run

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [{"type": "function", "function": {"name": "look"}}]
TEXT_TABLES = [tables.transcripts, tables.transcript_steps, tables.transcript_texts]


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


def send(ledger, history, replies=(), head=(SYSTEM,), fields=None, **entry_fields):
    def raw(value):
        return Raw(value if isinstance(value, bytes) else json.dumps(value).encode())

    entry = call(**{"conversation": "c"} | entry_fields)
    ledger.record(entry)
    fields = {name: raw(value) for name, value in (fields or {}).items()}
    ledger.transcribe(
        entry, [*map(raw, head)], fields, [*map(raw, history)], [bytes(raw(r)) for r in replies]
    )


def lines(ledger, conversation="c", **more):
    assert ledger.flush()
    return list(transcript(ledger.database, {"conversation": conversation} | more))


def branches(ledger, *arguments, **more):
    return [json.loads(line)["messages"] for line in lines(ledger, *arguments, **more)]


def test_a_conversation_is_one_line_however_its_replies_come_back(ledger):
    echo = {"refusal": None, "content": "A1", "role": "assistant"}
    send(ledger, [user("Q1")], [reply("A1")], fields={"tools": TOOLS, "max_tokens": 9})
    send(ledger, [user("Q1"), echo, user("Q2")], [], fields={"tools": TOOLS, "max_tokens": 8}, outcome="503")
    send(ledger, [user("Q1"), echo, user("Q2")], [reply("A2")], fields={"tools": TOOLS, "max_tokens": 7})
    messages = [SYSTEM, user("Q1"), echo, user("Q2"), reply("A2")]
    [line] = map(json.loads, lines(ledger))
    assert line == {"tools": TOOLS, "max_tokens": 7, "warmline_conversation": "c", "messages": messages}


def test_each_branch_and_each_head_has_a_line(ledger):
    start, other = [user("Q1"), reply("A1")], SYSTEM | {"content": "Be kind."}
    send(ledger, start[:1], [reply("A1"), reply("a choice not taken")])
    send(ledger, [*start, user("Q2")], [reply("A2")])
    send(ledger, [*start, user("Q2")], [reply("regenerated")])
    send(ledger, [*start, user("edited, and not answered")])
    send(ledger, [*start, user("Q3")], [reply("A3")], head=[other])
    send(ledger, [*start, user("Q2")], [reply("A2")], fields={"tools": TOOLS})
    assert branches(ledger) == [
        [SYSTEM, user("Q1"), reply("a choice not taken")],
        [SYSTEM, *start, user("Q2"), reply("A2")],
        [SYSTEM, *start, user("Q2"), reply("regenerated")],
        [SYSTEM, *start, user("edited, and not answered")],
        [other, *start, user("Q3"), reply("A3")],
        [SYSTEM, *start, user("Q2"), reply("A2")],
    ]


def test_bytes_are_kept_and_a_line_is_one_line_that_no_terminal_obeys(ledger):
    message = '{"role" : "user",\r\n "content":"\\u00e9 é \\u0000 \x9b \u2028", "n": 1.50}'.encode()
    send(ledger, [message], head=[])
    [line] = lines(ledger)
    assert json.loads(line)["messages"] == [json.loads(message)]
    assert '{"role" : "user", "content":"\\u00e9 é \\u0000 \\u009b \\u2028", "n": 1.50}' in line.decode()
    with ledger.database.connect() as connection:
        assert connection.scalars(select(tables.transcript_texts.c.body)).all() == [message]


@pytest.mark.parametrize("client", ["appends", "has a clock", "slides a window"])
def test_space_is_linear_in_the_conversations_length(tmp_path, client):
    def stored_bytes(count):
        history = []
        with run(new_ledger(tmp_path / str(count), transcripts=True)) as ledger:
            for number in range(count):
                head = [SYSTEM | {"content": f"It is {number}."}] if client == "has a clock" else [SYSTEM]
                history += [user(f"Q{number}"), reply("ok")]
                sent = history[-count // 2 : -1] if client == "slides a window" else history[:-1]
                send(ledger, sent, [reply("ok")], head)
            assert branches(ledger)[-1] == [*head, *sent, reply("ok")]
            columns = (
                tables.transcripts.c.latest,
                tables.transcript_steps.c.change,
                tables.transcript_texts.c.body,
            )
            with ledger.database.connect() as connection:
                return sum(connection.scalar(select(func.sum(func.length(column)))) for column in columns)

    assert stored_bytes(160) < 4.5 * stored_bytes(40)


def test_an_outage_spills_each_text_once_and_a_restart_stores_it_once(tmp_path, postgres):
    url, history = postgres.new_database(), []
    with run(new_ledger(tmp_path, url, transcripts=True)) as ledger:
        postgres.stop()
        for number in range(20):
            history.append(user(f"{number} " + "x" * 10_000))
            send(ledger, history)
    assert 200_000 < sum(path.stat().st_size for path in tmp_path.glob("spill/*")) < 250_000
    postgres.start()
    with run(new_ledger(tmp_path, url, transcripts=True)) as ledger:
        assert branches(ledger) == [[SYSTEM, *history]]
        send(ledger, history, [reply("A")])
        assert branches(ledger) == [[SYSTEM, *history, reply("A")]]
        assert rows_by_table(ledger, TEXT_TABLES)["transcript_texts"] == 22


def test_a_live_conversation_keeps_its_start_and_an_idle_one_goes(ledger, tmp_path):
    now_s = time.time()
    send(ledger, [user("idle")], conversation="idle", at_s=now_s - 20 * DAY_S)
    send(ledger, [user("start")], [reply("A1")], at_s=now_s - 20 * DAY_S)
    send(ledger, [user("a window without the start")], head=[], at_s=now_s)
    assert ledger.flush()
    list(sweep(ledger.database, Spill(tmp_path), Retention(90, 30), now_s + 29.9 * DAY_S))
    assert branches(ledger) == [[SYSTEM, user("start"), reply("A1")], [user("a window without the start")]]
    with pytest.raises(NotFound, match="no transcript"):
        branches(ledger, "idle")
    assert list(rows_by_table(ledger, TEXT_TABLES).values()) == [1, 2, 4]
    list(sweep(ledger.database, Spill(tmp_path), Retention(90, 30), now_s + 30.1 * DAY_S))
    assert list(rows_by_table(ledger, TEXT_TABLES).values()) == [0, 0, 0]


def test_a_transcript_can_outlive_the_ledgers_rows(ledger, tmp_path):
    send(ledger, [user("Q")], at_s=time.time() - 5 * DAY_S)
    assert ledger.flush()
    list(sweep(ledger.database, Spill(tmp_path), Retention(1, 30), time.time()))
    assert branches(ledger) == [[SYSTEM, user("Q")]]


def test_tenants_share_no_text_and_a_forgotten_one_starts_afresh(ledger, tmp_path):
    for tenant in "ab":
        send(ledger, [user(tenant)], tenant=tenant, name="n")
    with pytest.raises(BadQuery, match="give the tenant"):
        branches(ledger, "n")
    forget_tenant(ledger.database, tmp_path, "a")
    assert branches(ledger, "n") == [[SYSTEM, user("b")]]
    send(ledger, [user("again")], name="n")
    assert branches(ledger, "n", tenant="a") == [[SYSTEM, user("again")]]


def test_text_that_found_no_room_comes_with_the_next_call(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "MAX_QUEUED_TEXT_BYTES", 10)
    ledger = new_ledger(tmp_path, transcripts=True)
    history = [user("Q1"), user("Q2"), user("Q3")]
    send(ledger, history[:1])
    send(ledger, history[:2])
    assert ledger.dropped_rows == 1
    with run(ledger):
        assert ledger.flush()
        send(ledger, history)
        assert branches(ledger) == [[SYSTEM, *history]]


def test_with_transcripts_off_no_file_holds_text(tmp_path):
    with run(new_ledger(tmp_path)) as ledger:
        send(ledger, [user("private words")], [reply("private words")])
        with pytest.raises(NotFound, match="`transcripts` is on"):
            branches(ledger)
    assert not any(b"private" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
