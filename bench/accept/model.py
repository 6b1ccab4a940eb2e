"""An acceptance run, as it is kept in JSON. It is a bench report too, for `bench show` and `compare`."""

from enum import StrEnum

from msgspec import Struct, field

from bench.accept.plan import Play
from bench.report.model import Report, Result


class Verdict(StrEnum):
    PASS = "PASS"
    FAIL = "FAIL"
    NOT_RUN = "NOT RUN"


class Outcome(Struct, frozen=True):
    verdict: Verdict
    text: str


class Started(Struct, kw_only=True):
    """One launch of an engine and a gateway."""

    flags: list[str]
    start_s: float
    context_tokens: int | None
    # In the launcher's words.
    tier: str
    wants_tier: bool
    # For each replica, as the gateway reads them from the engine.
    block_tokens: int | None = None
    gpu_tokens: int | None = None
    ram_tokens: int | None = None


class Reading(Struct, frozen=True):
    """What the meter read while the engine had calls to serve for `loaded_s` out of `wall_s`."""

    name: str
    wall_s: float
    loaded_s: float
    busy_s: float | None
    joules: float | None = None

    @property
    def watts(self) -> float | None:
        return None if self.joules is None else self.joules / self.wall_s


class Machine(Struct, frozen=True):
    # The GPUs, or the cores, that a loaded engine keeps busy: at least, and at most.
    least_busy: int
    most_busy: int
    driver: str | None = None
    # Summed over the GPUs.
    power_limit_w: float | None = None


class Acceptance(Report, kw_only=True):
    command: str
    machine: Machine
    took_s: float = 0.0
    launches: dict[str, Started] = field(default_factory=dict)
    readings: list[Reading] = field(default_factory=list)
    # Why a launch or a step gave nothing, by its name.
    problems: dict[str, Outcome] = field(default_factory=dict)
    checks: dict[str, Outcome] = field(default_factory=dict)

    def result(self, play: Play) -> Result | None:
        found = (each for each in self.results if (each.workload, each.arm) == (play.workload, play.arm))
        return next(found, None)

    @property
    def exit_code(self) -> int:
        """2 is left to a mistake on the command line."""
        verdicts = {outcome.verdict for outcome in (*self.checks.values(), *self.problems.values())}
        return 1 if Verdict.FAIL in verdicts else 3 if Verdict.NOT_RUN in verdicts else 0
