"""Which values of a conversation move to the closing note, judged by how they change from call to call."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from gateway.prompt.repair.lessons import HINT, MAX_VOTES, PROOF, LessonsByAnchor, Topic, Vote, adopted
from gateway.prompt.repair.scan import Scan
from gateway.prompt.repair.values import Reading, Value, ValueKind
from gateway.protocol.packed import unpacked

_CHANGES_OF_AN_ID, _MOVES_OF_A_COUNTER = 2, 3
# For a number that has been seen to go both ways, here or in other conversations.
_MOVES_IN_DOUBT = 6
# A value that has not changed when this turn opens is fixed. A clock is also given this long.
_FIXED_BY_TURN, _FIXED_AFTER_S = 3, 120
# Words such as "PM" are not read, so times are compared on a twelve-hour dial.
_DIAL_S = 12 * 3600
# A clock may show whole minutes, and calls take varying times to arrive.
_SLACK_S = 65
# People reschedule in multiples of five minutes, so a time that leaps so must do it more often.
_ROUND_S, _ROUND_CHANGES = 5 * 60, 4
# About what a note, and each pointer with its label, add to a prompt.
_NOTE_CHARS, _POINTER_CHARS = 32, 48


# Of a time's change: it follows the wall clock, or it leaps by a round span.
_Tick = Literal["keeps_time", "round"] | None


class Succession(NamedTuple):
    """How a call follows the one before it."""

    at_s: float
    # False for a retry.
    goes_on: bool = True
    opens_turn: bool = False


class _Run(Struct, frozen=True, array_like=True, gc=False):
    """A value's changes. Of a number, only those that went one way in succession."""

    changes: int = 0
    # 1 or -1 for a number, and 0 for a time or an id.
    direction: int = 0
    # Of the latest.
    call: int = 0
    turn: int = 0
    # A number has gone both ways, or another value has come back. Such a one is a setting.
    has_reversed: bool = False
    # Whether the latest came with a new turn, and the digest of the value that it left.
    opened_turn: bool = False
    left: int = 0


class Watch(Struct, frozen=True, omit_defaults=True):
    readings: bytes = field(name="readings", default=b"")
    runs: dict[int, _Run] = field(name="runs", default_factory=dict)
    # The anchors of the values that are in the closing note, each with an id's length.
    moved: dict[int, int] = field(name="moved", default_factory=dict)
    call: int = field(name="call", default=1)
    turn: int = field(name="turn", default=1)
    first_s: float = field(name="first_s", default=0.0)
    last_s: float = field(name="last_s", default=0.0)

    @property
    def has_reversed_number(self) -> bool:
        return any(run.has_reversed for run in self.runs.values())

    @property
    def size_bytes(self) -> int:
        return 400 + len(self.readings) + 200 * (len(self.runs) + len(self.moved))


class Watched(NamedTuple):
    watch: Watch
    votes: Sequence[Vote] = ()


def first_watch(scan: Scan, at_s: float, known: LessonsByAnchor, later_chars: int) -> Watch:
    moved = worth_moving(scan, adopted(known), later_chars)
    return Watch(scan.readings, moved=moved, first_s=at_s, last_s=at_s)


def watch_values(
    previous: Watch, scan: Scan, step: Succession, topic: Topic, known: LessonsByAnchor, later_chars: int
) -> Watched:
    """Fold in a later call. `later_chars` is how much of the prompt follows the scanned text."""
    call, turn = previous.call + step.goes_on, previous.turn + step.opens_turn
    watch = replace(previous, readings=scan.readings, call=call, turn=turn, last_s=step.at_s)
    votes: list[Vote] = []
    if scan.readings != previous.readings:
        watch, votes = _with_changes(previous, watch, scan, topic, known, later_chars)
    if step.opens_turn and turn == _FIXED_BY_TURN:
        could_tick = step.at_s - watch.first_s > _FIXED_AFTER_S
        votes += (
            Vote(topic, value.anchor, -PROOF)
            for value in scan.values
            if value.anchor in watch.moved and value.anchor not in watch.runs
            if could_tick or value.reading.kind is not ValueKind.TIME
        )
    return Watched(watch, votes[:MAX_VOTES])


def worth_moving(scan: Scan, anchors: Mapping[int, int], later_chars: int) -> dict[int, int]:
    """Those of these anchors that the text has, if more text then stays cached than the note adds."""
    values = [value for value in scan.values if value.anchor in anchors]
    added_chars = _NOTE_CHARS + sum(_POINTER_CHARS + value.chars for value in values)
    if not values or scan.chars - values[0].end + later_chars <= added_chars:
        return {}
    return {value.anchor: anchors[value.anchor] for value in values}


def id_chars(value: Value) -> int:
    return value.chars if value.reading.kind is ValueKind.ID else 0


def _with_changes(
    previous: Watch, watch: Watch, scan: Scan, topic: Topic, known: LessonsByAnchor, later_chars: int
) -> tuple[Watch, list[Vote]]:
    before = {reading.anchor: reading for reading in unpacked(previous.readings, list[Reading]) or ()}
    runs, moved, votes = {}, {}, []
    wanted, shared, must_miss = dict[int, int](), adopted(known), False
    for value in scan.values:
        anchor, old, run = value.anchor, before.get(value.anchor), previous.runs.get(value.anchor)
        is_moved = anchor in previous.moved
        if old and old.digest != value.reading.digest:
            last = run or _Run()
            # An id of digits alone can look like a number.
            was_opaque = bool(previous.moved.get(anchor) or (last.changes and not last.direction))
            run, reverses = _changed(last, was_opaque, old, value, watch, watch.turn > previous.turn)
            tick = _tick(old, value.reading, watch.last_s - previous.last_s)
            needed = _needed(run, tick, anchor in known and known[anchor].verdict < 0)
            if run.changes >= needed:
                wanted[anchor] = id_chars(value)
            is_moved &= not reverses
            weight = _weight(last, run, tick, needed, value)
            votes += [Vote(topic, anchor, weight, id_chars(value))] * bool(weight)
            votes += [Vote("differing", anchor, weight)] * (weight < 0 and topic == "changing")
        if run:
            runs[anchor] = run
        if is_moved:
            moved[anchor] = id_chars(value) or previous.moved[anchor]
            continue
        must_miss |= old is None or old.digest != value.reading.digest
        if anchor in shared and not (run and run.has_reversed):
            wanted[anchor] = shared[anchor]
    # What others taught is taken up only where the cache is lost anyway.
    if must_miss:
        moved |= worth_moving(scan, {a: chars for a, chars in wanted.items() if a not in moved}, later_chars)
    return replace(watch, runs=runs, moved=moved), votes


def _changed(
    last: _Run, was_opaque: bool, old: Reading, value: Value, watch: Watch, opens_turn: bool
) -> tuple[_Run, bool]:
    """The run with this change, and whether that reverses it."""
    new = value.reading
    run = replace(last, call=watch.call, turn=watch.turn, opened_turn=opens_turn, left=old.digest)
    if (old.is_opaque and new.is_opaque) or (was_opaque and (old.is_opaque or new.is_opaque)):
        reverses = new.digest == last.left
        changes = 1 + last.changes * (was_opaque and not reverses)
        return replace(
            run, changes=changes, direction=0, has_reversed=last.has_reversed or reverses
        ), reverses
    if was_opaque or not (old.number and new.number) or old.affix != new.affix:
        return last if was_opaque else replace(last, changes=0), False
    before, now = (reading.number - value.offset for reading in (old, new))
    # Of its two readings, the one nearer to the other number.
    before /= 1000 if old.may_be_decimal and before > 30 * now else 1
    now /= 1000 if new.may_be_decimal and now > 30 * before else 1
    direction = 1 if now > before else -1
    reverses = direction == -last.direction
    # A counter may start again at 0 or 1, or with each turn.
    if reverses and (
        (now in (0, 1) and direction < 0) or (opens_turn and last.changes > 1 and not last.opened_turn)
    ):
        return replace(last, changes=0), False
    is_successive = watch.call - last.call <= 1 or watch.turn - last.turn == 1
    changes = 1 + last.changes * (is_successive and not reverses)
    return replace(
        run, changes=changes, direction=direction, has_reversed=last.has_reversed or reverses
    ), reverses


def _tick(old: Reading, new: Reading, elapsed_s: float) -> _Tick:
    if new.kind is not ValueKind.TIME:
        return None
    step_s = (new.number - old.number) % _DIAL_S
    if abs(step_s - elapsed_s % _DIAL_S) <= _SLACK_S:
        return "keeps_time"
    return None if step_s % _ROUND_S else "round"


def _needed(run: _Run, tick: _Tick, is_doubted_by_others: bool) -> int:
    if not (run.direction or run.has_reversed):
        return _ROUND_CHANGES if tick == "round" else _CHANGES_OF_AN_ID
    return _MOVES_IN_DOUBT if run.has_reversed or is_doubted_by_others else _MOVES_OF_A_COUNTER


def _weight(last: _Run, run: _Run, tick: _Tick, needed: int, value: Value) -> int:
    """What this change tells the tenant's other conversations."""
    if run.has_reversed and not last.has_reversed:
        return -PROOF
    if run.changes == needed > last.changes:
        # One user may have had a limit raised again and again, most likely to a round number.
        is_round = (value.reading.number - value.offset) % 10 == 0
        return PROOF if not run.direction else HINT // 2 if is_round else HINT
    # A short chat may end before it has proof.
    return HINT * ((tick, run.changes) in (("keeps_time", 1), ("round", 2)))
