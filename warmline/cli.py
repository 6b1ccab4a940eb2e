"""The `warmline` command."""

from importlib import import_module
from importlib.util import find_spec

import typer

from warmline.commands.bench import bench
from warmline.commands.common import PASS_THROUGH
from warmline.commands.engine import engine
from warmline.commands.gateway import gateway
from warmline.commands.up import up

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(context_settings=PASS_THROUGH)(up)
app.command()(gateway)
app.command(context_settings=PASS_THROUGH)(engine)
app.add_typer(bench, name="bench")
for name in ("doctor", "usage", "explain", "forget", "keys"):
    if find_spec(f"warmline.commands.{name}"):
        command = getattr(import_module(f"warmline.commands.{name}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command()(command)


@app.callback()
def warmline() -> None:
    """Self-hosted vLLM behind a gateway that keeps the prefix cache warm."""


def main() -> None:
    app(prog_name="warmline")
