"""A report's charts, as SVG. Each is None when the report lacks its figures."""

import io
import math
import textwrap
from collections.abc import Callable, Sequence
from itertools import accumulate, cycle
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from bench.measure.arms import NAMES, WARMLINE
from bench.report import words
from bench.report.model import Report, Result, Spread

# Okabe and Ito's colours, which readers with any colour blindness can tell apart.
_COLOURS = ("#555555", "#E69F00", "#56B4E9", "#CC79A7", "#009E73", "#0072B2", "#D55E00")
_MARKERS = "sD^voPX"
_COLUMNS = 4
STYLE: dict[Any, Any] = {
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "warmline",
    # A file's name may hold dollar signs.
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#e6e6e6",
    "axes.axisbelow": True,
}

Draw = Callable[[Axes, Sequence[Result], dict[str, Any]], None]


def savings(report: Report) -> str | None:
    def draw(axes: Axes, results: Sequence[Result], style: dict[str, Any]) -> None:
        busy, saved = results[0].per_turn["busy_s"], results[0].per_turn["saved_s"]
        # Hollow, so that arms with the same result all show.
        style |= {"markersize": 9, "markerfacecolor": "none", "markeredgewidth": 1.6, "elinewidth": 0.9}
        axes.errorbar(busy.mean, saved.mean, error_bars([saved]), error_bars([busy]), linestyle="", **style)
        axes.xaxis.set_major_locator(MaxNLocator(4))

    results = [each for each in report.results if {"busy_s", "saved_s"} <= each.per_turn.keys()]
    x_label = f"{report.setting.device} seconds per turn (less is better)"
    return _chart(report, results, draw, x_label, "Prefill s saved by the cache per turn")


def cumulative_tokens(report: Report) -> str | None:
    def draw(axes: Axes, results: Sequence[Result], style: dict[str, Any]) -> None:
        totals = list(accumulate(each["prefilled_tokens"].mean for each in results[0].per_round))
        every = max(1, len(totals) // 10)
        axes.plot(range(1, len(totals) + 1), totals, markerfacecolor="none", markevery=every, **style)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))

    # Of a sweep, the highest load that the most arms ran.
    ranked = sorted(report.cases(), key=lambda case: (len(case), case[0].load.level))
    shown = {case[0].workload: case[0].load for case in ranked}
    results = [
        each
        for each in report.results
        if each.load == shown[each.workload] and each.per_round and "prefilled_tokens" in each.per_round[0]
    ]
    return _chart(report, results, draw, "Round", "Tokens prefilled so far", lambda result: result.title)


def latency(report: Report) -> str | None:
    def draw(axes: Axes, results: Sequence[Result], style: dict[str, Any]) -> None:
        times = [result.per_turn["p95_turn_s"] for result in results]
        levels = [result.load.level for result in results]
        axes.errorbar(
            levels, [each.mean for each in times], error_bars(times), markerfacecolor="none", **style
        )
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=not by_rate))
        if report.setting.turn_limit_s:
            axes.axhline(report.setting.turn_limit_s, color="black", linestyle=":", linewidth=0.8)

    loaded = {each.workload for each in report.results if not each.load.is_serial}
    results = [each for each in report.results if each.workload in loaded and each.per_turn]
    by_rate = any(each.load.rate for each in results)
    x_label = "Conversations a second" if by_rate else "Conversations at once"
    return _chart(report, results, draw, x_label, "95th-percentile turn, seconds")


def error_bars(spreads: Sequence[Spread]) -> list[list[float]]:
    return [[max(0, s.mean - s.low) for s in spreads], [max(0, s.high - s.mean) for s in spreads]]


def _chart(
    report: Report,
    results: Sequence[Result],
    draw: Draw,
    x_label: str,
    y_label: str,
    title: Callable[[Result], str] = lambda result: result.workload,
) -> str | None:
    """A panel for each title, in which `draw` gets each arm's results."""
    if not results:
        return None
    titles = list(dict.fromkeys(map(title, results)))
    columns = math.ceil(len(titles) / (rows := math.ceil(len(titles) / _COLUMNS)))
    with matplotlib.rc_context(STYLE):
        figure = Figure((max(6.5, 2.6 * columns), 0.8 + 2.4 * rows), layout="constrained")
        legend: dict[str, Artist] = {}
        for place, name in enumerate(titles, 1):
            axes = figure.add_subplot(rows, columns, place)
            axes.set_title(textwrap.fill(name, max(26, 64 // columns)), fontsize=9.5, fontweight="bold")
            for arm, style in arm_styles(report).items():
                if own := [each for each in results if each.arm == arm and title(each) == name]:
                    draw(axes, own, style | {"label": arm})
            if removed := words.removals([each for each in results if title(each) == name]):
                axes.set_xlabel(textwrap.fill(removed, 36, break_on_hyphens=False), fontsize=8.5)
            # Both axes start at zero, so that a small difference looks small.
            axes.update_datalim([(0, 0)])
            axes.margins(0.08)
            handles, labels = axes.get_legend_handles_labels()
            legend |= dict(zip(labels, handles, strict=True))
        across = 5 if legend.keys() <= {*NAMES} else 3
        figure.legend(legend.values(), legend, loc="outside upper center", ncols=across, frameon=False)
        figure.supxlabel(x_label, fontsize=9.5)
        figure.supylabel(y_label, fontsize=9.5)
        return as_svg(figure)


def arm_styles(report: Report) -> dict[str, dict[str, Any]]:
    """A built-in arm looks the same in every report. No other router gets Warmline's colour."""
    others = dict.fromkeys(each.arm for each in report.results if each.arm not in NAMES)
    spare = cycle([*range(len(NAMES), len(_COLOURS)), *(n for n, arm in enumerate(NAMES) if arm != WARMLINE)])
    places = {arm: n for n, arm in enumerate(NAMES)} | dict(zip(others, spare, strict=False))
    return {arm: {"color": _COLOURS[n], "marker": _MARKERS[n]} for arm, n in places.items()}


def as_svg(figure: Figure) -> str:
    metadata = dict.fromkeys(["Date", "Creator", "Type", "Format"])
    figure.savefig(svg := io.StringIO(), format="svg", metadata=metadata)
    return svg.getvalue()
