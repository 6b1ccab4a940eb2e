"""The `warmline` command."""

import typer

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def warmline() -> None:
    """Self-hosted vLLM behind a gateway that keeps the prefix cache warm."""


def main() -> None:
    app(prog_name="warmline")
