"""Finding out from a log why a process ended."""

import re
import signal
import textwrap
from pathlib import Path

_TAIL_BYTES = 256 * 1024
_CAUSE_LINES = 5

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
# vLLM's "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:1] ".
_PREFIX = re.compile(r"^(\(\S+ pid=\d+\) ?)?(\[rank\d+\]: ?)?([A-Z]+ [\d-]+ [\d:]+ \[\S+\] ?)?")
_ERROR = re.compile(r"[\w.]*(Error|Exception): |([\w. -]+: )?error: ")
_ROUTINE = re.compile(r"\b(INFO|WARNING)\b")
# What vLLM's outer processes raise once an inner one has logged the real cause.
_ECHO = re.compile(r"(core|WorkerProc) initialization failed|EngineDeadError|See (stack trace|root cause)")


def tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def cause(log_text: str) -> str:
    """The last error, if possible one of its own, with the lines that continue it. Else the log's end."""
    raw_lines = _COLOUR.sub("", log_text).splitlines()
    lines = [_PREFIX.sub("", line).rstrip() for line in raw_lines]
    errors = [number for number, line in enumerate(lines) if _ERROR.match(line)]
    # An inner process that was killed leaves only the echo.
    errors = [number for number in errors if not _ECHO.search(lines[number])] or errors
    if not errors:
        return "\n".join([line for line in lines if line][-_CAUSE_LINES:]) or "It wrote nothing."
    first = errors[-1]
    kept = [lines[first]]
    for number in range(first + 1, min(first + _CAUSE_LINES, len(lines))):
        if not lines[number] or lines[number].startswith("Traceback") or _ROUTINE.search(raw_lines[number]):
            break
        kept.append(lines[number])
    return "\n".join(kept)


def ending(exit_code: int) -> str:
    """An exit code in words. A keeper reports its command's signal as a shell does, plus 128."""
    number = -exit_code if exit_code < 0 else exit_code - 128
    if number == signal.SIGKILL:
        return "was killed (SIGKILL), perhaps for lack of memory"
    if number in set(signal.Signals):
        return f"was ended by {signal.Signals(number).name}"
    return f"exited with status {exit_code}"


def exit_report(name: str, exit_code: int, log: Path | None) -> str:
    report = f"{name} {ending(exit_code)}"
    if not log:
        return report
    if not 0 <= exit_code <= 128:  # A signal leaves no last words, and older errors would mislead.
        return f"{report}. Its log is {log}"
    return f"{report}. From its log, {log}:\n{textwrap.indent(cause(tail(log)), '  ')}"
