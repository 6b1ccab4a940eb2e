import json

import msgspec
import pytest
from msgspec import Raw

from gateway.prompt.repair.clocks import ClockWatch, watch_clocks
from gateway.prompt.repair.instructions import read_instructions, steady

START_S = 1_772_439_340


def read(prompt):
    return read_instructions([Raw(json.dumps({"role": "system", "content": prompt}).encode())], [])


def moved(prompts, gap_s=0.01, shared=()):
    """The values that each call moves to the note. The watch is stored between calls."""
    values, watch = [], None
    for call, prompt in enumerate(prompts):
        instructions = read(prompt)
        watch = watch_clocks(watch, instructions, START_S + call * gap_s, shared)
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
        ("08:15|08:18|08:22", 0, 2),
        ("08:15:00|08:15:30|08:16:00", 0, 2),
        ("08:15|08:15|08:18|08:21", 0, 3),
        ("08:15|08:15|08:16|08:16|08:17", 0, 4),
        ("2027-03-31_23-58-41|2027-03-31_23-59-48|2027-04-01_00-00-55", 0, 2),
        ("20270331235841|20270331235948|20270401000055", 0, 2),
        (
            "datetime(2027, 3, 31, 23, 59)|datetime(2027, 4, 1, 0, 0, 7)|datetime(2027, 4, 1, 0, 1, 9, 5)",
            0,
            2,
        ),
        ("08:15|08:32|08:49", 0, 2),
        ("11:59 AM|12:00 PM|12:01 PM", 0, 2),
        ("12:58 PM|12:59 PM|1:00 PM", 0, 2),
        ("12:58|12:59|13:00", 0, 2),
        ("2026-03-31 23:58|2026-03-31 23:59|2026-04-01 00:00", 0, 2),
        ("Dec 31, 2026, 11:59 PM|Jan 1, 2027, 12:00 AM|Jan 1, 2027, 12:01 AM", 0, 2),
        # Round jumps that the wall clock explains.
        ("10:00|10:30|11:00", 1800, 2),
        ("10:00|10:05|10:10", 300, 2),
        ("Mon 10:00|Tue 10:00|Wed 10:00", 86_400, 2),
        # A minute clock in a quick tool loop.
        ("08:15|08:16|08:16|08:16|08:17", 20, 4),
        # A clock that is read once a turn.
        ("08:15:00|08:15:00|08:15:40|08:15:40|08:16:20", 20, 4),
        # One edit, and two with a pause between them.
        ("10:00|10:05|10:05|10:05", 0, None),
        ("10:00|10:05|10:05|10:10", 600, None),
        ("14:30|14:30|14:42|14:42|14:55|14:55", 0, None),
        ("14:30|14:30|14:30|14:40|14:40|14:40|14:50", 0, None),
        # Rescheduled, even twice in a row.
        ("08:15|08:20|08:25", 0, None),
        ("14:30|14:40|14:50", 10, None),
        ("14:30:07.1|14:35:07.1|14:45:07.1", 10, None),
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


RISING = [
    "Bid: 12.3{} EUR",
    "App version 4.3{}",
    "Version 1.12.3{}",
    "Account 177243934{}",
    "Odds 3:{}",
    "Order 2027040100020{}",
]


@pytest.mark.parametrize(
    "line", [*RISING, "Price now: 12.3{} EUR", "Be on time. Bid: 12.3{}", "Now 3 PM, bid 12.3{}"]
)
def test_other_numbers_that_rise_are_no_clocks(line):
    assert moved([line.format(number) for number in range(5)]) == [[]] * 5


@pytest.mark.parametrize("line", RISING)
@pytest.mark.parametrize(
    ("layout", "clock"),
    [
        ("Now {clock}. {line}.", "10:1{}:07"),
        ("Time: {clock} {line}", "10.1{}"),
        ("{clock} Uhr {line}", "10:1{}"),
        ("{clock} server time, {line}", "10:1{}"),
        ("{line}, {clock}", "2026-03-02T10:1{}:07Z"),
    ],
)
def test_a_clock_does_not_vouch_for_the_numbers_beside_it(layout, clock, line):
    prompts = [layout.format(clock=clock.format(n), line=line.format(n)) for n in range(4)]
    assert moved(prompts)[-1] == [clock.format(3)]


@pytest.mark.parametrize(
    "line",
    [
        "Your flight departs at {}.",
        "Never sell after {}.",
        "Appointment time: {}",
        "Your appointment is now at {}.",
        '{{"due_at": "2026-03-02 {}"}}',
        "The meeting has been moved to {}",
    ],
)
@pytest.mark.parametrize("times", [("14:30", "14:42", "14:55"), ("14:30", "14:31", "14:32", "14:33")])
def test_a_time_named_as_something_else_moves_only_if_it_keeps_wall_time(line, times):
    assert not any(moved([line.format(time) for time in times]))
    assert moved([line.format(f"14:3{minute}") for minute in (0, 2, 4)], gap_s=120)[-1]


def test_a_citation_is_no_clock():
    assert not any(moved([f"Discuss only John 3:{verse}." for verse in range(16, 21)]))


@pytest.mark.parametrize(
    "line",
    [
        "You book each appointment. Now: {}",
        "Meet the deadline\n{}",
        "Meet the deadline. {}",
        "Before you answer, it is {}",
        "Meeting bot, current time: {}",
        "Due 17:00, clock {}",
        "Teraz {}",
        "Сейчас {}",
        "现在是{}",
        "Local time in Berlin {}",
    ],
)
def test_a_replayed_clock_is_learned_whatever_else_is_near(line):
    assert moved([line.format(time) for time in ("9:15", "9:17", "9:21")])[-1] == ["9:21"]


@pytest.mark.parametrize(
    ("stamps", "gap_s", "stays"),
    [
        ("14:55|13:05", 10, False),
        ("14:55|14:52", 10, False),
        ("14:55|14:54|14:53", 0, False),
        ("14:55:30|14:55:10", 0, False),
        ("14:55|13:55", 0, False),
        ("14:59|14:00", 60, False),
        ("14:55|09:00", 3600, False),
        ("20:00|06:00", 10, False),
        ("00:03|23:50", 10, False),
        ("1:05 PM|12:50 PM", 10, False),
        ("2026-03-02 23:00|2026-03-02 01:00", 10, False),
        ("2026-03-05 10:00|2026-03-02 10:01", 10, False),
        # Jitter.
        ("14:55:30|14:55:27|14:55:31", 0, True),
        ("14:55|14:54|14:55", 0, True),
        ("2026-04-01 00:00:01|2026-03-31 23:59:59", 0, True),
        # Midnight, noon and long pauses.
        ("23:59|00:01", 0, True),
        ("2026-03-31 23:59|2026-04-01 00:01", 0, True),
        ("March 2, 2026, 11:59 AM|March 2, 2026, 12:59 PM|March 2, 2026, 1:00 PM", 0, True),
        ("9:00 AM|5:00 PM", 8 * 3600, True),
        ("2026-03-02 18:00|2026-03-03 09:00", 15 * 3600, True),
        ("14:30|14:45", 0, True),
        # Summer time ends: in Berlin, New York and Santiago, in a replay, and overnight.
        ("02:59:50|02:00:10", 20, True),
        ("1:40 AM|1:20 AM", 2400, True),
        ("2026-04-04 23:59|2026-04-04 23:00", 60, True),
        ("02:58|02:01", 0, True),
        ("2026-10-24 22:00|2026-10-25 08:00", 11 * 3600, True),
    ],
)
def test_a_known_clock_that_goes_back_returns_to_the_system_prompt(stamps, gap_s, stays):
    prompts = [f"Now: {stamp}" for stamp in stamps.split("|")]
    calls = moved(prompts, gap_s, shared={read(prompts[0]).stamps[0].anchor})
    assert all(calls[:-1])
    assert bool(calls[-1]) == stays


def test_a_clock_that_went_back_is_not_adopted_again_but_can_be_learned_again():
    times = ["14:55", "13:05", "13:05", "13:20", "13:22", "13:24"]
    calls = moved([f"Now: {time}" for time in times], shared={read("Now: 14:55").stamps[0].anchor})
    assert calls == [["14:55"], [], [], [], [], ["13:24"]]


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
    shared = {read("Now: 23:59").stamps[0].anchor, b"gone"}
    assert moved(["Now: 08:15"], shared=shared) == [["08:15"]]
    assert len(watch_clocks(None, read("Now: 08:15"), START_S, shared).clocks) == 1


def test_the_pointer_and_the_note_say_nothing_that_the_client_did_not():
    instructions = read("Boarding: 14:55")
    steadied = steady(instructions, {instructions.stamps[0].anchor}, can_note=True)
    assert json.loads(bytes(steadied.raw_head[0]))["content"] == "Boarding: [time 1 in live_note]"
    assert steadied.note_lines == ["time 1: 14:55"]


def test_the_watch_is_bounded_and_holds_no_text():
    log = "".join(f"Secret on Monday 08:{line % 60:02}\n" for line in range(5000))
    stored = msgspec.msgpack.encode(watch_clocks(ClockWatch(), read(log), START_S))
    assert len(stored) < 10_000
    assert b"secret" not in stored.lower() and b"monday" not in stored.lower()
