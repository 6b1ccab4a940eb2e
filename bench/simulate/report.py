"""A simulation's result, as a table that fits 80 columns or as JSON."""

import msgspec
from msgspec import Struct

from bench.layout import WIDTH, wrap
from bench.simulate.profile import Profile
from bench.simulate.study import Figures

_ROW = "{:<16}{:>7}{:>8}{:>8}{:>8}{:>9}{:>9}{:>7}{:>8}"
_HEADING = [
    _ROW.format("", "", "Reuse", "Excess", "Longest", "Turn s", "Turn s", "Calls", "All"),
    _ROW.format("Policy", "Cached", "share", "prefill", "wait s", "mean", "p95", "held", "done s"),
    "-" * WIDTH,
]
_LEGEND = (
    "Reuse share is of what one endless cache would reuse, and excess prefill is over what it would prefill. "
    "A wait runs to the first token. Turn times leave out the tools' own time."
)


class Capacity(Struct):
    policy: str
    # None if a single conversation misses the turn time.
    at_most: Figures | None


class Report(Struct, kw_only=True):
    simulated: bool = True
    workload: str
    calls_in_file: int
    calls_too_long: int
    removed_share: float
    replicas: int
    window_s: float
    longest_pause_s: float
    seed: int
    rollout_s: float | None = None
    profile: Profile
    runs: list[Figures] = []
    turn_limit_s: float | None = None
    searched_from: int | None = None
    capacities: list[Capacity] = []


def as_json(report: Struct) -> str:
    return msgspec.json.format(msgspec.json.encode(report)).decode()


def as_text(report: Report) -> str:
    sections = []
    for conversations in dict.fromkeys(run.conversations for run in report.runs):
        runs = [run for run in report.runs if run.conversations == conversations]
        fleet = _fleet(report, runs[0].kv_tokens)
        title = f"Simulated: {conversations:,} conversations, {runs[0].calls:,} calls, {fleet}"
        sections.append("\n".join([wrap(title), *_HEADING, *map(_row, runs)]))
    if report.capacities:
        sections.append(_capacities(report))
    starts = f"start within {report.window_s:g} s" if report.window_s else "all start at once"
    notes = f"Simulated, not measured: {report.workload}, seed {report.seed}; conversations {starts} "
    notes += f"and pause for at most {report.longest_pause_s:g} s. "
    if report.rollout_s is not None:
        notes += f"From {report.rollout_s:g} s on, each replica in turn is replaced. "
    if report.calls_too_long:
        left_out = f"{report.calls_too_long:,} of the file's {report.calls_in_file:,} calls are left out: "
        sections.insert(0, wrap(left_out + "a conversation ends where it outgrows the context or the cache."))
    if report.removed_share:
        sections.insert(0, wrap(removal_note(report.removed_share)))
    notes += f"Profile: {report.profile.source or 'from a file'}."
    return "\n\n".join([*sections, wrap(notes), wrap(_LEGEND)])


def removal_note(share: float) -> str:
    return (
        f"TEXT REMOVED: {share:.1%} of the requests' tokens, to fit the context or a replica's KV memory. "
        "Every policy is given the same shortened prompts, and each figure is of those."
    )


def _capacities(report: Report) -> str:
    title = f"Simulated capacity at a 95th-percentile turn of {report.turn_limit_s:g} s, "
    rows, counts = [], []
    for capacity in report.capacities:
        rows += [_row(capacity.at_most)] if capacity.at_most else []
        counts.append(f"{capacity.policy} {capacity.at_most.conversations if capacity.at_most else 0:,}")
    title += _fleet(report, report.profile.kv_tokens)
    found = (
        f"Conversations: {', '.join(counts)}. The search began at {report.searched_from:,}. With few "
        "conversations the percentile is noisy, and another start can end elsewhere."
    )
    return "\n".join([wrap(title), *_HEADING, *rows, wrap(found)])


def _fleet(report: Report, kv_tokens: int) -> str:
    tier = f" and {report.profile.cpu_tokens:,} in RAM" if report.profile.cpu_tokens else ""
    disk = f", and {report.profile.disk_tokens:,} on a shared disk" if report.profile.disk_tokens else ""
    return f"{report.replicas:,} × {kv_tokens:,} tokens of KV{tier}{disk}"


def _row(run: Figures) -> str:
    shares = (f"{share:.1%}" for share in (run.cached_share, run.reuse_share))
    seconds = (f"{each:.1f}" for each in (run.longest_wait_s, run.mean_turn_s, run.p95_turn_s))
    return _ROW.format(
        run.policy, *shares, f"{run.excess_prefill:.2f}", *seconds, run.held_calls, f"{run.done_s:.0f}"
    )
