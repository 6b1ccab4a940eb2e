"""New conversations that share most of a head: the gateway moves what differs, or says what it cost."""

from tests.fakes.template import MODEL, text_of
from tests.support.messages import assistant, prose, system, user
from tests.support.talk import TOOLS, Talk, miss_in


def rules(app):
    return "\n".join(prose(200, f"{app} {n}") for n in range(12))


def cached_share(call):
    return call.cached_tokens / call.prompt_tokens


def request_id(number):
    return f"{number * 2654435761 % 16**8:08x}"


def test_an_id_above_a_shared_prompt_is_explained_and_then_moved_within_its_role(start):
    gateway, engine = start()
    apps = {
        "system": lambda text: ([system(text), user("Hi")], {}),
        "tools": lambda text: ([system(text), user("Hi")], {"tools": TOOLS}),
        "user alone": lambda text: ([user(f"{text}\nHi")], {}),
    }
    for app, build in apps.items():
        rows, headers = [], {"x-warmline-policy": "eager" if app == "user alone" else "default"}
        for number in range(5):
            messages, fields = build(f"Request {request_id(number)}.\n{rules(app)}")
            rows.append(gateway.row_of(gateway.chat(messages, headers, **fields)))
            sent = engine.received[-1].body["messages"]
            holders = [m["role"] for m in sent if f"Request {request_id(number)}." in text_of(m)]
            assert holders == [messages[0]["role"]], app
        assert (rows[1].cause, rows[1].place, rows[1].character) == ("head_differs", "messages[0]", 8), app
        assert 0.8 < rows[1].lost_tokens / rows[1].input_tokens < 1 and rows[1].lost_s > 0, app
        assert (rows[-1].cause, rows[-1].edits) == ("cold", "values_moved=1"), app
        assert cached_share(engine.received[-1]) > 0.9, app

        # The conversation goes on from the prompt that it began with.
        first = engine.received[-1]
        assert not miss_in(gateway.chat([*messages, assistant("Yes."), user("And?")], headers, **fields))
        assert engine.received[-1].prompt_ids[: first.prompt_tokens] == first.prompt_ids, app
    assert "head_differs" in gateway.http.get("/admin/misses").text


def test_a_moved_value_that_then_changes_is_an_edit_at_its_own_place(start):
    gateway, engine = start()
    for number in range(4):
        talk = Talk(gateway, f"Account {request_id(number)}.\n{rules('bank')}", str(number)).after(1)
    talk.messages[0] = system(f"Account 0f0f0f0f.\n{rules('bank')}")
    miss = miss_in(talk.ask())
    assert (miss["cause"], miss["place"], miss["character"]) == ("system_changed", "messages[0]", 8)
    assert "Account 0f0f0f0f." in engine.received[-1].body["messages"][0]["content"]


def test_what_cannot_be_moved_is_named_in_the_clients_terms_and_the_rest_is_no_miss(start):
    gateway, _ = start()

    def first_miss(heads, **fields):
        responses = [gateway.chat([system(head), user("Hi")], **fields) for head in heads]
        assert {response.headers["x-warmline-edits"] for response in responses} == {"none"}
        miss = miss_in(responses[-1])
        return miss and (miss["cause"], miss["place"], miss.get("character"))

    names = ["Ada", "Grace", "Edsger", "Barbara"]
    assert first_miss([f"You help {name}.\n{rules('a')}" for name in names]) == (
        "head_differs",
        "messages[0]",
        9,
    )
    assert not first_miss([f"You help {name}.\n{rules('a')}" for name in names]), "each has been cached"
    assert not first_miss([f"{rules('b')}\nYou help {name}, number {len(name)}." for name in names])
    assert not first_miss([rules(name) for name in names])
    assert not first_miss([f"Refund up to {limit}.\n{rules('c')}" for limit in (100, 200, 500) * 4])

    for number in range(4):
        response = gateway.chat([user(f"Job {request_id(number)}\n{rules('f')}")])
    assert (miss_in(response)["cause"], response.headers["x-warmline-edits"]) == ("head_differs", "none")

    first_miss([rules("d")], tools=TOOLS)
    assert first_miss([rules("d")], tools=TOOLS[::-1])[:2] == ("head_differs", "tools[0]")
    for name in names:
        body = {"model": MODEL, "input": "Hi", "instructions": f"For {name}: {rules('e')}"}
        miss = miss_in(gateway.http.post("/v1/responses", json=body))
    assert (miss["place"], miss["character"]) == ("instructions", 4)
