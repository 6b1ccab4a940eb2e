"""Runs a command, and sees that nothing of it outlives whoever asked: `keeper.py GRACE_S COMMAND...`.

The asker holds the other end of stdin. The kernel closes it however the asker ends, `kill -9` included.
"""

import ctypes
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

HURRY = signal.SIGUSR1
_POLL_S = 0.1
_PR_SET_CHILD_SUBREAPER = 36


def keep(argv: list[str], grace_s: float) -> int:
    received: set[int] = set()
    for number in (HURRY, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _: received.add(number))
    if sys.platform == "linux":
        # Orphans become this process's children instead of init's, so the sweep finds them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        child = subprocess.Popen(argv, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"cannot run {argv[0]}: {error.strerror}", file=sys.stderr)
        return 127

    while child.poll() is None and not received and not select.select([sys.stdin], [], [], _POLL_S)[0]:
        pass
    child.terminate()
    deadline_s = time.monotonic() + grace_s
    while child.poll() is None and HURRY not in received and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
    exit_code = -signal.SIGKILL if child.returncode is None else child.returncode
    _sweep()
    return exit_code if exit_code >= 0 else 128 - exit_code


def _sweep() -> None:
    # One that forks between the listing and the kill is caught next time round.
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)


if __name__ == "__main__":
    sys.exit(keep(sys.argv[2:], float(sys.argv[1])))
