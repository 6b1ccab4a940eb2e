"""A report as one HTML page that needs no other file, no script and no network."""

import shlex
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from bench.report import charts, words
from bench.report.model import Figures, Report, Result
from bench.report.verdict import verdicts

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1c1c1c; background: #fff; max-width: 72rem;
  margin: 2rem auto; padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.2rem } h3 { margin-bottom: 0 } img { max-width: 100% }
.quiet { color: #555; margin-top: .2rem } .wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; margin: .5rem 0 }
th, td { padding: .25rem .6rem; border-bottom: 1px solid #ddd; text-align: right; white-space: nowrap }
tr > :first-child { text-align: left } summary { cursor: pointer } dt { font-weight: 600 }
"""


def render(report: Report, savings_chart: str | None, arms_chart: str | None) -> str:
    setting = report.setting
    device = setting.device or "GPU"
    lead = f"Prefill time saved against {device} seconds per turn"
    parts = [
        f"<h1>Warmline bench: {escape(setting.model)}</h1>",
        f'<p class="quiet">{escape(" ".join(words.method(report)[: 1 if report.complete else 2]))}</p>',
        *(["<h2>Verdict</h2>"] if (found := verdicts(report)) else []),
        *(f"<h3>{escape(title)}</h3>{_list(sentences)}" for title, sentences in found.items()),
        _figure(lead, savings_chart),
        _figure("What a turn takes", arms_chart),
        _figure("Tokens prefilled, round by round", charts.cumulative_tokens(report)),
        _figure("Latency against load", charts.latency(report)),
    ]
    if report.capacities:
        parts += [f"<h2>{words.capacity_title(report)}</h2>", _list(words.capacity_lines(report))]
    parts += [
        "<h2>Per turn</h2>",
        *(_case(case, device, setting.gpu_cache_tokens) for case in report.cases()),
    ]
    facts = {
        "Started": setting.started,
        "Versions": ", ".join(" ".join(pair) for pair in setting.versions.items()),
        "Context": f"{setting.context_tokens:,} tokens",
        "Engine flags": shlex.join(setting.engine_flags),
    }
    listed = "".join(f"<dt>{name}</dt><dd>{escape(value)}</dd>" for name, value in facts.items() if value)
    parts += ["<h2>Method</h2>", _list(words.method(report)), f"<dl>{listed}</dl>"]
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>Warmline bench</title><style>{_STYLE}</style>\n" + "\n".join(parts) + "\n</html>\n"
    )


def _figure(title: str, svg: str | None) -> str:
    if not svg:
        return ""
    source = f"data:image/svg+xml;base64,{b64encode(svg.encode()).decode()}"
    return f'<h2>{escape(title)}</h2><img src="{source}" alt="A chart of figures from the tables below">'


def _case(case: Sequence[Result], device: str, cache_tokens: int | None) -> str:
    rounds = (
        f"<details><summary>{escape(result.arm)}, round by round</summary>"
        + _tables("Round", {str(n): each for n, each in enumerate(result.per_round, 1)}, device)
        + "</details>"
        for result in case
    )
    return (
        f'<h3>{escape(case[0].title)}</h3><p class="quiet">{escape(words.about(case, cache_tokens))}</p>'
        + _tables("Arm", {result.arm: result.per_turn for result in case}, device)
        + "".join(_tables(kind, rows, device) for kind, rows in words.kind_tables(case).items())
        + _list(words.comparisons(case, device))
        + "".join(rounds)
    )


def _tables(corner: str, rows: Mapping[str, Figures], device: str) -> str:
    return "".join(_table(corner, rows, names, device) for names in words.column_groups(list(rows.values())))


def _table(corner: str, rows: Mapping[str, Figures], names: Sequence[str], device: str) -> str:
    head = "".join(f"<th>{escape(words.label(name, device).replace('-', ' '))}</th>" for name in names)
    body = "".join(
        f"<tr><th>{escape(title)}</th>"
        + "".join(f"<td>{words.cell(name, row.get(name))}</td>" for name in names)
        + "</tr>"
        for title, row in rows.items()
    )
    return f'<div class="wide"><table><tr><th>{escape(corner)}</th>{head}</tr>{body}</table></div>'


def _list(lines: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>"
