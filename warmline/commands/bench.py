"""`warmline bench`."""

from typing import Any

import typer
from typer.core import TyperGroup

from warmline.commands.common import PASS_THROUGH, EngineArguments, interrupt_on_signals, reported


class RunByDefault(TyperGroup):
    """Reads `bench [MODEL]` as `bench run [MODEL]`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        named = args and (args[0] in self.commands or args[0] == "--help")
        return super().parse_args(ctx, args if named else ["run", *args])


bench = typer.Typer(
    cls=RunByDefault,
    help="Measure what the prefix cache saves on this machine. `bench MODEL` is short for `bench run MODEL`.",
)


@bench.command(context_settings=PASS_THROUGH)
def run(arguments: EngineArguments = None) -> None:
    """Replay an agent turn and a long chat with the cache on and off. This is the default."""
    interrupt_on_signals()
    from bench import tables
    from bench.errors import BenchError
    from bench.run import run as measure
    from serving.errors import ServingError
    from serving.progress import Progress

    progress = Progress()
    with reported("bench", BenchError, ServingError, OSError):
        result = measure(arguments or [], progress)
    progress.say("")
    typer.echo(tables.render(result))
