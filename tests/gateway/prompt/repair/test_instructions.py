import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Raw

from gateway.prompt.repair.instructions import read_instructions, steady
from gateway.protocol.message import parse_message

BILLING = "x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch=1a2b3;"


def read(*contents, patterns=(), **fields):
    head = [
        Raw(json.dumps({"role": "system", "content": content, **fields}).encode()) for content in contents
    ]
    return read_instructions(head, patterns)


def steady_all(instructions, can_note=True):
    return steady(instructions, {stamp.anchor for stamp in instructions.stamps}, can_note)


def contents(steadied):
    return [json.loads(bytes(raw))["content"] for raw in steadied.raw_head]


def text(value, **fields):
    return {"type": "text", "text": value, **fields}


def test_a_prompt_with_nothing_to_move_is_not_rewritten():
    instructions = read("We open at 09:00. Use <volatile> tags.", None, [])
    steadied = steady(instructions, set(), can_note=True)
    assert instructions.has_stamps
    assert (steadied.raw_head, steadied.note_lines) == (None, [])


def test_only_moved_values_differ_between_calls():
    def call(stamp, memory, request, hash_):
        prompt = f"Now: {stamp}.\n<volatile>{memory}</volatile>\nRefund up to $50. Request req-{request}."
        return read([text(BILLING.replace("1a2b3", hash_)), text(prompt)], patterns=[r"req-\d+"])

    first = call("Saturday, March 28, 2026, 11:59:40 PM CET", "Likes tea\nat 17:00", 9, "aaaaa")
    second = call("Sunday, March 29, 2026, 3:00:02 AM CEST", "", 10, "bbbbb")
    assert first.skeleton == second.skeleton
    clocks = {first.stamps[0].anchor}
    before, after = steady(first, clocks, can_note=True), steady(second, clocks, can_note=True)
    assert before.raw_head == after.raw_head
    assert (before.clocks, before.volatile, before.billing) == (1, 2, 1)
    values = ["Saturday, March 28, 2026, 11:59:40 PM CET", "Likes tea\nat 17:00", "req-9"]
    assert all(value in line for value, line in zip(values, before.note_lines, strict=True))
    assert "Refund up to $50." in contents(before)[0][0]["text"]


def test_each_line_of_the_note_names_its_pointer():
    steadied = steady_all(
        read("Paris: 08:15\nTokyo: 16:15", "<volatile>a</volatile>\n<volatile>b</volatile>")
    )
    pointers = "\n".join(contents(steadied)).split("\n")
    labels = [line.partition(":")[0] for line in steadied.note_lines]
    assert [[label in pointer for pointer in pointers].index(True) for label in labels] == [0, 1, 2, 3]


def test_a_stamp_that_is_no_clock_stays_in_place():
    instructions = read("Now: 08:15\nYour appointment: 10:00")
    steadied = steady(instructions, {instructions.stamps[0].anchor}, can_note=True)
    assert contents(steadied)[0].endswith("]\nYour appointment: 10:00")
    assert len(steadied.note_lines) == 1


@pytest.mark.parametrize("change", [("$50", "$60"), ("2026-04-01", "2026-04-02"), ("never", "always")])
def test_any_other_change_makes_another_skeleton(change):
    prompt = "Now: 08:15, never refund over $50.\nThe sale ends on 2026-04-01."
    assert read(prompt).skeleton != read(prompt.replace(*change)).skeleton


@pytest.mark.parametrize("can_note", [True, False])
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
def test_just_the_billing_header_is_removed(head, expected, can_note):
    steadied = steady_all(read(*head), can_note)
    assert (contents(steadied), steadied.note_lines, steadied.billing) == (expected, [], 1)


def test_a_sentence_about_the_billing_header_is_kept():
    assert steady_all(read(f"Explain what {BILLING} means.")).raw_head is None


def test_without_a_note_no_value_moves():
    prompt = "Now: 08:15 <volatile>a</volatile> req-1"
    steadied = steady_all(read(BILLING + prompt, patterns=[r"req-\d"]), can_note=False)
    assert (contents(steadied), steadied.note_lines, steadied.clocks, steadied.volatile) == (
        [prompt],
        [],
        0,
        0,
    )


@pytest.mark.parametrize(
    ("prompt", "patterns", "values"),
    [
        ("An open <volatile> tag. A rule. <volatile>a</volatile>", [], ["a"]),
        ("</volatile><volatile>a <b> c</volatile></volatile>", [], ["a <b> c"]),
        ("<volatile>" * 20_000, [], []),
        ("<volatile>id-1 at 08:15</volatile> id-2", [r"id-\d"], ["id-1 at 08:15", "id-2"]),
        ("id-12", [r"id-\d", r"id-\d+", r"\d+", "x*"], ["id-12"]),
        ("Now: 08:15", [r"Now: .*"], ["Now: 08:15"]),
    ],
    ids=range(6),
)
def test_a_value_moves_once(prompt, patterns, values):
    lines = steady_all(read(prompt, patterns=patterns)).note_lines
    assert [line.partition(": ")[2] for line in lines] == values


def test_other_fields_and_messages_stay_as_written():
    head = [Raw(b'{"content": "Now: 08:15", "role": "developer", "x": 1.50}'), Raw(b'{ "role": "system" }')]
    moved, other = steady_all(read_instructions(head, [])).raw_head
    assert bytes(moved).endswith(b'"role":"developer","x":1.50}')
    assert other == head[1]


def test_the_size_covers_the_bytes_and_the_text():
    assert 200_000 < read("a" * 100_000).size_bytes < 210_000


FRAGMENTS = ["08:15", "8.15", "2026-03-02", "Monday", "do", "PM", "March", "2", "UTC", "時", "Rule", "(", ")"]


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.lists(st.lists(st.sampled_from([*FRAGMENTS, *" " * 8, ", ", ". ", "\n"])).map("".join), max_size=3))
def test_putting_the_values_back_gives_the_prompt(prompts):
    prompts = [f"Now: 07:00\n{prompt}" for prompt in ["", *prompts]]
    steadied = steady_all(read(*prompts))
    restored = "\0".join(parse_message(raw).text for raw in steadied.raw_head)
    for line in steadied.note_lines:
        restored = (
            restored[: restored.index("[")] + line.partition(": ")[2] + restored[restored.index("]") + 1 :]
        )
    assert restored == "\0".join(prompts)
