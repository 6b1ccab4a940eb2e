"""The two repairs that `eager` adds: blocks of the head, and a client's own window."""

import json
import random
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.messages import assistant, extends, prose, requests_in, system, tool_round, user
from tests.support.shaping import Shaping

RULES = "\n".join(prose(120, f"rule {n}") for n in range(5))
MEMORIES = [f"- The user likes {prose(30, n)}" for n in range(6)]


def chat(heads, shape):
    calls, history = [], []
    for number, head in enumerate(heads):
        history += [assistant("Yes.")] * bool(number) + [user(prose(600, number))]
        calls.append(shape([system(head), *history], after=calls[-1] if calls else None))
    return calls


def passages(seed, layout="{}", gap="\n"):
    rng = random.Random(seed)
    return gap.join(layout.format(prose(150, rng.random())) for _ in range(rng.randint(1, 3)))


class TestBlocks:
    @pytest.mark.parametrize(
        "head",
        [
            lambda n: f"{RULES}\n<context>\n{passages(n)}\n</context>",
            lambda n: f"{passages(n, gap=chr(10) * 2)}\n\n{RULES}",
            lambda n: f"{RULES}\n{passages(n, '<doc>' + chr(10) + '{}' + chr(10) + '</doc>')}",
            lambda n: f"Facts:\n{passages(n)}\n{RULES}\nNotes:\n{passages(n + 100)}\nBe brief.",
        ],
        ids=["tagged", "on top", "each tagged", "two blocks"],
    )
    def test_lines_that_keep_changing_move_under_the_system_role_and_none_is_lost(self, head):
        shape = Shaping(policy="eager", learns=True)
        first, second = (chat([head(n + start) for n in range(6)], shape) for start in (0, 10))
        assert [call.untouched for call in first[:3]] == [True, True, False]
        for number, call in enumerate(second, 10):
            rules, *_, note = call.messages
            assert rules == second[0].messages[0] and RULES in rules["content"] and note["role"] == "system"
            assert set(head(number).split("\n")) - {""} <= {
                *rules["content"].split("\n"),
                *note["content"].split("\n"),
            }
        assert all(call.untouched for call in chat([head(n) for n in range(6)], Shaping()))

    def test_a_list_that_keeps_being_shuffled_gets_one_order_and_needs_no_note(self):
        rng, shape = random.Random(0), Shaping(policy="eager", learns=True)
        for first in (1, 0):
            heads = [f"Now: 08:1{n}\n" + "\n".join([*rng.sample(MEMORIES, 6), RULES]) for n in range(4)]
            calls = chat(heads, shape)
            lists = {call.messages[0]["content"].partition("\n")[2] for call in calls[first:]}
            assert lists == {heads[first].partition("\n")[2]}
            assert calls[-1].edits.lines_reordered and calls[-1].edits.clocks_moved

    @pytest.mark.parametrize("seed", range(5))
    def test_shuffled_records_of_several_lines_move_whole_and_in_the_clients_order(self, seed):
        rng, records = random.Random(seed), [{"kind": "fact", "text": line} for line in MEMORIES]
        orders = [rng.sample(records, len(records)) for _ in range(10)]
        heads = [f"{json.dumps(order, indent=2)}\n{RULES}" for order in orders]
        *_, before, last = chat(heads, Shaping(policy="eager"))
        note = last.messages[-1]["content"]
        assert last.messages[0] == before.messages[0]
        assert sorted(MEMORIES, key=note.index) == [record["text"] for record in orders[-1]]

    @pytest.mark.parametrize(
        ("one", "other", "item"),
        [
            ("Allowed:", "Forbidden:", "- {}"),
            ("TO DO", "DONE", "{} the files of the customer"),
            ("<yes>", "</yes>", "<a>{}</a>"),
        ],
    )
    def test_a_line_that_moves_under_another_heading_is_read_there(self, one, other, item):
        read, delete, mail = map(item.format, ("Read", "Delete", "Mail"))
        lists = [
            "\n".join(lines) for lines in ([one, read, delete, other, mail], [one, read, other, delete, mail])
        ]
        calls = chat([f"{RULES}\n{lists[n % 2]}" for n in range(5)], Shaping(policy="eager"))
        for number, call in enumerate(calls):
            text = call.messages[0]["content"] + call.messages[-1]["content"]
            assert not call.edits.lines_reordered
            assert (text.rindex(delete) > text.rindex(other)) == bool(number % 2)

    def test_the_note_stays_ahead_of_rounds_that_are_smaller_than_it(self):
        shape = Shaping(policy="eager")
        *_, first = chat([f"{RULES}\n{prose(500, n)}" for n in range(3)], shape)
        request = [system(f"{RULES}\n{prose(500, 2)}"), *first.messages[1:-1], *tool_round("Small.")]
        second = shape(request, after=first)
        assert extends(second.messages, first.messages)
        third = shape([*request, *tool_round(prose(600))], after=second)
        assert third.messages[-1] == first.messages[-1]

    def test_the_note_is_weighed_in_tokens_whatever_its_script(self):
        shape, heads = (
            Shaping(policy="eager"),
            [f"{RULES}\n{text * 40}" for text in ("退款。", "改签。", "行李。")],
        )
        *_, first = chat(heads, shape)
        request = [system(heads[-1]), *first.messages[1:-1], *tool_round(prose(120))]
        assert extends(shape(request, after=first).messages, first.messages)

    def test_lines_that_differ_only_in_numbers_move_once_those_prove_no_counters(self):
        calls = chat([f"{RULES}\nPier {n} is open." for n in (4, 18, 2, 9, 7, 11)], Shaping(policy="eager"))
        assert (
            calls[-2].messages[0] == calls[-1].messages[0] and "Pier 11" in calls[-1].messages[-1]["content"]
        )

    def test_an_edit_stays_in_place(self):
        calls = chat(
            [f"{word} refund.\n{RULES}" for word in ("Never", "Always", "Always")], Shaping(policy="eager")
        )
        assert all(call.untouched for call in calls)


def conversation(turns, rounds):
    messages = [system(RULES)]
    for turn in range(turns):
        messages.append(user(f"Question {turn}"))
        for number in range(rounds):
            messages += tool_round(prose(600, f"{turn}.{number}"), tag=f"t{turn}r{number}")
        messages.append(assistant(f"Answer {turn} {prose(200, turn)}"))
    return messages


def rewritten(request, write, keep=4):
    results = [index for index, message in enumerate(request) if message["role"] == "tool"][:-keep]
    return [m | {"content": write(m["content"])} if n in results else m for n, m in enumerate(request)]


def play(requests, shape=None):
    shape, calls = shape or Shaping(32_768, "eager"), []
    for request in requests:
        calls.append(shape(request, after=calls[-1] if calls else None))
    return calls


HABITS = {
    "last messages": lambda request: request[:1] + request[1:][-9:],
    "task kept": lambda request: request[:2] + request[2:][-8:],
    "with a notice": lambda request: (
        [*request[:2], user("Some were left out."), *request[-8:]] if len(request) > 10 else request
    ),
    "blanked": lambda request: rewritten(request, lambda text: f"[{len(text)} characters left out]"),
    "emptied": lambda request: rewritten(request, lambda _: ""),
    "shortened": lambda request: rewritten(request, lambda text: f"{text[:40]}… (cut) …{text[-20:]}"),
}


class TestClientsWindows:
    @pytest.mark.parametrize("shape", [(1, 24), (8, 2)], ids=["one turn", "many"])
    @pytest.mark.parametrize("habit", HABITS)
    def test_the_prompt_grows_to_twice_the_clients_and_then_catches_up(self, habit, shape):
        requests = [HABITS[habit](request) for request in requests_in(conversation(*shape))]
        learner = Shaping(32_768, "eager", learns=True)
        *_, calls = (play(requests, learner) for _ in range(3))
        count = Shaping().read
        steps = [after for before, after in pairwise(calls) if not extends(after.messages, before.messages)]
        assert len(steps) <= len(calls) // 5 and all(step.untouched for step in steps)
        for request, call in zip(requests, calls, strict=True):
            assert call.prompt.tokens <= 2 * count(request).tokens and call.messages[-1] == request[-1]
        assert all(call.untouched for call in play(requests, Shaping(32_768)))

    def test_a_summary_ahead_of_the_window_is_always_the_current_one(self):
        requests = [
            [*request[:2], user(f"The total is {len(request)} EUR."), *request[-8:]]
            if len(request) > 10
            else request
            for request in requests_in(conversation(6, 1))
        ]
        assert all(call.untouched for call in play(requests))

    @pytest.mark.parametrize("role", [system, user])
    def test_an_early_message_that_is_taken_out_alone_is_gone_at_once(self, role):
        *requests, last = requests_in(conversation(3, 1))
        requests = [[*request[:2], role("The user is an admin."), *request[2:]] for request in requests]
        assert play([*requests, last])[-1].untouched

    def test_retained_text_never_causes_a_cut(self):
        requests = [HABITS["task kept"](request) for request in requests_in(conversation(1, 12))]
        calls = play(requests, Shaping(2000, "eager"))
        assert any(call.edits.retained for call in calls) and not any(call.edits.removes for call in calls)

    @settings(derandomize=True, deadline=None, max_examples=40)
    @given(st.integers(4, 8), st.sampled_from(["reword", "redact", "delete", "branch"]))
    def test_any_other_edit_or_deletion_takes_effect_at_once(self, index, how):
        *requests, last = [HABITS["task kept"](request) for request in requests_in(conversation(4, 1))[:7]]
        if how == "delete":
            del last[max(index, 5) - 1]
        elif how == "branch":
            last = [*requests[-1][:index], user("Something else")]
        else:
            index -= 1
            text = last[index]["content"] or ""
            last[index] = last[index] | {
                "content": "[redacted]" if how == "redact" else f"{text[:-9]} is wrong."
            }
        *_, before, after = play([*requests, last])
        assert before.edits.retained and after.untouched
