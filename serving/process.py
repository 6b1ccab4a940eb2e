"""A child process that ends with this one, descendants and all."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Self

from serving import keeper


class Process:
    """Output goes to `log`, or without one to this process's stderr, and its stdout if `shares_stdout`.

    The files that the glob `leftovers` matches are removed when it ends, even if this process has by then.
    """

    def __init__(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        log: Path | None,
        grace_s: float,
        leftovers: str = "",
        shares_stdout: bool = False,
    ) -> None:
        self.log = log
        with log.open("wb") if log else nullcontext(sys.__stderr__) as output:
            self._keeper = subprocess.Popen(
                [sys.executable, "-m", keeper.__name__, str(grace_s), leftovers, *argv],
                # Python would import from the working folder first: in the keeper, in the command, and in
                # those that vLLM starts with `-m`.
                env={**environment, "PYTHONSAFEPATH": "1"},
                stdin=subprocess.PIPE,
                stdout=None if shares_stdout else output,
                stderr=output,
                # Out of reach of the terminal's Ctrl-C, so that the gateway can drain before its engines go.
                start_new_session=True,
            )

    @property
    def pid(self) -> int:
        """The root of the process tree."""
        return self._keeper.pid

    @property
    def exit_code(self) -> int | None:
        if self._keeper.returncode is None and (self._keeper.poll() or 0) < 0:
            # The keeper itself was killed and could not sweep.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        return self._keeper.returncode

    def ask_to_stop(self) -> None:
        """SIGTERM now, and SIGKILL when the grace period is over."""
        assert self._keeper.stdin
        self._keeper.stdin.close()

    def send_signal(self, number: int) -> None:
        """One of `keeper.PASSED_ON`, which reaches the command with no time limit."""
        self._keeper.send_signal(number)

    def kill(self) -> None:
        self.ask_to_stop()
        if self.exit_code is None:
            self._keeper.send_signal(keeper.HURRY)

    def wait(self) -> None:
        while self.exit_code is None:
            time.sleep(0.02)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.ask_to_stop()
        self.wait()
