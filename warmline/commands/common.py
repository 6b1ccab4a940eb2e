"""What the commands that start engines have in common."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

# Flags that a command does not know are the engine's.
PASS_THROUGH = {"ignore_unknown_options": True}

EngineArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="MODEL FLAGS",
        help="A hub name or a folder (by default Qwen/Qwen3-4B-Instruct-2507 on a GPU and "
        "HuggingFaceTB/SmolLM2-135M-Instruct without), then any flags for the engine, which override "
        "Warmline's.",
        show_default=False,
    ),
]


@contextmanager
def reported(command: str, *errors: type[Exception], exit_code: int = 1) -> Iterator[None]:
    """Turn these errors into a message and an exit code."""
    try:
        yield
    except errors as error:
        typer.echo(f"warmline {command}: {error}", err=True)
        raise typer.Exit(exit_code) from None


def interrupt_on_signals() -> None:
    """Make SIGTERM and SIGHUP act as Ctrl-C does."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it stays ignored.
        signal.signal(signal.SIGHUP, signal.default_int_handler)
