import json

import msgspec
import pytest
from msgspec import Raw

from gateway.prompt.clocks import ClockWatch, watch_clocks
from gateway.prompt.instructions import read_instructions, steady

START_S = 1_772_439_340


def read(prompt):
    return read_instructions([Raw(json.dumps({"role": "system", "content": prompt}).encode())], [])


def moved(prompts, gap_s=0.01, watch=None):
    """The values that each call moves to the note. The watch is stored between calls."""
    values = []
    for call, prompt in enumerate(prompts):
        instructions = read(prompt)
        watch = watch_clocks(watch, instructions, START_S + call * gap_s)
        watch = msgspec.msgpack.decode(msgspec.msgpack.encode(watch), type=ClockWatch)
        lines = steady(instructions, watch.clocks, can_note=True).note_lines
        values.append([line.partition(": ")[2] for line in lines])
    return values


def first_moved(stamps, gap_s):
    calls = moved([f"Time: {stamp}\nBe brief." for stamp in stamps.split("|")], gap_s)
    return next((call for call, values in enumerate(calls) if values), None)


@pytest.mark.parametrize(
    ("stamps", "gap_s", "call"),
    [
        ("08:15:40|08:15:43|08:15:46", 3, 2),
        ("08:15:40.112|08:15:40.113|08:15:40.2", 0, 2),
        ("1772439340112|1772439340480|1772439341002", 0, 2),
        # Replays, whose clocks ignore the wall's.
        ("08:15|08:20|08:25", 0, 2),
        ("08:15|08:32|08:49", 0, 2),
        ("11:59 AM|12:00 PM|12:01 PM", 0, 2),
        ("12:58 PM|12:59 PM|1:00 PM", 0, 2),
        ("12:58|12:59|13:00", 0, 2),
        ("2026-03-31 23:58|2026-03-31 23:59|2026-04-01 00:00", 0, 2),
        ("Dec 31, 2026, 11:59 PM|Jan 1, 2027, 12:00 AM|Jan 1, 2027, 12:01 AM", 0, 2),
        # Round jumps that the wall clock explains.
        ("10:00|10:30|11:00", 1800, 2),
        ("Mon 10:00|Tue 10:00|Wed 10:00", 86_400, 2),
        # A minute clock in a quick tool loop.
        ("08:15|08:16|08:16|08:16|08:17", 20, 4),
        # A clock that is read once a turn.
        ("08:15:00|08:15:00|08:15:40|08:15:40|08:16:20", 20, 4),
        # One edit, and two with a pause between them.
        ("10:00|10:05|10:05|10:05", 0, None),
        ("10:00|10:05|10:05|10:10", 600, None),
        # Rescheduled, even twice in a row.
        ("10:00|10:30|11:00|11:15", 10, None),
        ("10:07|10:52|11:37", 10, None),
        ("10:10|10:05|10:00", 10, None),
        ("10:00|10:05|10:00|10:05", 10, None),
        ("10:00|22:01|10:02", 10, None),
        ("2026-03-02 10:00|2026-03-03 10:00|2026-03-04 10:00", 10, None),
        ("March 2, 10:00|March 5, 10:05|March 9, 10:10", 10, None),
        # No time of day.
        ("2026-03-02|2026-03-03|2026-03-04", 86_400, None),
        ("02.03.2026|03.03.2026|04.03.2026", 86_400, None),
        ("02.03.26|03.03.26|04.03.26", 86_400, None),
    ],
)
def test_a_stamp_is_a_clock_once_it_has_advanced_twice(stamps, gap_s, call):
    assert first_moved(stamps, gap_s) == call


@pytest.mark.parametrize("line", ["Price: 12.1{}", "Account 177243934{}", "Version 1.10.1{}", "Odds 3:{}"])
def test_other_numbers_that_rise_are_no_clocks(line):
    assert moved([line.format(number) for number in range(5)]) == [[]] * 5


def test_a_clock_survives_edits_elsewhere_and_takes_no_other_stamp_along():
    prompts = [
        "Rule one. It is 08:15 now.\nYour visit is at 10:00.",
        "Rule one. It is 08:16 now.\nYour visit is at 10:30.",
        "Lunch is at 12:00.\nRule two. It is 08:17 now. Be brief.\nYour visit is at 11:00.",
        "It is 08:17 now.",
        "Your visit is at 11:05.",
        "It is 08:19 now.",
    ]
    assert moved(prompts) == [[], [], ["08:17"], ["08:17"], [], []]


@pytest.mark.parametrize(
    "prompt", ["Time: 10:00\nTime: {}", "# Visit\n10:00\n\n# Now\n{}", "10:00 / {}", "Visit: 10:00, now: {}"]
)
def test_stamps_that_look_alike_are_told_apart(prompt):
    assert moved([prompt.format(f"08:1{minute}") for minute in range(3)])[-1] == ["08:12"]


def test_a_stamp_inserted_above_a_clock_does_not_take_its_place():
    prompts = ["Time: 08:15", "Time: 08:16", "Time: 08:17", "Time: 10:00\nTime: 08:18"]
    assert "10:00" not in moved(prompts)[-1]


def test_adopted_clocks_move_from_the_first_call():
    watch = ClockWatch(clocks=frozenset([read("Now: 23:59").stamps[0].anchor, b"gone"]))
    assert moved(["Now: 08:15"], watch=watch) == [["08:15"]]
    assert len(watch_clocks(watch, read("Now: 08:15"), START_S).clocks) == 1


def test_the_watch_is_bounded_and_holds_no_text():
    log = "".join(f"Secret on Monday 08:{line % 60:02}\n" for line in range(5000))
    stored = msgspec.msgpack.encode(watch_clocks(ClockWatch(), read(log), START_S))
    assert len(stored) < 10_000
    assert b"secret" not in stored.lower() and b"monday" not in stored.lower()
