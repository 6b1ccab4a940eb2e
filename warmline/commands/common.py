"""What the commands have in common."""

import math
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

if TYPE_CHECKING:
    from serving.kv_dir import KvDir

_Handler = Callable[[int, Any], object]

# Flags that a command does not know are the engine's.
PASS_THROUGH = {"ignore_unknown_options": True}

EngineArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="MODEL FLAGS",
        help="A hub name or a folder (by default Qwen/Qwen3-4B-Instruct-2507 on a GPU and "
        "HuggingFaceTB/SmolLM2-135M-Instruct without), then any flags for the engine, which override "
        "Warmline's. vLLM gets a RAM tier from spare memory: --kv-offloading-size GIB sets its size, and 0 "
        "turns it off.",
        show_default=False,
    ),
]

FAULT_HELP = (
    "What the client does to its prompts: none, clock, shuffled-tools, sliding-window, id-each-call or "
    "another of the bench's faults. NAME:2 is its second format, and NAME:all each in turn. Repeatable."
)

GatewayConfig = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Take `policy` and `policies` from this file of gateway settings."),
]

KvDirPath = Annotated[
    str,
    typer.Option(metavar="DIR", help="A folder in which replicas share their KV cache.", show_default=False),
]
KvDirGib = Annotated[float, typer.Option(help="The most that --kv-dir holds.")]
KvDirHours = Annotated[float, typer.Option(help="The longest that --kv-dir keeps a file.")]
KV_DIR_GIB, KV_DIR_HOURS = 256, 24

Key = Annotated[
    str | None, typer.Option(help="An admin key of the gateway at --url.", envvar="WARMLINE_ADMIN_KEY")
]
Gateway = Annotated[
    str | None, typer.Option(help="The gateway.", show_default="the `host` and `port` in its settings")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def panel_option(panel: str, text: str, *names: str, **more: Any) -> Any:
    """An option that `--help` lists under this heading."""
    return typer.Option(*names, help=text, rich_help_panel=panel, **more)


def _folder(text: str) -> Path:
    if not text.strip():
        raise typer.BadParameter(
            "it is blank"
        )  # As a path it would be the working folder, which has no keys.
    return Path(text)


# The gateway's settings. None leaves one to the environment, the file or its default.
Replicas = Annotated[
    list[str] | None, typer.Option(metavar="URL", help="An engine's address. Repeat it for each replica.")
]
Tokenizer = Annotated[
    str | None, typer.Option(help="A hub name or a folder.", show_default="the one that the replicas name")
]
Host = Annotated[str | None, typer.Option(help="The gateway's address.", show_default="127.0.0.1")]
Port = Annotated[int | None, typer.Option(min=1, max=65535, help="The gateway's port.", show_default="8000")]
DataDir = Annotated[
    Path | None,
    typer.Option(
        parser=_folder, metavar="DIR", help="Folder for state.", show_default="~/.local/share/warmline"
    ),
]
Config = Annotated[
    Path | None, typer.Option(help="A YAML file of gateway settings.", envvar="WARMLINE_CONFIG")
]
Policy = Annotated[str | None, typer.Option(help="Policy for calls that name none.", show_default="default")]
NoAuth = Annotated[
    bool, typer.Option("--no-auth", help="Without keys, serve all who can reach a --host beyond loopback.")
]


@contextmanager
def reported(command: str, *errors: type[Exception], exit_code: int = 1) -> Iterator[None]:
    """Turn these errors into a message and an exit code."""
    try:
        yield
    except errors as error:
        typer.echo(f"warmline {command}: {error}", err=True)
        raise typer.Exit(exit_code) from None


def kv_dir_from(path: str, gib: float, hours: float) -> "KvDir | None":
    """An empty path is no folder, so that a script can pass a variable that may be unset."""
    from serving.kv_dir import KvDir

    for flag, value in (("--kv-dir-gib", gib), ("--kv-dir-hours", hours)):
        if not 0 < value * 2**30 < math.inf:
            raise typer.BadParameter("it must be a number above 0", param_hint=flag)
    return KvDir(Path(path).expanduser().absolute(), int(gib * 2**30), hours * 3600) if path else None


def interrupt_on_signals(hangup: bool = True, handler: _Handler = signal.default_int_handler) -> None:
    """Make SIGTERM, and with `hangup` SIGHUP, act as Ctrl-C does."""
    signal.signal(signal.SIGINT, handler)
    signal.signal(signal.SIGTERM, handler)
    if hangup and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it stays ignored.
        signal.signal(signal.SIGHUP, handler)


@contextmanager
def signals_as_interrupts(handler: _Handler = signal.default_int_handler) -> Iterator[None]:
    """The same for one block, so that it cleans up after itself."""
    before = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    interrupt_on_signals(handler=handler)
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def exit_on_signals() -> None:
    """Without a handler, the first process of a container would ignore SIGTERM."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def exit_as(exit_code: int) -> NoReturn:
    """End as a child did. To systemd, an end by SIGTERM is clean and its exit code of 143 is not."""
    if (number := exit_code - 128) in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)
        os.kill(os.getpid(), number)
    raise typer.Exit(exit_code if exit_code >= 0 else 128 - exit_code)
