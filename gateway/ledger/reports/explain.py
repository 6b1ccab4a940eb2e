"""One conversation, call by call."""

from collections.abc import Iterator

from msgspec import Struct
from sqlalchemy import Connection, Engine, select

from gateway.ledger.clean import clean_text
from gateway.ledger.reports.overview import NOT_FAILED, explained
from gateway.ledger.reports.scope import Limit, Report, shown
from gateway.ledger.transcripts.branches import branch_lines
from gateway.ledger.transcripts.stored import of, read_transcript
from gateway.protocol.names import safe_name
from gateway.store.ledger_tables import BRIEF_MEASURES, FIELDS, calls, conversations, names, transcripts
from gateway.store.sql import snapshot

Key = tuple[str, str]

_KEPT_ONLY = "they are kept only while `transcripts` is on"


class NotFound(Exception):
    pass


class BadQuery(Exception):
    pass


class Named(Struct, forbid_unknown_fields=True):
    # The gateway's id, or the client's name.
    conversation: str
    tenant: str | None = None

    def matches(self, connection: Connection) -> list[Key]:
        """The tenant and id of each, latest first. An id comes first: a client can choose any name."""
        spellings = {clean_text(self.conversation), safe_name(self.conversation)}
        for table, column in ((conversations, conversations.c.conversation), (names, names.c.name)):
            query = select(table.c.tenant, table.c.conversation).where(column.in_(spellings))
            if self.tenant is not None:
                query = query.where(table.c.tenant == clean_text(self.tenant))
            if rows := connection.execute(query.order_by(table.c.last_s.desc())).all():
                return [(row.tenant, row.conversation) for row in rows]
        return []


class Explain(Named):
    limit: Limit = 10

    def answer(self, connection: Connection) -> Report:
        keys = self.matches(connection)
        found = [report for key in keys[: self.limit] if (report := _conversation(connection, key))]
        if not found:
            raise NotFound(f"the ledger has no conversation with the id or name {self.conversation!r}")
        return {"matches": len(keys), "conversations": found}


def _conversation(connection: Connection, key: Key) -> Report | None:
    if not (row := connection.execute(select(conversations).where(of(conversations, *key))).first()):
        return None  # It is being deleted.
    # The tenant is checked here, since its index would be the wrong one to use.
    query = (
        select(*calls.c[tuple(FIELDS)])
        .where(calls.c.conversation == key[1])
        .order_by(calls.c.at_s, calls.c.id)
    )
    own = (call for call in connection.execute(query) if (call.tenant or "") == key[0])
    summary = shown(row)
    total = {name: summary.pop(name) for name in ("turns", *BRIEF_MEASURES)}
    rows = [
        call._asdict() | explained(call.cause) | {"failed": call.outcome not in NOT_FAILED} for call in own
    ]
    return summary | {"total": total, "calls": rows}


class TranscriptReport(Struct, forbid_unknown_fields=True):
    # The gateway's id, or the client's name. None is every conversation.
    conversation: str | None = None
    tenant: str | None = None

    def lines(self, database: Engine) -> Iterator[bytes]:
        """JSON lines for each conversation that matches, oldest first. A refusal comes before any line."""
        with snapshot(database) as connection:
            keys = (
                self._kept(connection)
                if self.conversation is None
                else self._named(connection, self.conversation)
            )
        if not keys:
            whose = "no transcripts" if self.tenant is None else f"no transcripts of tenant {self.tenant!r}"
            raise NotFound(f"the ledger has {whose}; {_KEPT_ONLY}")
        return (line for key in keys for line in _lines(database, key))

    def _named(self, connection: Connection, name: str) -> list[Key]:
        # A transcript can be kept longer than the ledger's rows.
        named = Named(name, self.tenant).matches(connection)[::-1] or self._kept(connection)
        if len({tenant for tenant, _ in named}) > 1:
            raise BadQuery(f"several tenants use the name {name!r}; give the tenant too")
        query = select(transcripts.c.steps)
        if not any(connection.scalar(query.where(of(transcripts, *key))) for key in named[::-1]):
            raise NotFound(
                f"{name!r} has no transcript; {_KEPT_ONLY}"
                if named
                else f"the ledger has no conversation with the id or name {name!r}"
            )
        return named

    def _kept(self, connection: Connection) -> list[Key]:
        query = select(transcripts.c.tenant, transcripts.c.conversation).order_by(transcripts.c.used_s)
        for column, value in (("conversation", self.conversation), ("tenant", self.tenant)):
            if value is not None:
                query = query.where(transcripts.c[column] == clean_text(value))
        return [(row.tenant, row.conversation) for row in connection.execute(query)]


def _lines(database: Engine, key: Key) -> Iterator[bytes]:
    with snapshot(database) as connection:
        steps, texts = read_transcript(connection, *key)
    return branch_lines(key[1], steps, texts)
