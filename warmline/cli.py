"""The `warmline` command."""

from typing import Annotated

import typer

from warmline.commands.backup import backup
from warmline.commands.bench import bench
from warmline.commands.budgets import budgets
from warmline.commands.common import PASS_THROUGH
from warmline.commands.doctor import doctor
from warmline.commands.engine import engine
from warmline.commands.expire import expire
from warmline.commands.explain import explain
from warmline.commands.forget import forget
from warmline.commands.gateway import gateway
from warmline.commands.keys import keys
from warmline.commands.replicas import replicas
from warmline.commands.up import up
from warmline.commands.usage import usage

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(context_settings=PASS_THROUGH)(up)
app.command()(gateway)
app.command(context_settings=PASS_THROUGH)(engine)
app.add_typer(bench, name="bench")
app.command()(doctor)
app.command()(usage)
app.command()(explain)
app.command()(budgets)
app.add_typer(keys, name="keys")
app.add_typer(replicas, name="replicas")
app.command()(forget)
app.command()(expire)
app.command()(backup)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        typer.echo(f"warmline {version('warmline')}")
        raise typer.Exit


@app.callback()
def warmline(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Self-hosted vLLM behind a gateway that keeps the prefix cache warm."""


def main() -> None:
    app(prog_name="warmline")
