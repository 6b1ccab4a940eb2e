"""A report, as it is kept in JSON."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from bench.errors import BenchError
from bench.measure.load import SERIAL, Load

FORMAT = 1


class Spread(Struct, frozen=True):
    """Over the repeats."""

    mean: float
    low: float
    high: float

    def less(self, other: "Spread") -> "Spread":
        return Spread(self.mean - other.mean, self.low - other.high, self.high - other.low)


# By name. A figure that was not measured is absent.
Figures = dict[str, Spread]


class Setting(Struct, kw_only=True):
    started: str
    model: str
    engine: str
    engine_flags: list[str] = []
    # What the replicas keep, in words: one entry for each kind of replica.
    caches: list[str] = []
    versions: dict[str, str] = {}
    hardware: str
    replicas: int | None = None
    gpus: int | None = None
    # What the busy seconds are of: "GPU", "CPU", or None without a meter.
    device: str | None = None
    context_tokens: int
    sizes: dict[str, Any] = {}
    seed: int
    gpu_hour_price: float | None = None
    turn_limit_s: float | None = None
    # Summed over the replicas.
    gpu_cache_tokens: int | None = None
    # Whether the arms' runs took turns. In reports of the first release each arm ran all of its own together.
    interleaved: bool = False


class Result(Struct, kw_only=True):
    """One arm on one workload at one load. Counts are sums over the repeats."""

    workload: str
    description: str
    load: Load
    conversations: int
    arm: str
    policy: str | None = None
    # A peer's version and settings.
    router: str | None = None
    # Whether an engine was restarted in the middle of each run.
    replaced_replica: bool = False
    # Of one run's conversations.
    floor_tokens: int | None = None
    repeats: int
    turns: int
    calls: int
    failed_calls: int = 0
    first_failure: str | None = None
    # Calls that the engines counted and the bench did not send.
    other_calls: int = 0
    per_turn: Figures
    # Of a conversation's first call, its second and so on: means over the conversations that have one.
    per_round: list[Figures] = []
    # Per turn of each kind of client, where the workload has several.
    per_kind: dict[str, Figures] = {}
    # The calls that had each of Warmline's edits, by its name in `x-warmline-edits`.
    edited_calls: dict[str, int] = {}

    @property
    def case(self) -> tuple[str, Load]:
        return self.workload, self.load

    @property
    def removed_share(self) -> float:
        """Of the tokens of its requests, those that the model did not get."""
        removed = self.per_turn.get("removed_tokens")
        return removed.mean / (removed.mean + self.per_turn["sent_tokens"].mean) if removed else 0.0

    def figures(self, kind: str | None) -> Figures:
        """Per turn, of one kind of client or of all."""
        return self.per_turn if kind is None else self.per_kind.get(kind, {})

    @property
    def title(self) -> str:
        return self.workload if self.load == SERIAL else f"{self.workload}, {self.load}"


class Capacity(Struct):
    workload: str
    arm: str
    # The highest load whose turns met the limit, and the lowest that missed it.
    met: Load | None
    missed: Load | None


class Report(Struct, kw_only=True):
    format: int = FORMAT
    complete: bool = False
    setting: Setting
    notes: list[str] = []
    results: list[Result] = []
    capacities: list[Capacity] = []

    def unanswered_arms(self) -> list[str]:
        answered = {result.arm for result in self.results if result.calls}
        return sorted({result.arm for result in self.results} - answered)

    def cases(self) -> list[list[Result]]:
        """The results that can be set side by side."""
        cases: dict[tuple[str, Load], list[Result]] = {}
        for result in self.results:
            cases.setdefault(result.case, []).append(result)
        return list(cases.values())


def read_report(path: Path) -> Report:
    """From a report's JSON file, or from its folder."""
    file = path / "report.json" if path.is_dir() else path
    try:
        report = msgspec.json.decode(file.read_text("utf-8-sig"), type=Report)
    except OSError as error:
        raise BenchError(f"cannot read {file}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BenchError(f"{file} is not a bench report: {error}") from None
    if report.format != FORMAT:
        raise BenchError(f"{file} has format {report.format}, and this Warmline reads {FORMAT}")
    return report
