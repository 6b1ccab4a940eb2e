"""Which stamps of a conversation's system prompt are clocks, judged by how they move from call to call."""

from msgspec import Struct

from gateway.prompt.instructions import Instructions
from gateway.prompt.stamps import Stamp

_ADVANCES_OF_A_CLOCK = 2
_HOUR_S = 3600
# The time between a client reading its clock and the call arriving varies by about this much.
_JITTER_S = 5
# People reschedule by a quarter of an hour or more, in multiples of five minutes.
_RESCHEDULED_S = 15 * 60
_ROUND_S = 5 * 60
# On a twelve-hour dial, a longer step forward is more likely a step back.
_LONGEST_STEP_S = 6 * _HOUR_S


class _Reading(Struct, frozen=True, array_like=True, gc=False):
    """What a stamp that is not known to be a clock last showed, and since when."""

    anchor: bytes
    time_s: float
    date: int
    since_s: float
    advances: int = 0
    # It has stood still for longer than a running clock would.
    stalled: bool = False


class ClockWatch(Struct, frozen=True, omit_defaults=True):
    clocks: frozenset[bytes] = frozenset()
    readings: tuple[_Reading, ...] = ()


def watch_clocks(previous: ClockWatch | None, instructions: Instructions, now_s: float) -> ClockWatch:
    """Fold in one call of a conversation."""
    previous = previous or ClockWatch()
    before = {reading.anchor: reading for reading in previous.readings}
    clocks, readings = set(), []
    for stamp in instructions.stamps:
        reading = _read(before.get(stamp.anchor), stamp, now_s)
        if stamp.anchor in previous.clocks or reading.advances >= _ADVANCES_OF_A_CLOCK:
            clocks.add(stamp.anchor)
        else:
            readings.append(reading)
    return ClockWatch(frozenset(clocks), tuple(readings))


def _read(last: _Reading | None, stamp: Stamp, now_s: float) -> _Reading:
    if last is None:
        return _Reading(stamp.anchor, stamp.time_s, stamp.date, now_s)
    elapsed_s = now_s - last.since_s
    slack_s = _JITTER_S + (1 if last.time_s % 60 or stamp.time_s % 60 else 60)
    if (stamp.time_s, stamp.date) == (last.time_s, last.date):
        stalled = last.advances > 0 and elapsed_s > slack_s
        return _Reading(last.anchor, last.time_s, last.date, last.since_s, last.advances, stalled)

    # Words such as "PM" are not interpreted, so hours up to 12 are compared on a twelve-hour dial.
    dial_s = (24 if max(last.time_s, stamp.time_s) >= 13 * _HOUR_S else 12) * _HOUR_S
    step_s = (stamp.time_s - last.time_s) % dial_s
    step_s += dial_s * max(0, round((elapsed_s - step_s) / dial_s))
    date_follows = stamp.date == last.date or last.time_s % dial_s + step_s >= dial_s
    if step_s == 0 or not date_follows:
        advances = 0
    elif abs(step_s - elapsed_s) <= slack_s:
        # This holds after a stall too: some clients read their clock once a turn, not once a call.
        advances = last.advances + 1
    elif step_s < _RESCHEDULED_S or (step_s < _LONGEST_STEP_S and step_s % _ROUND_S):
        advances = 1 if last.stalled else last.advances + 1
    else:
        advances = 0
    return _Reading(stamp.anchor, stamp.time_s, stamp.date, now_s, advances)
