"""Runs a command, and sees that nothing of it outlives whoever asked.

`keeper.py GRACE_S LEFTOVERS COMMAND...`, where LEFTOVERS is a glob of files to remove at the end, or empty.
The asker holds the other end of stdin. The kernel closes it however the asker ends, `kill -9` included.
"""

import ctypes
import glob
import select
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

HURRY = signal.SIGUSR1
PASSED_ON = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_POLL_S = 0.1
_TRACKER_S = 5
_PR_SET_CHILD_SUBREAPER = 36


def keep(argv: list[str], grace_s: float, leftovers: str) -> int:
    received: list[int] = []
    for number in (HURRY, *PASSED_ON):
        signal.signal(number, lambda number, _: received.append(number))
    if sys.platform == "linux":
        # Orphans become this process's children instead of init's, so the sweep finds them.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        child = subprocess.Popen(argv, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"cannot run {argv[0]}: {error.strerror}", file=sys.stderr)
        return 127

    while child.poll() is None and HURRY not in received:
        if select.select([sys.stdin], [], [], _POLL_S)[0]:
            break
        if received and received[0] != HURRY:
            child.send_signal(received.pop(0))
    child.terminate()
    deadline_s = time.monotonic() + grace_s
    while child.poll() is None and HURRY not in received and time.monotonic() < deadline_s:
        time.sleep(_POLL_S)
    exit_code = -signal.SIGKILL if child.returncode is None else child.returncode
    _sweep()
    for path in glob.glob(leftovers):  # noqa: PTH207
        with suppress(OSError):
            Path(path).unlink()
    return exit_code if exit_code >= 0 else 128 - exit_code


def _sweep() -> None:
    # Python's resource tracker is spared once. When the others are gone, it frees their shared memory.
    spares_trackers = True
    # One that forks between the listing and the kill is caught next time round.
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                if not (spares_trackers and _is_tracker(process)):
                    process.kill()
        psutil.wait_procs(descendants, timeout=_TRACKER_S if spares_trackers else 1)
        spares_trackers = False


def _is_tracker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any("multiprocessing.resource_tracker" in word for word in process.cmdline())
    return False


if __name__ == "__main__":
    sys.exit(keep(sys.argv[3:], float(sys.argv[1]), sys.argv[2]))
