"""Settings of the interpreter that suit a process which relays many streams."""

import ctypes
import gc
import platform
import sys

# A stream needs the interpreter's lock several times a chunk, and waits this long each time for a thread
# that is preparing a large prompt. The default is ten times as much.
_SWITCH_INTERVAL_S = 0.0005
# Calls leave few cycles, and a full collection stops every stream.
_GC_THRESHOLDS = (5000, 20, 50)
# glibc gives each thread a heap, and what one frees no other can use.
_M_ARENA_MAX = -8


def tune_interpreter() -> None:
    """Call it once the program is loaded: what exists by then is never searched for cycles again."""
    sys.setswitchinterval(_SWITCH_INTERVAL_S)
    gc.set_threshold(*_GC_THRESHOLDS)
    gc.freeze()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
