"""A report as plain text that fits 80 columns, on a terminal or in a pipe."""

from collections.abc import Iterator, Mapping, Sequence

from bench.layout import WIDTH, wrap
from bench.report import words
from bench.report.model import Figures, Report, Result, Setting
from bench.report.verdict import verdicts


def render(report: Report, by_round: bool = False) -> str:
    sections = [
        "\n".join([_heading(f"Verdict: {title}"), *map(wrap, sentences)])
        for title, sentences in verdicts(report).items()
    ]
    sections += [section for case in report.cases() for section in _case(case, report.setting, by_round)]
    if report.capacities:
        sections.append("\n".join(map(wrap, [words.capacity_title(report), *words.capacity_lines(report)])))
    return "\n\n".join([*sections, "\n".join(map(wrap, words.method(report)))])


def _heading(title: str) -> str:
    return f"{wrap(title)}\n{'=' * min(WIDTH, len(title))}"


def _case(case: Sequence[Result], setting: Setting, by_round: bool) -> Iterator[str]:
    device = setting.device
    yield f"{_heading(case[0].title)}\n{wrap(words.about(case, setting.gpu_cache_tokens))}"
    yield from _tables("Per turn", {result.arm: result.per_turn for result in case}, device)
    for kind, rows in words.kind_tables(case).items():
        yield from _tables(kind, rows, device)
    if comparisons := list(words.comparisons(case, device)):
        yield "\n".join(map(wrap, comparisons))
    for result in case if by_round else ():
        yield from _tables(
            result.arm, {f"Round {n}": each for n, each in enumerate(result.per_round, 1)}, device
        )


def _tables(corner: str, rows: Mapping[str, Figures], device: str | None) -> Iterator[str]:
    """Each group of columns is split again if it is too wide."""
    first = ["", corner, *rows]
    for group in words.column_groups(list(rows.values())):
        table = [first]
        for name in group:
            top, _, bottom = words.label(name, device).partition(" ")
            column = [top, bottom, *(words.cell(name, row.get(name)) for row in rows.values())]
            if len(table) > 1 and sum(max(map(len, each)) + 2 for each in [*table, column]) - 2 > WIDTH:
                yield _drawn(table)
                table = [first]
            table.append(column)
        yield _drawn(table)


def _drawn(columns: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in columns]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
        for row in zip(*columns, strict=True)
    ]
    return "\n".join([*lines[:2], "-" * len(lines[0]), *lines[2:]])
