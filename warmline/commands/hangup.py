"""SIGHUP has two meanings: read the settings again, or the terminal has closed."""

import os
import signal
import threading
import time
from collections.abc import Callable

# A shell passes the signal on to its jobs a moment before they lose the terminal.
_CLOSING_S, _POLL_S = 2.0, 0.05


def reload_on_hangup(reload: Callable[[], None]) -> None:
    """A process whose terminal has closed still stops, as on SIGTERM, unless it was started by nohup."""
    ends_with_terminal = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN and _has_terminal()
    # Several signals can come of one closing, and a second SIGTERM would cut the drain short.
    first_to_stop = threading.Lock()

    def stop_if_terminal_closes() -> None:
        ends_s = time.monotonic() + _CLOSING_S
        while _has_terminal():
            if time.monotonic() > ends_s:
                return
            time.sleep(_POLL_S)
        if first_to_stop.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGTERM)

    def handle(*_: object) -> None:
        reload()
        if ends_with_terminal:
            threading.Thread(target=stop_if_terminal_closes, daemon=True).start()

    signal.signal(signal.SIGHUP, handle)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
