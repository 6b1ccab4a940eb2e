"""An acceptance run as Markdown that also reads well on a terminal."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from bench.accept import plan
from bench.accept.checks import allowed_for
from bench.accept.model import Acceptance, Verdict
from bench.accept.plan import Play
from bench.measure.arms import CACHE_OFF
from bench.report import words
from bench.report.model import Result

_TURN_FIGURES = ("sent_tokens", "prefilled_tokens", "prefill_s", "first_token_s", "busy_s", "joules")
_AGENT_FIGURES = ("prefilled_tokens", "reloaded_tokens", "busy_s", "joules")


def render(run: Acceptance) -> str:
    sections = [*_opening(run), *_launches(run), *_meter(run), *_turn(run), *_agents(run), *_problems(run)]
    checks = (f"- **{each.verdict}** {name}: {each.text}" for name, each in run.checks.items())
    return "\n\n".join([*sections, "### Checks", "\n".join(checks), summary(run)]) + "\n"


def summary(run: Acceptance) -> str:
    counts = Counter(each.verdict for each in run.checks.values())
    verdict = {0: "PASS", 1: "FAIL", 3: "INCOMPLETE"}[run.exit_code]
    return (
        f"**{verdict}**: {counts[Verdict.PASS]} passed, {counts[Verdict.FAIL]} failed and "
        f"{counts[Verdict.NOT_RUN]} not run, in {run.took_s:.0f} s."
        + ("" if run.complete else " The run did not reach its end.")
    )


def _opening(run: Acceptance) -> Iterator[str]:
    setting = run.setting
    driver = f" with driver {run.machine.driver}" if run.machine.driver else ""
    yield "## Acceptance run"
    yield f"```sh\n{run.command}\n```"
    yield "\n".join(
        [
            f"Measured on {setting.hardware}{driver}, {setting.engine}, `{setting.model}` and "
            f"Warmline {setting.versions['warmline']}, on {setting.started[:10]}.",
            "Each figure is from one run, which starts cold. Replies are scripted and answers have a fixed "
            f"length, {setting.sizes['output_tokens']} tokens.",
            *run.notes,
        ]
    )


def _launches(run: Acceptance) -> Iterator[str]:
    rows = [
        [f"`{name}`", f"{each.start_s:.0f}"]
        + [f"{n:,}" if n else "none" for n in (each.context_tokens, each.gpu_tokens, each.ram_tokens)]
        for name, each in run.launches.items()
    ]
    if rows:
        yield _table(["Launch", "Start, s", "Context", "Cache, tokens", "RAM tier, tokens"], rows)


def _meter(run: Acceptance) -> Iterator[str]:
    rows = [
        [
            each.name,
            *(_decimals(value) for value in (each.wall_s, each.loaded_s, each.busy_s)),
            "{:.2f} to {:.2f}".format(*allowed_for(run, each)),
            _decimals(each.watts, 0),
        ]
        for each in run.readings
    ]
    if rows:
        yield "### The meter"
        yield _table(["Load", "Seconds", "With calls", f"{run.setting.device} s", "Passes", "Watts"], rows)


def _turn(run: Acceptance) -> Iterator[str]:
    if not (results := _results(run, plan.DEFAULT)):
        return
    rows = [
        ["Clock" if play.workload == plan.CLOCK else "Steady", f"`{play.arm}`", *_cells(each, _TURN_FIGURES)]
        for play, each in results.items()
    ]
    yield "### The agent turn"
    yield (
        f"{next(iter(results.values())).description}, on the `{plan.DEFAULT}` launch. `{CACHE_OFF}` gives "
        "each call a new start and a new salt. The clock is at the top of the system prompt."
    )
    yield _table(["Client", "Arm", *_labels(run, _TURN_FIGURES)], rows, texts=2)


def _agents(run: Acceptance) -> Iterator[str]:
    if not (results := _results(run, plan.TIER) | _results(run, plan.NO_TIER)):
        return
    rows = [
        [
            "Yes" if play.launch == plan.TIER else "No",
            f"`{play.arm}`",
            *_cells(each, ("run_s", "longest_call_s")),
            f"{1 - each.per_turn['prefilled_tokens'].mean / each.per_turn['sent_tokens'].mean:.0%}",
            *_cells(each, _AGENT_FIGURES),
        ]
        for play, each in results.items()
    ]
    play, first = next(iter(results.items()))
    started = run.launches[play.launch]
    bound = started.flags[started.flags.index(plan.CACHE_FLAG) + 1]
    cache_tokens = (started.gpu_tokens or 1) * (run.setting.replicas or 1)
    multiple = first.conversations * first.per_round[-1]["sent_tokens"].mean / cache_tokens
    yield "### Agents that outgrow the cache"
    yield (
        f"The cache was bounded with `{shlex.join([plan.CACHE_FLAG, bound])}` to keep the run short. "
        f"{first.conversations} agents run at once, and their last prompts come to {multiple:.1f} times that "
        f"cache. Each has {first.description}. The last columns are for one agent."
    )
    head = ["RAM tier", "Arm", "All done, s", "Longest call, s", "Cached", *_labels(run, _AGENT_FIGURES)]
    yield _table(head, rows, texts=2)


def _problems(run: Acceptance) -> Iterator[str]:
    if run.problems:
        yield "### What failed or was not run"
    for step, problem in run.problems.items():
        yield textwrap.indent(f"{step}: {problem.text}", "    ")


def _results(run: Acceptance, launch: str) -> dict[Play, Result]:
    """An arm with a failed call did other work than the rest, so it is shown beside none."""
    results = {play: run.result(play) for play in plan.PLAYS if play.launch == launch}
    return {
        play: each
        for play, each in results.items()
        if each and not each.failed_calls and "prefilled_tokens" in each.per_turn
    }


def _labels(run: Acceptance, names: Sequence[str]) -> list[str]:
    return [words.label(name, run.setting.device).replace("-", " ") for name in names]


def _cells(result: Result, names: Sequence[str]) -> list[str]:
    return [words.cell(name, result.per_turn.get(name)) for name in names]


def _decimals(value: float | None, places: int = 2) -> str:
    return "n/a" if value is None else f"{value:.{places}f}"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]], texts: int = 1) -> str:
    """The first `texts` columns are words, and the rest numbers. One with no figure is left out."""
    columns = []
    for number, cells in enumerate(zip(head, *rows, strict=True)):
        if set(cells[1:]) != {"n/a"}:
            width, is_text = max(3, *map(len, cells)), number < texts
            first, *rest = (cell.ljust(width) if is_text else cell.rjust(width) for cell in cells)
            columns.append([first, "-" * width if is_text else "-" * (width - 1) + ":", *rest])
    return "\n".join(f"| {' | '.join(row)} |" for row in zip(*columns, strict=True))
