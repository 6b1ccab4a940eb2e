"""A report as plain text that fits 80 columns, on a terminal or in a pipe."""

from collections.abc import Iterator, Mapping, Sequence

from bench.layout import WIDTH, wrap
from bench.report import words
from bench.report.model import Figures, Report, Result


def render(report: Report, by_round: bool = False) -> str:
    sections = [
        section for case in report.cases() for section in _case(case, report.setting.device, by_round)
    ]
    if report.capacities:
        sections.append("\n".join(map(wrap, [words.capacity_title(report), *words.capacity_lines(report)])))
    return "\n\n".join([*sections, "\n".join(map(wrap, words.method(report)))])


def _case(case: Sequence[Result], device: str | None, by_round: bool) -> Iterator[str]:
    yield f"{wrap(case[0].title)}\n{'=' * min(WIDTH, len(case[0].title))}\n{wrap(words.about(case))}"
    yield from _tables("Per turn", {result.arm: result.per_turn for result in case}, device)
    if verdicts := list(words.verdicts(case, device)):
        yield "\n".join(map(wrap, verdicts))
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
