"""PostgreSQL, with a bound on every wait."""

import time
from collections.abc import Generator
from typing import Any

import psycopg
import sqlalchemy

from gateway.store.errors import StoreError

CONNECT_TIMEOUT_S = 3
STATEMENT_TIMEOUT_S = 5.0
_GRACE_S = 1.0
# If its name is moved to a copy and the old server stays up, keys are read from that for at most this long.
RECONNECT_S = 30


class _Connection(psycopg.Connection[Any]):
    """Gives up on a silent server. A frozen one acknowledges packets, and enforces no timeout of its own."""

    max_silence_s: float

    def wait(self, gen: Generator[Any, Any, Any], *args: Any, **kwargs: Any) -> Any:
        return super().wait(self._until_silent(gen), *args, **kwargs)

    def _until_silent(self, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        heard_s = time.monotonic()
        try:
            state = next(steps)
            while (ready := (yield state)) or time.monotonic() - heard_s < self.max_silence_s:
                heard_s = time.monotonic() if ready else heard_s
                state = steps.send(ready)
        except StopIteration as done:
            return done.value
        self.close()
        raise psycopg.OperationalError(f"the server said nothing for {self.max_silence_s:g} s")


def connect(text: str, statement_timeout_s: float | None = None) -> sqlalchemy.Engine:
    timeout_s = statement_timeout_s or STATEMENT_TIMEOUT_S
    database = sqlalchemy.create_engine(
        _url(text), hide_parameters=True, pool_pre_ping=True, pool_timeout=timeout_s, pool_recycle=RECONNECT_S
    )

    @sqlalchemy.event.listens_for(database, "do_connect")
    def bounded(_dialect: Any, _record: Any, args: Any, options: dict[str, Any]) -> _Connection:
        options.setdefault("connect_timeout", CONNECT_TIMEOUT_S)
        connection = _Connection.connect(*args, **options)
        connection.max_silence_s = timeout_s + _GRACE_S
        # The second limit frees the locks of a gateway that froze inside a transaction. No query runs long
        # enough to repay compiling it.
        connection.execute(
            "select set_config('statement_timeout', %s, false),"
            " set_config('idle_in_transaction_session_timeout', '30s', false),"
            " set_config('jit', 'off', false)",
            [str(round(timeout_s * 1000))],
        )
        connection.commit()
        return connection

    return database


def _url(text: str) -> sqlalchemy.URL:
    refusal = StoreError(
        "database_url must be postgresql://USER:PASSWORD@HOST:PORT/NAME, with any @ in the password as %40"
    )
    try:
        url = sqlalchemy.make_url(text.strip())
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise refusal from None
    # After a bare @, the rest of a password would be taken for the host, and printed in errors.
    if url.drivername not in ("postgres", "postgresql", "postgresql+psycopg") or text.count("@") > 1:
        raise refusal
    return url.set(drivername="postgresql+psycopg")
