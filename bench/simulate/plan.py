"""How many GPUs a workload needs, by simulation."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from msgspec import Struct

from bench.capacity import last_passing
from bench.layout import WIDTH, wrap
from bench.simulate.profile import Profile
from bench.simulate.report import removal_note
from bench.simulate.study import Figures, Study

MOST_REPLICAS = 1024
_ROW = "{:<18}{:>10}{:>8}{:>12}{:>12}{:>9}{:>11}"


class Need(Struct):
    policy: str
    # All None if no fleet meets the turn time.
    replicas: int | None = None
    gpus: int | None = None
    cost_per_hour: float | None = None
    figures: Figures | None = None


class Plan(Struct, kw_only=True):
    simulated: bool = True
    workload: str
    # Of the file's calls: those that outgrow the context or a replica's cache.
    left_out_share: float
    removed_share: float
    conversations: int
    window_s: float
    turn_limit_s: float
    seed: int
    profile: Profile
    needs: list[Need]

    def __str__(self) -> str:
        title = (
            f"Simulated: {self.conversations:,} conversations that start within {self.window_s:g} s, at a "
            f"95th-percentile turn of at most {self.turn_limit_s:g} s"
        )
        heading = _ROW.format(
            "Policy", "Replicas", "GPUs", "Mean turn s", "p95 turn s", "Cached", "Cost/hour"
        )
        notes = f"Simulated, not measured: {self.workload}, seed {self.seed}. No spare replica is included. "
        if self.left_out_share:
            title += (
                f". NOT PLANNED FOR: {self.left_out_share:.1%} of the file's calls, which outgrow the "
                "context or a replica's KV memory"
            )
        notes += f"Profile: {self.profile.source or 'from a file'}."
        removed = [wrap(removal_note(self.removed_share)), ""] if self.removed_share else []
        table = [wrap(title), heading, "-" * WIDTH, *map(_row, self.needs)]
        return "\n".join([*removed, *table, "", wrap(notes)])


def _row(need: Need) -> str:
    if not (run := need.figures):
        return f"{need.policy:<18}no number of replicas is fast enough"
    cost = "n/a" if need.cost_per_hour is None else f"{need.cost_per_hour:,.2f}"
    times = f"{run.mean_turn_s:.1f}", f"{run.p95_turn_s:.1f}"
    return _ROW.format(
        need.policy, need.replicas, need.gpus or "no GPU", *times, f"{run.cached_share:.1%}", cost
    )


def need(
    study: Study,
    policy: str,
    conversations: int,
    turn_limit_s: float,
    price: float | None,
    say: Callable[[str], None],
) -> Need:
    """The fewest replicas that meet the limit."""

    @cache
    def run(replicas: int) -> Figures | None:
        say(f"{policy}, {replicas:,} replicas")
        return replace(study, replicas=replicas).within(turn_limit_s, policy, conversations)

    # With a replica for every conversation, more cannot help. Hashing needs more to keep them apart.
    most = min(MOST_REPLICAS, 4 * conversations)
    too_few = last_passing(lambda replicas: not run(replicas), 1, most)
    if too_few == most:
        return Need(policy)
    gpus = (replicas := too_few + 1) * study.profile.gpus
    return Need(policy, replicas, gpus, gpus * price if gpus and price else None, run(replicas))
