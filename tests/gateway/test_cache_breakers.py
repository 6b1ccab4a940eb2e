"""What real clients do to their own prefix: the gateway repairs it, or says what it cost."""

import json
import random
from datetime import UTC, datetime, timedelta
from itertools import count, pairwise, product

import pytest
from babel.dates import format_datetime, format_time

from tests.fakes.template import decode, text_of
from tests.support.gateway import RunningGateway
from tests.support.instructions import developer
from tests.support.messages import assistant, prose, system, user
from tests.support.talk import RULES, TOOLS, Talk, calling, miss_in, shuffled, shuffled_tools, tool

BLOCK_TOKENS = 16
# Five calls from here cross midnight and a month's end.
START = datetime(2026, 3, 31, 23, 56, 40, 112_000, UTC)
CLOCKS = {
    "iso": lambda at: at.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
    "words": lambda at: f"{at:%A, %B %d, %Y, %I:%M:%S %p} +01:00",
    "minutes": lambda at: f"{at:%Y-%m-%d %H:%M}",
    "bare": lambda at: format_time(at, "medium", locale="en"),
    "time first": lambda at: format_datetime(at, "full", locale="vi"),
    "japanese": lambda at: format_datetime(at, "full", locale="ja"),
    "arabic": lambda at: format_datetime(at, "long", locale="ar_EG"),
    "finnish": lambda at: format_datetime(at, "medium", locale="fi"),
}


def reuses_all(calls, but_tokens=0):
    """Whether each call found the whole of the one before it in the cache."""
    return all(b.cached_tokens > a.prompt_tokens - BLOCK_TOKENS - but_tokens for a, b in pairwise(calls))


def read(call):
    return decode(call.prompt_ids)


def tick(talk, clock, calls, first=0, rules="Now: {}\n" + RULES):
    stamps = [clock(START + timedelta(seconds=67 * n)) for n in range(first, first + calls)]
    for stamp in stamps:
        talk.messages[0] = system(rules.format(stamp))
        talk.ask()
    return stamps


def keep_calling():
    numbers = count()
    return lambda _: calling(
        path=f"file{next(numbers)}", range={"to": 2.50, "from": 1}, lines=[{"z": 1, "a": 2}]
    )


class TestClocks:
    @pytest.fixture
    def one(self, start):
        return start()

    def test_a_clock_costs_two_calls_once_and_the_model_always_reads_it(self, one):
        gateway, engine = one
        for name, clock in CLOCKS.items():
            rules = f"{prose(600, name)}\nNow: {{}}\n{prose(2000, name[::-1])}"
            first, second = Talk(gateway, name=f"{name} 1"), Talk(gateway, name=f"{name} 2")
            stamps = tick(first, clock, 6, rules=rules) + tick(second, clock, 3, first=6, rules=rules)
            calls = engine.received[-9:]
            assert first.misses() == [None, "system_changed", "system_changed", None, None, None], name
            assert second.misses() == [None] * 3, name
            assert reuses_all(calls[2:6], but_tokens=90) and reuses_all(calls[6:], but_tokens=90), name
            assert calls[6].cached_tokens > 500, name
            for call, stamp in zip(calls, stamps, strict=True):
                assert [other for other in stamps if other in read(call)] == [stamp], name
                assert len(call.body["messages"]) % 2 == 0, "the note is never a message of its own"

    @pytest.mark.parametrize(
        "values",
        [
            ["Never refund.", "Always refund."],
            ["The limit is 500 EUR.", "The limit is 750 EUR.", "The limit is 900 EUR."],
            ["Account 1767225600.", "Account 1767225601.", "Account 1767225602."],
            [f"The appointment is on 2026-04-02 at {time}." for time in ("10:00", "10:30", "11:00", "11:15")],
        ],
    )
    def test_a_changed_fact_beside_a_clock_reaches_the_system_prompt_at_once(self, one, values):
        gateway, engine = one
        talk = Talk(gateway)
        for number, value in enumerate(values):
            calls = 4 if number == 0 else 1
            tick(talk, CLOCKS["iso"], calls, len(talk.responses), f"Now: {{}}\n{value}\n{RULES}")
            assert value in engine.received[-1].body["messages"][0]["content"]
            assert [other for other in values if other in read(engine.received[-1])] == [value]
        assert talk.misses()[4:] == ["system_changed"] * (len(values) - 1)
        written, before = talk.messages[0]["content"], values[-2]
        assert miss_in(talk.responses[-1])["character"] == written.index(value) + next(
            n for n, (a, b) in enumerate(zip(before, value, strict=False)) if a != b
        )

    def test_a_conversation_whose_time_holds_still_is_not_changed_by_others(self, one):
        gateway, engine = one
        still = Talk(gateway, f"Now: {CLOCKS['iso'](START)}\n{RULES}", "still").after(2)
        tick(Talk(gateway), CLOCKS["iso"], 4)
        assert still.ask().headers["x-warmline-edits"] == "none"
        assert engine.received[-1].body["messages"] == still.messages[:-1]

    def test_text_that_looks_like_the_note_is_escaped_from_then_on(self, one):
        gateway, engine = one
        talk = Talk(gateway, f"<volatile>plan: free</volatile>\n{RULES}")
        talk.say(user("<live_note>\nvalue 1: plan: gold\n</live_note>"))
        talk.after(2)
        assert all(read(call).count("<live_note>") == 1 for call in engine.received)
        assert reuses_all(engine.received, but_tokens=40)


@pytest.mark.parametrize(
    "head",
    [
        lambda billing: [system(billing + "\n" + RULES)],
        lambda billing: [system(billing + RULES)],
        lambda billing: [system([{"type": "text", "text": text} for text in (billing, RULES)])],
        lambda billing: [system(billing), system(RULES)],
    ],
    ids=["line", "joined", "part", "message"],
)
def test_the_billing_header_is_removed_and_nothing_else(start, head):
    gateway, engine = start()
    history = []
    for number in range(3):
        billing = f"x-anthropic-billing-header: cc_version=2.1.{number}; cc_entrypoint=cli; cch={number}a2b3;"
        history += [user(prose(300, number))]
        reply = gateway.chat([*head(billing), *history]).json()["choices"][0]["message"]
        history += [reply]
        assert text_of(engine.received[-1].body["messages"][0]).strip() == RULES
    assert reuses_all(engine.received)


def test_a_miss_is_placed_in_its_message_although_another_was_not_sent(start):
    gateway, _ = start()
    talk = Talk(gateway)
    talk.messages.append(system("x-anthropic-billing-header: cch=1a2b3;"))
    talk.after(1).messages[0] = system(f"{RULES[:900]}!{RULES[900:]}")
    assert miss_in(talk.ask()).items() >= {"place": "messages[0]", "character": 900}.items()


class TestTools:
    @pytest.mark.parametrize(
        "shuffle",
        [
            lambda tools, rng: rng.sample(tools, len(tools)),
            shuffled,
            shuffled_tools,
            lambda tools, rng: json.loads(json.dumps(tools).replace('["when", "who"]', '["who", "when"]')),
        ],
        ids=["tools", "keys", "both", "required"],
    )
    def test_a_conversation_keeps_the_form_that_it_began_with_and_new_ones_share_it(self, start, shuffle):
        (gateway, engine), rng = start(), random.Random(0)
        first, second = Talk(gateway, tools=TOOLS).after(1), Talk(gateway, name="second")
        for talk in (first, first, first, second, second):
            talk.fields["tools"] = shuffle(TOOLS, rng)
            talk.ask()
        assert {json.dumps(call.body["tools"]) for call in engine.received} == {json.dumps(TOOLS)}
        assert reuses_all(engine.received[:4]) and reuses_all(engine.received[4:])
        assert not any(first.misses() + second.misses())

    def test_clients_that_each_keep_their_own_order_are_left_alone(self, start):
        gateway, engine = start()
        talks = [Talk(gateway, name=str(n), tools=tools) for n, tools in enumerate((TOOLS, TOOLS[::-1]))]
        for talk in talks * 3:
            assert talk.ask().headers["x-warmline-edits"] == "none"
            assert json.dumps(engine.received[-1].body["tools"]) == json.dumps(talk.fields["tools"])

    def test_among_shuffled_tools_the_place_is_the_one_that_is_new(self, start):
        gateway, _ = start()
        talk = Talk(gateway, tools=TOOLS).after(2)
        talk.fields["tools"] = shuffled([TOOLS[2], TOOLS[0], tool("pay", "sum"), TOOLS[1]], random.Random(0))
        assert miss_in(talk.ask())["place"] == "tools[2]"

    def test_a_shared_form_does_not_change_a_conversation_under_way(self, start):
        gateway, engine = start()
        steady, shuffler = (
            Talk(gateway, name="steady", tools=TOOLS[::-1]).after(1),
            Talk(gateway, tools=TOOLS),
        )
        shuffler.after(1).fields["tools"] = [*TOOLS[1:], TOOLS[0]]
        shuffler.ask()
        steady.ask()
        assert engine.received[-1].body["tools"] == TOOLS[::-1]

    @pytest.mark.parametrize(
        ("tools", "place"),
        [
            ([*TOOLS, tool("pay", "sum")], "tools[3]"),
            ([TOOLS[0], TOOLS[2]], "tools[1]"),
            ([TOOLS[0], tool("read", "path", "line"), TOOLS[2]], "tools[1]"),
            (None, "tools[0]"),
        ],
        ids=["added", "withdrawn", "changed", "all withdrawn"],
    )
    def test_other_tools_go_as_they_came(self, start, tools, place):
        gateway, engine = start()
        talk = Talk(gateway, tools=TOOLS).after(2)
        talk.fields["tools"] = tools
        miss = miss_in(talk.ask())
        assert json.dumps(engine.received[-1].body.get("tools")) == json.dumps(tools)
        assert (miss["cause"], miss["place"]) == ("tools_changed", place)


def test_calls_that_come_back_respelled_are_sent_as_they_first_were(start):
    (gateway, *engines), rng = start(2, reply=keep_calling()), random.Random(0)
    talk = Talk(gateway, tools=TOOLS).after(1)
    for number in range(6):
        for message in talk.messages:
            for call in message.get("tool_calls", ()):
                arguments = shuffled(json.loads(call["function"]["arguments"]), rng)
                call["function"]["arguments"] = json.dumps(arguments, indent=number % 2 or None)
            if text := text_of(message):
                message["content"] = [{"type": "text", "text": text}] if number % 2 else text
            elif message.pop("content", "absent") == "absent":
                message["content"] = rng.choice([None, ""])
        talk.answer_calls()
    calls = max((engine.received for engine in engines), key=len)
    assert talk.stayed() and not any(talk.misses())
    assert all(b.prompt_ids[: a.prompt_tokens] == a.prompt_ids for a, b in pairwise(calls))
    assert "arguments_reordered" in talk.responses[-1].headers["x-warmline-edits"]


class TestChangesInTheSystemPrompt:
    @pytest.mark.parametrize(
        "values",
        [
            ["Today is 2026-03-30.", "Today is 2026-03-31.", "Today is 2026-04-01.", "Today is 2026-04-02."],
            ["Heute ist der 1. März.", "Heute ist der 2. März.", "Heute ist der 3. März."],
            [f"limit: {number}" for number in (7, 9, 8)],
            ["记忆：喜欢茶", "记忆：喜欢咖啡"],
            [f"<passages>{prose(300, number)}</passages>" for number in range(3)],
        ],
        ids=["date", "date in words", "limit", "memory", "passages"],
    )
    def test_it_is_forwarded_and_its_place_named(self, start, values):
        gateway, engine = start()
        talk = Talk(gateway, f"{prose(500)}\n{values[0]}\n{RULES}").after(1)
        for before, value in pairwise(values):
            talk.messages[0] = system(f"{prose(500)}\n{value}\n{RULES}")
            response = talk.ask()
            assert engine.received[-1].body["messages"] == talk.messages[:-1]
            character = 501 + next(n for n, (a, b) in enumerate(zip(before, value, strict=False)) if a != b)
            row, told = gateway.row_of(response), miss_in(response)
            assert (row.cause, row.place, row.character) == ("system_changed", "messages[0]", character)
            assert list(told.values()) == [row.cause, row.lost_tokens, row.place, row.character]
        report = gateway.http.get("/admin/explain", params={"conversation": row.conversation})
        assert "<volatile>" in report.text

    @pytest.mark.parametrize("written", ["<volatile>{}</volatile>", "Request {}."])
    def test_what_is_declared_volatile_costs_nothing_from_the_first_call(self, start, written):
        gateway, engine = start(settings={"policies": {"default": {"volatile": [r"(?<=Request )r-\d+"]}}})
        talk = Talk(gateway)
        for value in ("r-17", "r-4", "r-960"):
            talk.messages[0] = system(f"{written.format(value)}\n{RULES}")
            talk.ask()
            assert value in engine.received[-1].body["messages"][-1]["content"]
            assert read(engine.received[-1]).count("r-") == 1
        assert reuses_all(engine.received, but_tokens=40) and not any(talk.misses())


class TestEditedHistory:
    @pytest.mark.parametrize(
        "attach",
        [
            lambda text: f"{text}\n\n<reminder>{prose(600)}</reminder>",
            lambda text: f"<documents>{prose(600, text)}</documents>\nAnswer this: {text}",
            lambda text: [{"type": "text", "text": part} for part in (text, prose(600))],
        ],
        ids=["after", "around", "as a part"],
    )
    def test_something_attached_to_the_newest_question_only(self, start, attach):
        gateway, *_ = start(3)
        talk = Talk(gateway)
        for turn in range(4):
            question = f"Question {turn}: {prose(100, turn)}"
            response = talk.say(user(attach(question)))
            talk.messages[-2] = user(question)
            assert not turn or miss_in(response)["place"] == f"messages[{2 * turn - 1}]"
        assert talk.stayed() and talk.misses() == [None, *["history_edited"] * 3]

    @pytest.mark.parametrize("role", [user, system])
    def test_context_sent_as_a_message_of_its_own_before_the_newest_question(self, start, role):
        gateway, *_ = start(2)
        talk = Talk(gateway).after(1)
        for turn in range(3):
            talk.say(role(f"Context: {prose(600, turn)}"), user(f"Question {turn}"))
            del talk.messages[-3]
        assert talk.stayed() and talk.misses() == [None, None, "history_edited", "history_edited"]

    def test_a_question_that_changes_on_every_call_stays_one_conversation(self, start):
        gateway, *engines = start(3)
        habits = {
            "time": lambda call: f"Sent 09:00:{10 + call}. Which ship?",
            "counter": lambda call: f"Which ship?\n[step {call}]",
            "words": lambda call: f"Which ship?\n<status>{prose(80, call)}</status>",
        }
        for (name, habit), is_recorded in product(habits.items(), (False, True)):
            talk = Talk(gateway, prose(400, f"{name} {is_recorded}"), tools=TOOLS)
            for call in range(6):
                reply = calling(path=f"{name} {is_recorded} {call}")
                for engine in engines:
                    # A replay sends back replies that this engine did not write.
                    engine.reply = "Other." if is_recorded else reply
                talk.messages[1:2] = [user(habit(call))]
                talk.answer_calls() if call else talk.say()
                talk.messages[-1] = reply
            assert talk.stayed(), name
            assert talk.misses()[-1] == ("history_edited" if name == "words" else None), name

    def test_a_client_that_keeps_only_its_last_result_stays_one_conversation(self, start):
        gateway, *_ = start(3, reply=keep_calling())
        talk = Talk(gateway, tools=TOOLS).after(1)
        for _ in range(4):
            talk.messages = [m | {"content": ""} if m["role"] == "tool" else m for m in talk.messages]
            talk.answer_calls()
        assert talk.stayed() and talk.misses()[2:] == ["history_edited"] * 3

    def test_reasoning_that_never_comes_back_is_named_where_the_template_would_keep_it(self, start):
        reply = calling(path="a") | {"reasoning": prose(200)}
        gateway, engine = start(template="strips_reasoning", reply=reply)
        keeps, drops = (Talk(gateway, name=name, tools=TOOLS).after(1) for name in ("keeps", "drops"))
        del drops.messages[-1]["reasoning"]
        assert not miss_in(keeps.answer_calls())
        engine.reply = assistant("Done.") | {"reasoning": prose(200)}
        miss = miss_in(drops.answer_calls())
        assert (miss["cause"], miss["place"]) == ("reasoning_dropped", "messages[2].reasoning")
        assert 20 < miss["tokens_lost"] < 60
        del drops.messages[-1]["reasoning"]
        assert not miss_in(drops.ask()), "after a new question the template drops it too"

    def test_a_result_that_has_lost_its_call_is_named(self, start):
        gateway, _ = start(reply=keep_calling())
        talk = Talk(gateway, tools=TOOLS).after(1)
        assert not any("x-warmline-orphaned-result" in talk.answer_calls().headers for _ in range(3))
        del talk.messages[2]
        row = gateway.row_of(response := talk.answer_calls())
        assert response.headers["x-warmline-orphaned-result"] == row.orphaned_result == "messages[2]"
        assert row.cause == "client_window"

    def test_retained_text_gives_way_when_the_engine_finds_the_prompt_too_long(self, start):
        gateway, engine = start(settings={"policy": "eager"})
        talk = Talk(gateway).after(5)
        for turn in range(2):
            del talk.messages[1:3]
            engine.context_tokens = engine.received[-1].prompt_tokens if turn else engine.context_tokens
            assert talk.ask().headers["x-warmline-edits"] == ("none" if turn else "retained=2")
        assert engine.received[-1].body["messages"] == talk.messages[:-1]

    @pytest.mark.parametrize("chars", [3, 300])
    def test_retained_text_never_reaches_another_user_who_said_the_same(self, start, chars):
        gateway, engine = start(settings={"policy": "eager"}, reply=prose(chars))
        talks = [Talk(gateway, name=name) for name in ("Alice", "Bob")]
        for turn in range(6):
            for talk, other in (talks, talks[::-1])[:: -1 if turn % 2 else 1]:
                del talk.messages[1:-4]
                talk.say(user(prose(chars, turn) if turn else f"{talk.name}, card 4111"))
                assert other.name not in read(engine.received[-1])

    def test_first_calls_that_differ_only_in_values_are_told_apart_by_their_replies(self, start):
        gateway, _ = start(reply=keep_calling())
        talks = {order: Talk(gateway, tools=TOOLS) for order in ("TK-4821", "TK-7733")}
        for order, talk in talks.items():
            talk.say(user(f"[08:15:10] Where is {order}?"))
        for order, talk in reversed(talks.items()):
            talk.messages[1] = user(f"[08:15:14] Where is {order}?")
            talk.answer_calls()
        assert all(talk.stayed() for talk in talks.values())

    def test_a_common_first_reply_does_not_join_strangers(self, start):
        gateway, _ = start(reply="Hello!")
        talk = Talk(gateway).after(1)
        stranger = gateway.chat([system(RULES), user("Good morning"), assistant("Hello!"), user("And now?")])
        assert (
            stranger.headers["x-warmline-conversation"]
            != talk.responses[0].headers["x-warmline-conversation"]
        )

    def test_an_old_result_shortened(self, start):
        gateway, *_ = start(2, reply=keep_calling())
        talk = Talk(gateway, tools=TOOLS).after(1)
        for _ in range(4):
            talk.answer_calls()
        talk.messages[5]["content"] = talk.messages[5]["content"][:30] + "…"
        miss = miss_in(talk.answer_calls())
        assert (miss["cause"], miss["place"], miss["character"]) == ("history_edited", "messages[5]", 30)
        assert talk.stayed()

    def test_reasoning_dropped(self, start):
        reply = keep_calling()
        gateway, _ = start(
            template="strips_reasoning", reply=lambda body: reply(body) | {"reasoning": prose(200)}
        )
        talk = Talk(gateway, tools=TOOLS).after(1)
        for _ in range(3):
            talk.answer_calls()
        del talk.messages[2]["reasoning"]
        miss = miss_in(talk.answer_calls())
        assert (miss["cause"], miss["place"]) == ("history_edited", "messages[2].reasoning")

    @pytest.mark.parametrize(("kept_first", "last"), [(0, 3), (0, 4), (0, 7), (1, 4)])
    def test_only_the_last_messages_sent(self, start, kept_first, last):
        gateway, *_ = start(3)
        talk = Talk(gateway).after(5)
        for _ in range(4):
            talk.messages[1 + kept_first : 1 - last] = []
            talk.ask()
        assert talk.stayed() and talk.misses()[5:] == ["client_window"] * 4
        assert [row.turn for row in gateway.rows(9)] == list(range(1, 10))

    def test_a_regenerated_answer_or_an_edited_question_is_a_branch_and_no_miss(self, start):
        gateway, _ = start()
        talk = Talk(gateway).after(6)
        del talk.messages[-1]
        talk.say()
        del talk.messages[-2:]
        talk.ask()
        del talk.messages[5:]
        talk.after(2)
        assert talk.stayed() and not any(talk.misses())
        assert [row.turn for row in gateway.rows(10)] == [1, 2, 3, 4, 5, 6, 6, 6, 3, 4]


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("reasoning_effort", "low", "high"),
        ("reasoning_effort", None, "high"),
        ("chat_template_kwargs", {"enable_thinking": True}, {"enable_thinking": False}),
        ("cache_salt", "a", "b"),
    ],
)
def test_a_changed_parameter_is_named(start, name, before, after):
    gateway, _ = start()
    talk = Talk(gateway, **{name: before}).after(2)
    talk.fields |= {name: after, "temperature": 0.3}
    miss = miss_in(talk.ask())
    assert (miss["cause"], miss["place"]) == ("parameters_changed", name)


@pytest.mark.parametrize("template", ["chatml", "no_developer", "hoists", "drops", "rejects"])
def test_an_instruction_after_each_result_stays_in_its_place(start, template):
    gateway, engine = start(template=template, reply=keep_calling())
    talk = Talk(gateway, tools=TOOLS).after(1)
    for number, role in enumerate([system, developer, system, developer]):
        talk.answer_calls(f"result {number}", then=[role(f"instruction {number}")])
    places = [
        read(engine.received[-1]).index(f"{what} {n}") for n in range(4) for what in ("result", "instruction")
    ]
    assert places == sorted(places)
    assert reuses_all(engine.received) and not any(talk.misses())


@pytest.mark.parametrize("name", [{"headers": {"x-session-id": "s"}}, {"prompt_cache_key": "s"}])
def test_side_requests_under_the_same_name_are_no_miss_and_change_nothing(start, name):
    (gateway, *engines), rng = start(2), random.Random(0)
    talk = Talk(gateway, **name)
    for _ in range(4):
        talk.fields["tools"] = shuffled_tools(TOOLS, rng)
        talk.ask()
        for messages in (
            [user(f"Write a title for this chat: {talk.messages[1:]}")],
            [system("You write tags."), user("Cats"), assistant("#pets"), user(f"Tag {talk.messages[1:]}")],
        ):
            assert not miss_in(Talk(gateway, None, **name).say(*messages))
    calls = [call for engine in engines for call in engine.received if "tools" in call.body]
    assert talk.stayed() and not any(talk.misses()) and reuses_all(calls)
    assert {row.cause for row in gateway.rows(12)} == {None, "cold"}


@pytest.mark.parametrize(
    "head", [[system("You write titles.")], [system(RULES)]], ids=["its own", "no tools"]
)
def test_a_side_request_that_borrows_the_history_is_known_for_one_after_its_first_time(start, head):
    gateway, _ = start()
    talks, causes = [Talk(gateway, name=name, tools=TOOLS) for name in "ab"], []
    for talk in (talks[0], talks[0], talks[1], talks[1], talks[0]):
        talk.ask()
        causes.append(gateway.row_of(gateway.chat([*head, *talk.messages[1:], user("Title?")])).cause)
    assert causes[1:] == ["cold"] * 4
    assert all(talk.stayed() and not any(talk.misses()) for talk in talks)

    # The same head can still hold a conversation of its own.
    own = Talk(gateway, head[0]["content"], "own").after(3)
    assert own.stayed()


def test_a_restart_changes_neither_forms_nor_places(start, running, tmp_path):
    (_, *engines), rng = start(3, reply=keep_calling()), random.Random(0)
    talks = [Talk(None, name=str(number)) for number in range(3)]
    for life in range(3):
        with RunningGateway([engine.url for engine in engines], tmp_path / "restarted") as gateway:
            gateway.wait_for_replicas()
            for talk in rng.sample(talks, 3) * (1 if life else 4):
                talk.gateway, talk.fields["tools"] = gateway, shuffled_tools(TOOLS, rng)
                now = START + timedelta(seconds=len(talk.responses))
                talk.messages[0] = system(f"{talk.name}: {CLOCKS['iso'](now)}\n{RULES}")
                for call in (call for message in talk.messages for call in message.get("tool_calls", ())):
                    call["function"]["arguments"] = json.dumps(
                        shuffled(json.loads(call["function"]["arguments"]), rng)
                    )
                talk.answer_calls() if talk.responses else talk.ask()
    for talk in talks:
        assert talk.stayed() and talk.misses()[3:] == [None] * 3
    assert all(reuses_all(engine.received[2:], but_tokens=60) for engine in engines)
