"""`warmline bench`."""

from typing import Any

import typer
from typer.core import TyperGroup

from warmline.commands.accept import accept
from warmline.commands.charges import charges
from warmline.commands.common import PASS_THROUGH
from warmline.commands.measure import run
from warmline.commands.overhead import overhead
from warmline.commands.recall import recall
from warmline.commands.replay import replay
from warmline.commands.reports import compare, show
from warmline.commands.simulate import calibrate, plan, simulate
from warmline.commands.small_model import model


class BenchGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Reads `bench [MODEL]` as `bench run [MODEL]`."""
        named = args and (args[0] in self.commands or args[0] == "--help")
        return super().parse_args(ctx, args if named else ["run", *args])

    def invoke(self, ctx: Any) -> Any:
        from warmline.commands.interrupts import stopping_cleanly

        with stopping_cleanly():
            return super().invoke(ctx)


bench = typer.Typer(
    cls=BenchGroup,
    help="Measure what the prefix cache saves. `bench` is short for `bench run`, with its options.",
)
bench.command(context_settings=PASS_THROUGH)(run)
bench.command(context_settings=PASS_THROUGH)(accept)
bench.command()(show)
bench.command()(compare)
bench.command(context_settings=PASS_THROUGH)(calibrate)
bench.command()(replay)
bench.command()(recall)
bench.command()(simulate)
bench.command()(plan)
bench.command()(overhead)
bench.command(context_settings=PASS_THROUGH)(charges)
bench.command()(model)
