"""What a head becomes when text moves out of it."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.prompt.policy import Policy
from gateway.prompt.repair.pointers import Pointers
from gateway.prompt.repair.scan import Terms, scan
from gateway.prompt.repair.splice import Joined
from gateway.prompt.repair.stabilise import Known, stabilise
from tests.support.messages import assistant, system, user
from tests.support.shaping import Shaping, raw

BILLING = "x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch=1a2b3;"


def shaped(*contents, patterns=(), last=None):
    messages = [*map(system, contents), last or user("Hi")]
    return Shaping(2**20, Policy(volatile=patterns))(messages)


def note_lines(result):
    return result.messages[-1]["content"].split("\n")[3:-1]


def skeleton(*contents, patterns=()):
    return scan([raw(system(content)) for content in contents], Terms(patterns=patterns)).skeleton


def text(value, **fields):
    return {"type": "text", "text": value, **fields}


def test_a_prompt_with_nothing_to_move_is_not_rewritten():
    assert shaped("We open at 09:00. Use <volatile> tags.", None, []).untouched


def test_heads_that_differ_only_in_values_have_one_skeleton():
    def call(stamp, memory, request, hash_, rule="never"):
        prompt = f"Now: {stamp}.\n<volatile>{memory}</volatile>\n{rule} refund. Request req-{request}."
        return skeleton([text(BILLING.replace("1a2b3", hash_)), text(prompt)], patterns=(r"req-\w+",))

    first = call("Saturday, March 28, 2026, 11:59:40 PM CET", "Likes tea\nat 17:00", "x", "aaaaa")
    assert first == call("Sunday, March 29, 2026, 3:00:02 AM CEST", "", "yz", "bbbbb")
    assert first != call("Sunday, March 29, 2026, 3:00:02 AM CEST", "", "yz", "bbbbb", "always")


@pytest.mark.parametrize("last", [user("Hi"), assistant("Hi")])
@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ([BILLING + "You are Claude Code; be brief."], ["You are Claude Code; be brief."]),
        ([BILLING + "mode=strict; go"], ["mode=strict; go"]),
        ([BILLING + " cc_workload=cron;\r\nBe brief."], ["\r\nBe brief."]),
        ([BILLING[:-1] + "\nBe brief."], ["\nBe brief."]),
        ([BILLING + "\n", "Be brief."], ["Be brief."]),
        ([[text(BILLING), text("Be brief.", cache_control={})]], [[text("Be brief.", cache_control={})]]),
        ([[text(BILLING)]], []),
    ],
)
def test_just_the_billing_header_is_removed(head, expected, last):
    result = shaped(*head, last=last)
    assert result.messages == [*map(system, expected), last] and str(result.edits) == "billing_removed=1"


def test_a_sentence_about_the_billing_header_is_kept():
    assert shaped(f"Explain what {BILLING} means.").untouched


def test_without_a_place_for_the_note_no_value_moves():
    assert shaped("<volatile>a</volatile> req-1", patterns=[r"req-\d"], last=assistant("Hi")).untouched


@pytest.mark.parametrize(
    ("prompt", "patterns", "values"),
    [
        ("An open <volatile> tag. A rule. <volatile>a</volatile>", [], ["a"]),
        ("</volatile><volatile>a <b> c</volatile></volatile>", [], ["a <b> c"]),
        ("<volatile>" * 20_000, [], []),
        ("<volatile>id-1 at 08:15</volatile> id-2", [r"id-\d"], ["id-1 at 08:15", "id-2"]),
        ("id-12", [r"id-\d", r"id-\d+", r"\d+"], ["id-12"]),
        ("Now: 08:15", [r"Now: .*"], ["Now: 08:15"]),
    ],
    ids=range(6),
)
def test_what_is_declared_moves_once(prompt, patterns, values):
    lines = note_lines(shaped(prompt, patterns=patterns))
    assert lines == [f"value {number}: {value}" for number, value in enumerate(values, 1)]


def test_other_fields_and_messages_stay_as_written():
    head = [b'{"content": "<volatile>a</volatile>", "role": "developer", "x": 1.50}', b'{ "role": "system" }']
    shape = Shaping()
    transcript = shape.read([*map(type(raw(0)), head), user("Hi")])
    moved, other = stabilise(transcript, Policy(), Known(), shape.reader).transcript.head.raw_messages
    assert bytes(moved).endswith(b'"role":"developer","x":1.50}') and bytes(other) == head[1]


FRAGMENTS = [
    "08:15",
    "8.15",
    "2026-03-02",
    "Monday",
    "PM",
    "March",
    "2",
    "1,000",
    "a1b2",
    "時",
    "Rule",
    "(",
    "/",
    '"',
]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.lists(st.sampled_from([*FRAGMENTS, *" " * 8, ", ", ". ", "\n"])).map("".join), max_size=3))
def test_putting_the_values_back_gives_the_prompt_and_the_note_has_them_in_order(prompts):
    messages = [raw(system(f"Now: 07:00\n{prompt}")) for prompt in ["", *prompts]]
    scanned, joined = scan(messages, Terms()), Joined(messages)
    moved = Pointers().to_note(joined.text, scanned, scanned.values)
    values = [joined.text[value.start : value.end] for value in scanned.values]
    waiting = iter(values)
    sent = Joined(joined.replaced(moved.replacements)).text
    assert re.sub(r"\[\w+ \d+ in live_note\]", lambda _: next(waiting), sent) == joined.text
    note, at = "\n".join(moved.lines), 0
    for value in values:
        at = note.index(value, at) + len(value)
