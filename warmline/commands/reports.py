"""`warmline bench show` and `compare`."""

from pathlib import Path
from typing import Annotated

import typer

from warmline.commands.common import reported

ByRound = Annotated[bool, typer.Option("--by-round", help="Print each round too.", rich_help_panel="Output")]


def show(
    report: Annotated[Path, typer.Argument(help="A report's folder, or its JSON file.")],
    by_round: ByRound = False,
    html: Annotated[
        Path | None, typer.Option(help="Also write its page here.", rich_help_panel="Output")
    ] = None,
) -> None:
    """Print a saved report."""
    from bench.errors import BenchError
    from bench.report import tables
    from bench.report.folder import write_page
    from bench.report.model import read_report
    from bench.report.summary import with_savings

    with reported("bench show", BenchError, OSError):
        saved = with_savings(read_report(report))
        if html and html.suffix.lower() not in (".html", ".htm"):
            raise BenchError("--html: name a file that ends in .html")
        if html:
            write_page(saved, html)
    typer.echo(tables.render(saved, by_round))


def compare(
    a: Annotated[Path, typer.Argument(help="The earlier report's folder, or its JSON file.")],
    b: Annotated[Path, typer.Argument(help="The later one.")],
    tolerance: Annotated[int, typer.Option(min=0, help="The percent by which a figure may be worse.")] = 10,
) -> None:
    """Exit with 1 if B is worse than A, and with 2 if they cannot be compared."""
    from bench.errors import BenchError
    from bench.report import compare as comparing
    from bench.report.model import read_report

    with reported("bench compare", BenchError, exit_code=2):
        comparison = comparing.compare(read_report(a), read_report(b), tolerance / 100)
    typer.echo(str(comparison))
    raise typer.Exit(1 if comparison.worse else 0)
