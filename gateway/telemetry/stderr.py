"""Write the log from a thread, so that a reader that stops holds up no call."""

import logging
import threading
import time
from collections import deque
from contextlib import suppress

MAX_WAITING_BYTES = 16 * 2**20
# At an exit, how long lines wait for their reader.
_FLUSH_S = 1.0


class StderrHandler(logging.Handler):
    def __init__(self, descriptor: int = 2) -> None:
        super().__init__()
        self._descriptor, self._lines, self._has_lines = descriptor, deque[bytes](), threading.Event()
        # Each count has one writer at a time.
        self._bytes_in = self._bytes_out = self._dropped_lines = 0
        threading.Thread(target=self._keep_writing, name="log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if self._bytes_in - self._bytes_out > MAX_WAITING_BYTES:
            self._dropped_lines += 1
            return
        if dropped := self._dropped_lines:
            self._dropped_lines, message = 0, "%d log lines were dropped, because stderr was not read"
            self._add(logging.LogRecord(__name__, logging.WARNING, "", 0, message, (dropped,), None))
        self._add(record)

    def flush(self) -> None:
        deadline_s = time.monotonic() + _FLUSH_S
        while self._bytes_out < self._bytes_in and time.monotonic() < deadline_s:
            time.sleep(0.005)

    def _add(self, record: logging.LogRecord) -> None:
        try:
            self._lines.append(line := f"{self.format(record)}\n".encode(errors="backslashreplace"))
        except Exception:
            return self.handleError(record)
        self._bytes_in += len(line)
        if not self._has_lines.is_set():
            self._has_lines.set()
        return None

    def _keep_writing(self) -> None:
        while self._has_lines.wait():
            self._has_lines.clear()
            data = b"".join([self._lines.popleft() for _ in range(len(self._lines))])
            # Not through `sys.stderr`, whose lock this thread would still hold at an exit.
            with suppress(OSError), open(self._descriptor, "wb", closefd=False) as stream:
                stream.write(data)
            self._bytes_out += len(data)
