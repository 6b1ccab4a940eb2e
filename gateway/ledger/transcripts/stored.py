"""Transcripts in the store: each text once for a tenant, and each call as its change from the last."""

import logging
from collections.abc import Iterable, Iterator

import msgspec
from sqlalchemy import ColumnElement, Connection, Table, select

from gateway.ledger.transcripts.exchanges import (
    DIGEST_BYTES,
    Exchange,
    TranscriptStep,
    decode_step,
    step_between,
)
from gateway.store.ledger_tables import HOUR_S, transcript_steps, transcript_texts, transcripts
from gateway.store.sql import chunks, insert, put

log = logging.getLogger(__name__)


def add_exchange(connection: Connection, exchange: Exchange) -> None:
    """The transaction must be the only one that writes to the ledger."""
    key = exchange.tenant, exchange.conversation
    old = connection.execute(select(transcripts).where(of(transcripts, *key))).first()
    own_steps = of(transcript_steps, *key)
    if not old:
        # Deletion takes the row in `transcripts` first, and may not have reached the steps.
        connection.execute(transcript_steps.delete().where(own_steps))
    latest = old.latest if old else b""
    step = step_between([latest[i : i + DIGEST_BYTES] for i in range(0, len(latest), DIGEST_BYTES)], exchange)
    used = step.new_digests

    # All of a conversation stays while any of it is used. Renewing an hour ahead makes that rare work.
    used_s = old.used_s if old and old.used_s >= exchange.at_s else exchange.at_s + HOUR_S
    if old and used_s > old.used_s:
        for earlier in _steps(connection, *key):
            used += earlier.new_digests
        connection.execute(transcript_steps.update().where(own_steps).values(used_s=used_s))
    _renew(connection, exchange.tenant, used, used_s)

    if exchange.texts:
        row = {"tenant": exchange.tenant, "used_s": used_s}
        texts = [row | {"digest": digest, "body": body} for digest, body in exchange.texts.items()]
        connection.execute(insert(connection, transcript_texts).on_conflict_do_nothing(), texts)
    steps = old.steps if old else 0
    put(connection, transcript_steps, [(*key, steps, used_s, msgspec.msgpack.encode(step))])
    put(connection, transcripts, [(*key, steps + 1, used_s, b"".join(exchange.digests))])


def read_transcript(
    connection: Connection, tenant: str, conversation: str
) -> tuple[list[TranscriptStep], dict[bytes, bytes]]:
    """Its steps, and their texts by digest."""
    if not connection.scalar(select(transcripts.c.steps).where(of(transcripts, tenant, conversation))):
        return [], {}
    steps = list(_steps(connection, tenant, conversation))
    texts = transcript_texts.c
    bodies = select(texts.digest, texts.body).where(texts.tenant == tenant)
    return steps, {
        row.digest: row.body
        for chunk in chunks(sorted({digest for step in steps for digest in step.new_digests}))
        for row in connection.execute(bodies.where(texts.digest.in_(chunk)))
    }


def of(table: Table, tenant: str, conversation: str) -> ColumnElement[bool]:
    return (table.c.tenant == tenant) & (table.c.conversation == conversation)


def _steps(connection: Connection, tenant: str, conversation: str) -> Iterator[TranscriptStep]:
    """Up to any that is damaged, since each builds on the one before."""
    changes = select(transcript_steps.c.change).where(of(transcript_steps, tenant, conversation))
    try:
        yield from map(decode_step, connection.scalars(changes.order_by(transcript_steps.c.step)).all())
    except msgspec.DecodeError:
        log.warning("the transcript of %s ends early, at a call whose row is damaged", conversation)


def _renew(connection: Connection, tenant: str, digests: Iterable[bytes], used_s: float) -> None:
    texts = transcript_texts.c
    renewal = transcript_texts.update().where(texts.tenant == tenant, texts.used_s < used_s)
    for chunk in chunks(sorted(set(digests))):
        connection.execute(renewal.where(texts.digest.in_(chunk)).values(used_s=used_s))
