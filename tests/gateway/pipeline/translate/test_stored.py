"""Stored responses, on SQLite and on PostgreSQL."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest
import sqlalchemy
from msgspec import Raw

from gateway.config.settings import Settings
from gateway.ledger.write.deletion import Retention, forget_tenant, sweep
from gateway.ledger.write.forgotten import forget_until
from gateway.ledger.write.spill import Spill
from gateway.state import archive, responses
from gateway.store.configured import open_configured_store
from gateway.store.ledger_tables import DAY_S
from tests.support.dialects import Responses, bulky_input, call
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, prose, system, user

KEYS = {name: f"{name}-0123456789abcdef" for name in "ab"}
KEYED = {"keys": ",".join(f"{name}:{key}:admin" for name, key in KEYS.items())}
A, B = ({"x-api-key": key} for key in KEYS.values())


def code(response):
    return response.status_code, response.json().get("error", {}).get("code")


def text_of(response):
    return response["output"][-1]["content"][0]["text"]


def stored(database):
    with database.connect() as connection:
        columns = (responses.responses.c.body, responses.parts.c.content)
        return b"".join(
            value for column in columns for value in connection.scalars(sqlalchemy.select(column))
        )


def test_a_chain_branches_across_gateways_and_belongs_to_its_tenant(start, running, tmp_path, database_url):
    settings = KEYED | {"database_url": database_url, "secret": "s" * 32}
    one, engine = start(settings=settings)
    other = running(RunningGateway([engine.url], tmp_path / "data", **settings)).wait_for_replicas()
    here, there, stranger = Responses(one, A), Responses(other, A), Responses(other, B)

    body = here.defaults | {"input": [system("kept"), user("q")], "instructions": "old", "stream": True}
    with one.http.stream("POST", here.path, json=body, headers=A) as stream:
        line = next(
            line for line in stream.iter_lines() if line.startswith("data") and "response.completed" in line
        )
        first = json.loads(line.removeprefix("data: "))["response"]
        assert there.get(first["id"]).json() == first
    for api, question in ((there, "left"), (here, "right")):
        last = api.create(previous_response_id=first["id"], input=question, instructions="new")
        sent = [system("new"), system("kept"), user("q"), assistant(text_of(first)), user(question)]
        assert engine.received[-1].body["messages"] == sent

    assert code(stranger.post(previous_response_id=first["id"])) == (400, "previous_response_not_found")
    assert code(stranger.post(input=[{"id": first["output"][0]["id"]}])) == (400, "item_not_found")
    for response in (
        stranger.get(first["id"]),
        stranger.get(first["id"], "/input_items"),
        stranger.delete(first["id"]),
    ):
        assert code(response) == (404, "response_not_found")
    assert code(here.get("resp_%00")) == (404, "response_not_found")

    assert there.delete(first["id"]).json()["deleted"]
    assert code(here.get(first["id"])) == code(here.delete(first["id"])) == (404, "response_not_found")
    assert code(here.post(previous_response_id=first["id"])) == (400, "previous_response_not_found")
    here.create(previous_response_id=last["id"])
    assert engine.received[-1].body["messages"][:4] == sent[1:]

    kept = stranger.create(input="theirs")
    forget_tenant(one.app.ledger.database, tmp_path / "data", "a")
    assert code(here.get(last["id"])) == (404, "response_not_found") and stranger.get(kept["id"]).is_success
    assert code(here.post(previous_response_id=last["id"])) == (400, "previous_response_not_found")
    assert b"right" not in stored(one.app.ledger.database)


def test_input_items_are_paged_and_can_be_referred_to(gateway, engine, sdk):
    api, client = Responses(gateway), sdk(gateway)
    engine.reply = {"reasoning": "Hm.", "content": "Wait.", "tool_calls": [call("read", "{}")]}
    same = [user("q") | {"id": "same"}, assistant("a") | {"id": "same"}, user("r")]
    first = api.create(input=[system("s"), *same])
    result = {"type": "function_call_output", "call_id": "c1", "output": "x"}
    second = api.create(previous_response_id=first["id"], input=[result])
    page = openai.types.responses.ResponseItemList.model_validate(
        api.get(second["id"], "/input_items").json()
    )
    listed = list(client.responses.input_items.list(second["id"], limit=3, order="asc"))
    assert [item.id for item in listed] == [item.id for item in reversed(page.data)]
    kinds = [getattr(item, "role", item.type) for item in listed]
    assert kinds == [
        "system",
        "user",
        "assistant",
        "user",
        "reasoning",
        "assistant",
        "function_call",
        result["type"],
    ]
    for bad in ({"limit": "0"}, {"order": "up"}, {"after": "none"}):
        assert api.get(second["id"], "/input_items", **bad).json()["error"]["param"] in bad

    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    api.create(input=[system("s"), *same, *references, result])
    assert engine.received[-1].body == engine.received[-2].body


def test_nothing_is_stored_when_the_client_or_the_operator_says_so(start, gateway, engine):
    unstored = Responses(gateway).create(input="Forget this.", store=False)
    assert code(Responses(gateway).get(unstored["id"])) == (404, "response_not_found")
    assert b"Forget this." not in stored(gateway.app.ledger.database)

    api = Responses(start(settings={"response_days": 0})[0])
    first = api.create()
    assert first["store"] is False and not stored(api.gateway.app.ledger.database)
    needy = [api.post(store=True), api.post(previous_response_id=first["id"]), api.get(first["id"])]
    for response in needy:
        assert code(response) == (400, "responses_not_stored") and "response_days" in response.text


def test_a_response_that_was_not_stored_is_never_complete(start, postgres):
    gateway, engine = start(settings={"database_url": postgres.new_database()})
    api, engine.reply = Responses(gateway), lambda _: postgres.stop() or "One two."
    for _ in range(2):
        assert code(api.post()) == (503, "store_unavailable")
    assert len(engine.received) == 1, "a call that cannot be stored from the start reaches no engine"
    postgres.start()
    events = api.stream()
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert "".join(event.get("delta", "") for event in events) == "One two."
    assert api.create(store=False)["status"] == "completed"
    engine.reply = None
    postgres.start()
    assert api.get(api.create()["id"]).is_success


def test_stored_items_count_against_the_limit_on_a_body(start):
    gateway, _ = start(settings={"max_body_mb": 1}, reply="a" * 2000)
    api = Responses(gateway)
    reference = {"id": api.create()["output"][0]["id"]}
    assert code(api.post(input=[reference] * 1000)) == (413, "request_too_large")


@pytest.mark.parametrize("habit", ["chains", "resends", "resends under a clock"])
def test_space_is_linear_and_a_call_takes_the_same_statements(gateway, engine, habit):
    api, database, items, previous = Responses(gateway), gateway.app.ledger.database, [], None
    tools = [{"type": "function", "name": "read", "description": prose(3000)}]
    statements, sizes, counts = [], [len(stored(database))], []

    def note(_connection, _cursor, statement, *_):
        statements.extend([statement] if "response_parts" in statement else [])

    sqlalchemy.event.listen(database, "before_cursor_execute", note)
    for turn in range(16):
        statements.clear()
        items.append(user(f"{habit}: {prose(600, turn)}"))
        clock = [system(f"It is 08:{turn:02}.")] if "clock" in habit else []
        response = api.create(input=clock + items, tools=tools, previous_response_id=previous)
        items, previous = ([], response["id"]) if habit == "chains" else (items + response["output"], None)
        counts.append(len(statements))
        sizes.append(len(stored(database)))
    sqlalchemy.event.remove(database, "before_cursor_execute", note)
    assert sizes[-1] - sizes[-2] == pytest.approx(sizes[2] - sizes[1], rel=0.05)
    assert "clock" in habit or sizes[-1] - sizes[-2] < 2000
    assert 0 < counts[-1] == counts[1]


class Shelf:
    """The store alone, under a clock that the test moves."""

    def __init__(self, database, folder):
        self.database, self.folder, self.now_s = database, folder, time.time()
        self.store = responses.ResponseStore(database)

    def save(self, number, *texts):
        items = [Raw(json.dumps(text).encode()) for text in texts]
        new = responses.StoredResponse(f"resp_{number:024}", b"{}", b"head", items, self.now_s)
        self.store.save("a", [new], self.now_s + 30 * DAY_S)

    def items(self, number):
        [found] = self.store.load("a", [f"resp_{number:024}"])
        return found and [json.loads(bytes(item)) for item in found.items]

    def delete(self, number):
        return self.store.delete("a", f"resp_{number:024}")

    def wait(self, days, swept=True):
        self.now_s += days * DAY_S
        if swept:
            list(sweep(self.database, Spill(self.folder), Retention(90, 30), self.now_s))


@pytest.fixture
def shelf(tmp_path, database_url, monkeypatch):
    store = open_configured_store(Settings(data_dir=tmp_path, database_url=database_url))
    shelf = Shelf(store.database, tmp_path)
    monkeypatch.setattr(responses, "time", SimpleNamespace(time=lambda: shelf.now_s))
    yield shelf
    store.database.dispose()


def test_a_live_chain_outlasts_its_first_responses(shelf):
    shelf.save(1, "one")
    shelf.save(2, "one", "dead end")
    shelf.wait(days=20)
    shelf.save(3, "one", "two")
    shelf.wait(days=20, swept=False)
    assert shelf.items(1) is None
    shelf.wait(days=0)
    assert shelf.items(3) == ["one", "two"] and b"dead end" not in stored(shelf.database)
    shelf.wait(days=12)
    assert not stored(shelf.database)


def test_a_history_that_expired_or_was_forgotten_in_part_is_stored_again(shelf):
    shelf.save(1, "one")
    shelf.wait(days=40, swept=False)
    shelf.save(2, "one", "two")
    shelf.wait(days=0)
    shelf.save(3, "one", "two", "three")
    forget_until(shelf.database, "a", shelf.now_s - 1)
    with shelf.database.begin() as connection:
        connection.execute(responses.parts.delete().where(responses.parts.c.content == b'["one","two"]'))
    assert shelf.items(3) is None
    shelf.save(4, "one", "two", "three", "four")
    assert shelf.items(4) == ["one", "two", "three", "four"]


def test_deleting_frees_what_no_other_response_needs(shelf):
    for number, texts in enumerate([["one"], ["one", "left"], ["one", "right"], ["one", "right"]]):
        shelf.save(number, *texts)
    assert shelf.delete(0) and shelf.delete(1) and shelf.delete(2)
    assert shelf.items(3) == ["one", "right"] and b"left" not in stored(shelf.database)
    assert shelf.delete(3) and not stored(shelf.database)


def test_saves_and_deletes_at_once_break_no_chain(shelf):
    def work(worker):
        for number in range(worker * 100, worker * 100 + 8):
            texts = [f"turn {turn}" for turn in range(1 + number % 4)]
            shelf.save(number, *texts)
            assert shelf.items(number) == texts and shelf.delete(number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert not stored(shelf.database)


def test_what_a_gateway_remembers_of_a_chain_is_always_what_is_stored(shelf):
    rng, texts, stores = random.Random(0), {}, [responses.ResponseStore(shelf.database) for _ in range(2)]
    for number in range(60):
        shelf.store = rng.choice(stores)
        earlier = texts[rng.choice(list(texts)[-3:])] if texts else []
        texts[number] = earlier + rng.choices("ab", k=rng.choice([0, 1, 2, 15])) or ["a"]
        shelf.save(number, *texts[number])
        if rng.random() < 0.2:
            gone = rng.choice(list(texts))
            assert shelf.items(gone) and shelf.delete(gone)
            del texts[gone]
        shelf.store = rng.choice(stores)
        asked = rng.randint(0, number)
        assert shelf.items(asked) == texts.get(asked)
    shelf.store = responses.ResponseStore(shelf.database)
    assert shelf.items(max(texts)) == texts[max(texts)] and len(texts[max(texts)]) > 64
    with shelf.database.connect() as connection:
        contents = connection.scalars(sqlalchemy.select(responses.parts.c.content)).all()
    assert max(content.count(b",") for content in contents) < 15, "no history was stored twice"


def test_a_batch_stores_all_but_the_calls_that_began_before_a_forget(shelf):
    forget_until(shelf.database, "a", 100)
    batch = [
        responses.StoredResponse(f"resp_{n:024}", b"{}", b"head", [Raw(b"%d" % item)], began_s)
        for n, (item, began_s) in enumerate([(1, 101), (2, 99), (1, 101), (3, 101)])
    ]
    assert shelf.store.save("a", batch, shelf.now_s + DAY_S) == [True, False, True, True]
    assert [shelf.items(n) for n in range(4)] == [[1], None, [1], [3]]


def test_room_is_checked_again_when_a_credit_is_used_up(start, monkeypatch):
    monkeypatch.setattr(archive, "CREDIT_S", 3600)
    monkeypatch.setattr(archive, "CREDIT_BYTES", 25_000)
    checks = []
    monkeypatch.setattr(archive, "stored_bytes", lambda *_: checks.append(None) or 0)
    api, counts = Responses(start()[0]), []
    for _ in range(5):
        api.create(input=bulky_input(10_000))
        counts.append(len(checks))
    assert counts == [1, 1, 1, 2, 2]
