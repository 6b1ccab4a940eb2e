"""How every `warmline bench` command stops on Ctrl-C."""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import typer

from warmline.commands.common import signals_as_interrupts

# `timeout` and `uv run` can deliver one signal twice. Only a later one may cut the cleanup short.
_DUPLICATE_S = 1.0


@contextmanager
def stopping_cleanly() -> Iterator[None]:
    """After a signal the block unwinds, which ends its child processes, and then this process exits."""
    interrupted_s: float | None = None

    def on_signal(*_: object) -> None:
        nonlocal interrupted_s
        if interrupted_s is not None and time.monotonic() < interrupted_s + _DUPLICATE_S:
            return
        interrupted_s = time.monotonic()
        # It would log each task that is left unfinished, with a traceback.
        logging.getLogger("asyncio").disabled = True
        with suppress(RuntimeError):
            # Between tasks: raised inside the event loop's own code, it can leave the loop stuck.
            asyncio.get_running_loop().call_soon_threadsafe(_interrupt)
            return
        _interrupt()

    with signals_as_interrupts(on_signal):
        try:
            yield
        finally:
            if interrupted_s is not None:
                with suppress(OSError):  # After a hang-up the terminal is gone.
                    typer.echo("warmline bench: interrupted", err=True)
                # An ordinary exit would wait for every thread that is still in a call.
                os._exit(128 + signal.SIGINT)


def _interrupt() -> NoReturn:
    raise KeyboardInterrupt
