"""A chart of what a turn takes under each arm, for a report that has no saving against `cache-off`."""

import textwrap
from collections.abc import Sequence

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from bench.report import words
from bench.report.charts import STYLE, arm_styles, as_svg, error_bars
from bench.report.model import Report, Result

# A sweep has a chart of its own.
_MOST_CASES = 4


def per_turn(report: Report) -> str | None:
    """A row for each workload and load, with the kinds of client apart where there are several."""
    cases = [shown for case in report.cases() if (shown := [each for each in case if each.per_turn])]
    if not 0 < len(cases) <= _MOST_CASES:
        return None
    heights = [1.2 + 0.15 * (len(case) + 0.6) * (1 + len(case[0].per_kind)) for case in cases]
    with matplotlib.rc_context(STYLE):
        figure = Figure((9, sum(heights)), layout="constrained")
        rows = figure.subfigures(len(cases), squeeze=False, height_ratios=heights)
        for [row], case in zip(rows, cases, strict=True):
            title = ". ".join(filter(None, [case[0].title, words.removals(case)]))
            row.suptitle(textwrap.fill(title, 110), fontsize=9.5, fontweight="bold")
            captions = _captions(case, report.setting.device)
            panels = row.subplots(1, len(captions), sharey=True, squeeze=False)[0]
            for axes, (name, caption) in zip(panels, captions.items(), strict=True):
                _draw(axes, report, case, name)
                axes.set_xlabel(caption)
            row.legend(
                *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False
            )
        return as_svg(figure)


def _captions(case: Sequence[Result], device: str | None) -> dict[str, str]:
    captions = {"prefill_s": "Prefill seconds", "prefilled_tokens": "Tokens prefilled"}
    if "prefill_s" in case[0].per_turn:
        del captions["prefilled_tokens"]
    captions |= {"busy_s": f"{device} seconds", "turn_s": "Seconds waited"}
    return {name: f"{caption} per turn" for name, caption in captions.items() if name in case[0].per_turn}


def _draw(axes: Axes, report: Report, case: Sequence[Result], name: str) -> None:
    kinds, height = [None, *case[0].per_kind], 1 / (len(case) + 0.6)
    for n, result in enumerate(case):
        spreads = {row: each for row, kind in enumerate(kinds) if (each := result.figures(kind).get(name))}
        bars = axes.barh(
            [row + (n - (len(case) - 1) / 2) * height for row in spreads],
            [each.mean for each in spreads.values()],
            height,
            xerr=error_bars(list(spreads.values())),
            color=arm_styles(report)[result.arm]["color"],
            error_kw={"elinewidth": 0.8},
            label=result.arm,
        )
        axes.bar_label(
            bars, [words.number(name, each.mean) for each in spreads.values()], padding=3, fontsize=7.5
        )
    axes.set_yticks(range(len(kinds)), [(kind or "all clients").capitalize() for kind in kinds])
    axes.set_ylim(len(kinds) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.margins(x=0.18)
    axes.grid(axis="y", visible=False)
