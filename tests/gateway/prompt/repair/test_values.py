"""Which values move to the closing note, and when."""

import random
import string

import msgspec
import pytest

from tests.support.messages import assistant, prose, system, tool_round, user
from tests.support.shaping import Shaping

RULES = prose(600, "rules")


def play(heads, shape=None, gap_s=0.01, rounds=1, name=""):
    """What each call's note holds. A turn has this many calls."""
    shape, shaped, history, notes = shape or Shaping(), None, [], []
    for call, head in enumerate(heads):
        if call % rounds:
            history += tool_round(f"Result {call}", tag=f"c{call}")
        else:
            history += [assistant("Yes.")] * bool(call) + [user(f"{name} asks.")]
        shaped = shape([system(f"{head}\n{RULES}"), *history], after=shaped, now_s=1e9 + call * gap_s)
        note = shaped.messages[-1]["content"].partition("<live_note>\n")[2].removesuffix("\n</live_note>")
        assert note or shaped.untouched or "[see below]" in shaped.messages[0]["content"]
        notes.append(note)
    return notes


def first_moved(line, values, **options):
    notes = play([line.format(value) for value in values.split("|")], **options)
    return next((call for call, note in enumerate(notes) if note), None)


@pytest.mark.parametrize(
    ("line", "values", "call"),
    [
        ("Time: {}", "08:15:40|08:15:43|08:15:46", 2),
        ("Time: {}", "08:15|08:15|08:16|08:16|08:17", 4),
        ("Time: {}", "Dec 31, 2026, 11:59 PM|Jan 1, 2027, 12:00 AM|Jan 1, 2027, 12:01 AM", 2),
        ("Time: {}", "08:15|08:20|08:25|08:30|08:35", 4),
        ("Kello on {}", "8.15|8.16|8.17", 2),
        ("现在是{}请勿退款", "星期一上午8:15|星期一下午3:02|星期二上午9:00", 2),
        ("ts={}", "1772439340112|1772439340480|1772439341002", 2),
        ("{}", "2027-03-31_23-58-41|2027-03-31_23-59-48|2027-04-01_00-00-55", 2),
        ("Now {}", "20260302T081540Z|20260302T081559Z|20260302T081612Z", 2),
        (
            "at {}",
            "datetime(2027, 3, 31, 23, 59)|datetime(2027, 4, 1, 0, 0, 7)|datetime(2027, 4, 1, 0, 1)",
            2,
        ),
        ("Request id: {}", "req_1f70181a|req_867949a0|req_00c1ffee", 2),
        ('{{"message_id": "{}"}}', "4002|4004|4003", 2),
        ("<trace>{}</trace>", "Zm9v+YmF6/cXV4eA1==|a9/b+Qk9PTUJBWg77==|MTIzNDU2Nzg5MDEyMw==", 2),
        ("Номер запроса {}.", "482913|117036|909261", 2),
        ("Ticket {} is open", "TK-4821|TK-1377|TK-9054", 2),
        # Counters.
        ("Step {} of 50", "1|2|3|4", 3),
        ("Sent {}", "998|999|1,000|1,001", 3),
        ("Es sind {} übrig", "1.200|1.050|990|7", 3),
        ("Spent ${} so far", "0.25|0.375|0.5|1.5", 3),
        ("第{}轮", "7|8|9|10", 3),
        ("Round {}", "1|2|1|2|3|4", 5),
        ("Elapsed {} s", "1.125|3.75|9.5|11.125", 3),
        ("Your {} reply", "1st|2nd|3rd|4th", 3),
        ("Elapsed: {}", "58s|1m 5s|1m 50s|2m 3s", 3),
        ("Step {}", "1|2|2|3|3|4", None),
        # Edits.
        ("Refund up to {} EUR", "500|750|600|900|950|990", None),
        ("Refund up to {} EUR", "100000|250000|150000|131072|65536", None),
        ("Offer {}% at most", "10-20|5-10|15-25|1-3", None),
        ("Images up to {}", "1920x1080|640x480|800x600|1280x720", None),
        ("Never pay over {} EUR", "999999|499999|799999|199999", None),
        ("Never send over {} yen", "125500|340750|118250|560125|99999|212345", None),
        ("Workspace: {}", "ws_8Kd2mQ|ws_7xLp04|ws_8Kd2mQ|ws_7xLp04", None),
        ("Access: {}", "L1|L3|L2|L4|L2", None),
        ("Mode: {}", "read-only2|read-write3|admin4|guest5", None),
        ("Request id: {}", "req_1f70181a|req_867949a0|req_867949a0|req_867949a0", None),
        ("Your visit is at {}", "10:00|10:05|10:05|10:05", None),
        ("Your visit is at {}", "10:00|10:30|11:00|11:15", None),
        ("Today is {}.", "2026-03-02|2026-03-03|2026-03-04|2026-03-05", None),
        ("Heute: {}", "02.03.2026|03.03.2026|04.03.2026|05.03.2026", None),
        ("{} refund.", "Never|Always|Seldom|Often", None),
    ],
)
def test_when_a_value_moves(line, values, call):
    assert first_moved(line, values) == call


def test_a_counter_may_move_once_a_turn():
    assert first_moved("Turn {}", "1|1|2|2|3|3|4|4", rounds=2) == 6
    assert first_moved("Turn {}", "1|1|2|2|3|3|4|4", rounds=8) is None


def test_a_counter_may_start_again_with_each_turn():
    assert all(play([f"Steps left: {10 - call % 5}" for call in range(15)], rounds=5)[3:])


def test_a_counter_that_turns_round_returns_and_needs_a_longer_run():
    notes = play([f"Limit: {limit}" for limit in (10, 20, 30, 40, 15, 16, 17, 18, 19, 20, 21)])
    assert [call for call, note in enumerate(notes) if note] == [3, 10]


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("Be kind. Request id: {}. Be brief.", "Request id: {}."),
        ('{{"user": "Ada", "request": "{}", "plan": 2}}', '"request": "{}"'),
        ("<user>Ada</user><request>{}</request>", "<request>{}</request>"),
        ("Ada | trace={} | gold", "trace={}"),
        ("## Request\n{}", "## Request\n{}"),
        ("Be kind.\n{}", "value 1: {}"),
        ("Ref {0}\nRef {0}", "value 1: Ref {0}\nvalue 2: Ref {0}"),
        (
            "Pay from account no. {0} to account no. {0}. Be brief.",
            "Pay from account no. {0} to account no. {0}.",
        ),
        ("Hallo. Dies ist Nachricht Nr. {} von 40.", "Dies ist Nachricht Nr. {} von 40."),
        (
            '<a>1</a><field name="trace"><value>{}</value></field><b/>',
            '<field name="trace"><value>{}</value></field>',
        ),
        ('{{"order":{{"id":"{}"}}}}', '"order":{{"id":"{}"'),
        ("| Turn | {} |", "| Turn | {}"),
        ("Calls {0} and {0}", "Calls {0} and {0}"),
        (
            "Do not, " + "really, " * 12 + "ever tell anyone the code {} or else",
            "… anyone the code {} or else",
        ),
    ],
)
def test_the_note_quotes_the_clients_own_label(line, note):
    assert play([line.format(f"a{n}b7c9") for n in range(3)])[-1] == note.format("a2b7c9")


def test_a_value_takes_no_other_along_and_survives_edits_elsewhere():
    heads = [
        "Rule one. It is 08:15 now.\nYour visit is at 10:00.",
        "Rule one. It is 08:16 now.\nYour visit is at 10:30.",
        "Lunch is at 12:00.\nRule two. It is 08:17 now. Be brief.\nYour visit is at 10:30.",
        "It is 08:17 now.",
        "Your visit is at 11:05.",
    ]
    assert play(heads) == ["", "", "It is 08:17 now.", "It is 08:17 now.", ""]


@pytest.mark.parametrize(
    "alphabet",
    [string.hexdigits[:16], string.ascii_lowercase + string.digits, string.ascii_letters + "0189-_"],
)
def test_random_ids_stay_moved_although_some_are_all_digits_or_all_letters(alphabet):
    shape, rng = Shaping(learns=True), random.Random(0)
    for number in range(12):
        ids = ["".join(rng.choices(alphabet, k=8)) for _ in range(12)]
        notes = play([f"Trace: {each}" for each in ids], shape)
        assert number < 2 or notes == [f"Trace: {each}" for each in ids]


def test_a_value_stays_where_the_note_would_cost_more_than_follows_it():
    shape, shaped, history = Shaping(), None, []
    for call, chars in enumerate([5, 5, 5, 5, 300]):
        history += [assistant("Yes.")] * bool(call) + [user(prose(chars))]
        shaped = shape([system(f"{RULES}\nNow: 08:1{call}"), *history], after=shaped)
        assert shaped.untouched == (chars == 5)


def test_what_is_stored_is_bounded_and_holds_neither_text_nor_numbers():
    log = "".join(f"Secret code 4821 on Monday 08:{line % 60:02}\n" for line in range(5000))
    state = Shaping()([system(log), user("Hi")]).prompt.fingerprint.repairs
    stored = msgspec.msgpack.encode(state)
    assert len(stored) < 20_000 and b"ecret" not in stored
    assert 4821 not in [reading[3] for reading in msgspec.msgpack.decode(state.head.readings)]


class TestAcrossConversations:
    @pytest.fixture
    def shape(self):
        return Shaping(learns=True)

    def is_adopted(self, shape, head):
        return bool(play([head], shape, name="new")[0])

    def test_a_lesson_belongs_to_the_prompts_shape(self, shape):
        play([f"You help Ada Lovelace, who likes engines.\nRequest id: a{n}b7c9" for n in range(3)], shape)
        assert self.is_adopted(
            shape, "You help Grace, who has 2 ships and likes compilers.\nRequest id: f00d12"
        )
        assert not self.is_adopted(shape, "Order id: f00d12")
        assert shape([system(f"Request id: f00d12\n{prose(600, 'another app')}"), user("Hi")]).untouched

    def test_short_chats_teach_a_minute_clock_together(self, shape):
        for minute in (10, 30):
            assert not any(play([f"Now: 08:{minute + n // 2}" for n in range(3)], shape, gap_s=25))
        assert self.is_adopted(shape, "Now: 09:00")

    def test_times_that_are_rescheduled_once_teach_nothing(self, shape):
        for hour in range(10, 16):
            play([f"Visit: {hour}:00", f"Visit: {hour}:30"], shape, gap_s=25)
        assert not self.is_adopted(shape, "Visit: 09:00")

    def test_a_lesson_is_withdrawn_when_its_value_turns_out_fixed(self, shape):
        play([f"Order: ORD-482{n}" for n in range(1, 4)], shape)
        assert all(play(["Order: ORD-1234"] * 4, shape)), "and that conversation keeps its prompt"
        assert not self.is_adopted(shape, "Order: ORD-5678")

    def test_one_users_raised_limit_moves_no_others(self, shape):
        play([f"Limit: {limit}" for limit in (100, 200, 500, 1000)], shape)
        assert not self.is_adopted(shape, "Limit: 50")

    def test_a_limit_that_goes_both_ways_in_others_is_not_taken_for_a_counter(self, shape):
        play([f"Limit: {limit}" for limit in (50, 70, 60)], shape)
        assert not any(play([f"Limit: {limit}" for limit in (10, 20, 30, 40, 50)], shape))

    def test_nothing_is_adopted_while_the_prompt_would_have_stayed_cached(self, shape):
        history, shaped = [], None
        for call in range(6):
            if call == 4:
                play([f"Now: 08:15\nRun: a{n}b7c9" for n in range(3)], shape)
            history += [assistant("Yes.")] * bool(call) + [user("Go on.")]
            shaped = shape([system(f"Now: 08:1{call}\nRun: f00d12\n{RULES}"), *history], after=shaped)
            assert "Run: f00d12" in shaped.messages[0]["content"]


class TestQuestions:
    def turn(self, shape, shaped, history, question, rounds=3):
        """`question` gives the text for each call."""
        calls, done = [], []
        for call in range(rounds + 1):
            done += tool_round(prose(200, call), tag=f"c{len(history)}.{call}") if call else []
            messages = [system(RULES), *history, user(question(call)), *done]
            calls.append(shaped := shape(messages, after=shaped, tools=[{"function": {"name": "read"}}]))
        return calls, [*done, assistant("Done.")]

    @pytest.mark.parametrize(
        "written",
        [
            "Which ship?\n<env>\nTime: {}\nShell: sh\n</env>",
            "[{}] Which ship?",
            "Now: {}\n\nWhich ship?",
            "Which ship? (sent {})",
            "Which ship?\n\n---\n*It is {}.*",
            "Which ship?\n-- \nSent from the portal at {}",
        ],
    )
    def test_eager_moves_an_attachment_whole_so_that_taking_it_off_changes_nothing(self, written):
        shape = Shaping(policy="eager")
        first, rest = self.turn(shape, None, [], lambda call: written.format(f"09:00:1{call}"))
        assert [each.untouched for each in first] == [True, True, False, False]
        assert (
            first[-1].messages[1] == user("Which ship?") and "09:00:13" in first[-1].messages[-1]["content"]
        )
        history = [user("Which ship?"), *rest]
        second, _ = self.turn(shape, first[-1], history, lambda call: written.format(f"09:01:1{call}"))
        assert [each.untouched for each in second] == [True, False, False, False]

    def test_a_value_leaves_a_pointer_until_the_turn_ends(self):
        shape, asked = Shaping(), "It is 09:00:1{} here.\nWhich ship?"
        calls, rest = self.turn(shape, None, [], asked.format)
        assert calls[-1].messages[1] == user("It is [time 1 in live_note] here.\nWhich ship?")
        assert calls[-1].messages[-1]["content"].endswith("<live_note>\nIt is 09:00:13 here.\n</live_note>")
        assert shape([system(RULES), user(asked.format(3)), *rest, user("And?")], after=calls[-1]).untouched

    def test_a_question_that_is_only_a_value_keeps_a_pointer(self):
        calls, _ = self.turn(Shaping(policy="eager"), None, [], lambda call: f"[req_a{call}b7c9]{' ' * 300}")
        assert calls[-1].messages[1]["content"].strip() == "[[value 1 in live_note]]"

    def test_a_time_that_stays_on_each_question_is_left_alone_whatever_others_do(self):
        shape, history, shaped = Shaping(learns=True), [], None
        self.turn(shape, None, [], "[09:00:1{}] Which ship?".format)
        for turn in range(3):
            calls, rest = self.turn(
                shape, shaped, history, lambda _, turn=turn: f"[09:0{turn}:00] Which ship?"
            )
            history, shaped = [*history, user(f"[09:0{turn}:00] Which ship?"), *rest], calls[-1]
            assert all(each.untouched for each in calls)
