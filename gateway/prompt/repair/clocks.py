"""Which stamps of a conversation's system prompt are clocks, judged by how they move from call to call."""

from collections.abc import Collection
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from gateway.prompt.repair.instructions import Instructions
from gateway.prompt.repair.stamps import Stamp

_ADVANCES_OF_A_CLOCK = 2
_HOUR_S = 3600
_DAY_S = 24 * _HOUR_S
# The time between a client reading its clock and the call arriving varies by about this much.
_JITTER_S = 5
# People reschedule in multiples of five minutes.
_ROUND_S = 5 * 60
# A step that outruns wall time by this much is more likely a step back, around the dial.
_LONGEST_LEAD_S = 6 * _HOUR_S
# Summer time ends on one of these hours. A replay may outrun wall time by a few minutes across it.
_NIGHT_HOURS = range(5)
_NIGHT_LEAD_S = 15 * 60


class _Reading(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """What a stamp last showed, and since when."""

    anchor: bytes
    time_s: float
    date: int
    since_s: float
    # A later call showed the same, and one did so for longer than a running clock would.
    held: bool = False
    stalled: bool = False
    # Its latest run of advances, and by how much they outran wall time.
    advances: int = 0
    lead_s: int = 0
    # It has gone back in this conversation, so what others have learned does not hold here.
    distrusted: bool = False


class _Step(NamedTuple):
    # Negative if backwards.
    shown_s: float
    elapsed_s: float
    dial_s: int
    tick_s: int

    @property
    def lead_s(self) -> float:
        return self.shown_s - self.elapsed_s

    @property
    def slack_s(self) -> int:
        return _JITTER_S + self.tick_s


class ClockWatch(Struct, frozen=True, omit_defaults=True):
    clocks: frozenset[bytes] = field(name="clocks", default=frozenset())
    readings: tuple[_Reading, ...] = field(name="readings", default=())
    # What the latest call adds to the clocks that conversations share, and what it takes from them.
    proven: frozenset[bytes] = field(name="proven", default=frozenset())
    withdrawn: frozenset[bytes] = field(name="withdrawn", default=frozenset())


def watch_clocks(
    previous: ClockWatch | None, instructions: Instructions, now_s: float, shared: Collection[bytes] = ()
) -> ClockWatch:
    """Fold in one call of a conversation. `shared` are the clocks that it may adopt from others."""
    previous = previous or ClockWatch()
    before = {reading.anchor: reading for reading in previous.readings}
    clocks, proven, withdrawn, readings = set(), set(), set(), []
    for stamp in instructions.stamps:
        anchor = stamp.anchor
        reading = _read(before[anchor], stamp, now_s) if anchor in before else _first(stamp, now_s)
        if reading is None:
            reading = replace(_first(stamp, now_s), distrusted=True)
            if anchor in shared:
                withdrawn.add(anchor)
        elif reading.advances >= _ADVANCES_OF_A_CLOCK:
            reading = _first(stamp, now_s)
            clocks.add(anchor)
            if anchor not in shared:
                proven.add(anchor)
        elif anchor in shared and not reading.distrusted:
            # Should it be withdrawn, only the advances from then on may bring it back.
            reading = replace(reading, advances=0, lead_s=0)
            clocks.add(anchor)
        elif anchor in previous.clocks:
            clocks.add(anchor)
        readings.append(reading)
    return ClockWatch(frozenset(clocks), tuple(readings), frozenset(proven), frozenset(withdrawn))


def _first(stamp: Stamp, now_s: float) -> _Reading:
    return _Reading(stamp.anchor, stamp.time_s, stamp.date, now_s)


def _read(last: _Reading, stamp: Stamp, now_s: float) -> _Reading | None:
    """None if the stamp has gone back, or to a day that its time does not lead to."""
    step = _step(last, stamp, now_s)
    if (stamp.time_s, stamp.date) == (last.time_s, last.date):
        return replace(last, held=True, stalled=step.elapsed_s > step.slack_s)
    if not _date_follows(last, stamp, step) or step.lead_s >= _LONGEST_LEAD_S:
        return None
    if -step.slack_s <= step.shown_s <= 0:
        # The later time is kept, so that small steps back add up.
        return replace(last, advances=0, lead_s=0)
    if step.shown_s < 0 and not _ends_summer_time(last, step):
        return None
    advances, lead_s = _run(last, stamp, step)
    return replace(_first(stamp, now_s), advances=advances, lead_s=round(lead_s), distrusted=last.distrusted)


def _step(last: _Reading, stamp: Stamp, now_s: float) -> _Step:
    """Of the ways around the dial, the one nearest to wall time."""
    elapsed_s = now_s - last.since_s
    # Words such as "PM" are not interpreted, so hours up to 12 are compared on a twelve-hour dial.
    dial_s = _DAY_S if max(last.time_s, stamp.time_s) >= 13 * _HOUR_S else _DAY_S // 2
    shown_s = round(stamp.time_s - last.time_s, 9)
    shown_s += dial_s * round((elapsed_s - shown_s) / dial_s)
    return _Step(shown_s, elapsed_s, dial_s, 1 if last.time_s % 60 or stamp.time_s % 60 else 60)


def _date_follows(last: _Reading, stamp: Stamp, step: _Step) -> bool:
    turned = not 0 <= last.time_s % step.dial_s + step.shown_s < step.dial_s
    if stamp.date != last.date:
        return turned
    # A twelve-hour dial turns at noon too.
    return not (turned and stamp.date and step.dial_s == _DAY_S)


def _ends_summer_time(last: _Reading, step: _Step) -> bool:
    ran_s = step.shown_s + _HOUR_S
    return ran_s <= step.elapsed_s + _NIGHT_LEAD_S and any(
        0 < (hour * _HOUR_S - last.time_s) % step.dial_s <= ran_s for hour in _NIGHT_HOURS
    )


def _run(last: _Reading, stamp: Stamp, step: _Step) -> tuple[int, float]:
    """The run of advances that this step continues or begins, and its lead over wall time."""
    lead_s = last.lead_s + step.lead_s
    keeps_time = abs(step.lead_s) <= step.slack_s
    # A replay's clock ignores the wall's, but so does an appointment.
    is_edit = stamp.is_named_otherwise or step.shown_s % _ROUND_S == 0
    may_be_replayed = 0 < step.shown_s < _LONGEST_LEAD_S and not is_edit
    is_successive = not last.held or (step.shown_s <= step.tick_s and not last.stalled)
    # Wall time vouches across unchanged calls too: some clients read their clock once a turn.
    if (keeps_time and abs(lead_s) <= step.slack_s) or (may_be_replayed and is_successive):
        return last.advances + 1, lead_s
    return (1, step.lead_s) if keeps_time or may_be_replayed else (0, 0)
