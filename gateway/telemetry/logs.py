"""The log: one JSON object a line, or text for a person."""

import json
import logging
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any, Literal

from huggingface_hub.utils.tqdm import disable_progress_bars
from msgspec.structs import asdict

from gateway.protocol.names import printable
from gateway.store.entry import Entry
from gateway.telemetry.context import current_request
from gateway.telemetry.stderr import StderrHandler

_calls = logging.getLogger("gateway.calls")

_encode_line = json.JSONEncoder(separators=(",", ":"), default=str, check_circular=False).encode
_PLAIN_VALUE = re.compile(r"[\w./:@\[\]+-]+", re.ASCII)
# What any other error says can quote the data that caused it, as a KeyError does.
_SAFE_TO_QUOTE = (OSError, ImportError, AttributeError, NameError)


def log_call(entry: Entry, trace_id: str | None) -> None:
    if not _calls.isEnabledFor(logging.INFO):
        return
    values = {name: value for name, value in asdict(entry).items() if value is not None}
    extra = {"fields": (values | {"trace_id": trace_id}) if trace_id else values}
    # `info` would first search the stack for its caller.
    _calls.handle(_calls.makeRecord(_calls.name, logging.INFO, "", 0, "call", (), None, extra=extra))


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _message(record),
            **_fields(record),
        }
        if stack := _stack(record):
            line["exception"] = stack
        # ASCII, so that nothing in a value can end the line or steer a terminal.
        return _encode_line(line)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        shown = {name: value for name, value in _fields(record).items() if value and name != "at_s"}
        pairs = (f"{name}={_spelled(value)}" for name, value in shown.items())
        when = self.formatTime(record, "%Y-%m-%dT%H:%M:%S")
        line = " ".join([when, record.levelname, printable(_message(record)), *pairs])
        return "\n  ".join([line, *map(printable, _stack(record).splitlines())])


def configure_logs(style: Literal["auto", "json", "text"]) -> None:
    """Send all that the process has to say through one formatter, to stderr."""
    as_text = style == "text" or (style == "auto" and sys.stderr.isatty())
    handler = StderrHandler()
    handler.setFormatter(TextFormatter() if as_text else JsonFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("gateway").setLevel(logging.INFO)
    logging.captureWarnings(True)
    # The hub's library writes to stderr by itself.
    logging.getLogger("huggingface_hub").handlers.clear()
    logging.getLogger("huggingface_hub").propagate = True
    if not as_text:
        disable_progress_bars()
    sys.excepthook = lambda _kind, error, _stack: _log_uncaught(error)
    threading.excepthook = lambda failure: _log_uncaught(failure.exc_value)
    sys.unraisablehook = lambda failure: _log_uncaught(failure.exc_value)


def flush_logs() -> None:
    for handler in logging.getLogger().handlers:
        handler.flush()


def _log_uncaught(error: BaseException | None) -> None:
    logging.getLogger("gateway").critical("an error was not handled", exc_info=error)


def _message(record: logging.LogRecord) -> str:
    message = record.getMessage().strip()
    # asyncio goes on to describe the failed task, with its error and arguments.
    return message.partition("\n")[0].partition("(")[0] if record.name == "asyncio" else message


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    found = {}
    if request := current_request.get():
        found["request_id"] = request.request_id
        if request.client_request_id:
            found["client_request_id"] = request.client_request_id
    return {**found, **getattr(record, "fields", {})}


def _stack(record: logging.LogRecord) -> str:
    error = record.exc_info[1] if record.exc_info else None
    return "".join(_frames(error, set())).rstrip() if error else ""


def _frames(error: BaseException | None, seen: set[int]) -> Iterator[str]:
    """A traceback with its causes first, as Python prints one."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    yield from _frames(error.__cause__ or (None if error.__suppress_context__ else error.__context__), seen)
    for member in error.exceptions if isinstance(error, BaseExceptionGroup) else ():
        yield from _frames(member, seen)
    yield "Traceback (most recent call last):\n"
    yield from traceback.format_tb(error.__traceback__)
    yield f"{type(error).__qualname__}{f': {error}' if isinstance(error, _SAFE_TO_QUOTE) else ''}\n"


def _spelled(value: object) -> str:
    text = f"{value:.4g}" if isinstance(value, float) else str(value)
    return text if _PLAIN_VALUE.fullmatch(text) else json.dumps(text)
