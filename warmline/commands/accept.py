"""`warmline bench accept`."""

from pathlib import Path
from typing import Annotated

import typer

from warmline.commands.common import EngineArguments, reported


def accept(
    arguments: EngineArguments = None,
    launch: Annotated[
        list[str] | None, typer.Option(help="default, tier or no-tier. Repeatable.", show_default="all")
    ] = None,
    small: Annotated[
        bool | None,
        typer.Option("--small/--full", help="Take the sizes for a CPU, or for a GPU.", show_default=False),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="The report's folder.", show_default="bench-results/TIME")
    ] = None,
) -> None:
    """Check the stack on this GPU, and take the figures to publish.

    It exits with 1 if a check fails, and with 3 if none fails but some were not run.
    """
    from bench.accept import markdown
    from bench.accept.model import Acceptance
    from bench.accept.run import AcceptanceRun
    from bench.errors import BenchError
    from bench.report.folder import Folder, write_whole
    from serving.errors import ServingError
    from serving.progress import Progress

    progress = Progress()
    with reported("bench accept", BenchError, ServingError, OSError):
        run = AcceptanceRun(arguments or [], launch or [], small, progress)
        folder = Folder(out)
        page = folder.path / "report.md"

        def save(report: Acceptance) -> None:
            folder.save(report)
            write_whole(page, markdown.render(report).encode())

        try:
            run.run(folder.path, save)
        finally:
            # What was finished is shown, however the run ended.
            if run.report:
                progress.say(f"\nThe report is {page}, with report.json and the logs beside it.\n")
                typer.echo(markdown.render(run.report), nl=False)
            folder.remove_if_empty()
    assert run.report
    raise typer.Exit(run.report.exit_code)
