"""What admins have changed in the fleet that the settings name."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import sqlalchemy

from gateway.store.sql import put
from gateway.store.tables import replicas

State = Literal["open", "cordoned", "removed"]


class StoredReplica(NamedTuple):
    url: str
    state: State
    added: bool


def stored_replicas(database: sqlalchemy.Engine) -> Sequence[StoredReplica]:
    with database.connect() as connection:
        return [StoredReplica(*row) for row in connection.execute(replicas.select().order_by(replicas.c.url))]


def keep_replica(database: sqlalchemy.Engine, replica: StoredReplica) -> None:
    with database.begin() as connection:
        put(connection, replicas, [replica])


def forget_replica(database: sqlalchemy.Engine, url: str) -> None:
    with database.begin() as connection:
        connection.execute(replicas.delete().where(replicas.c.url == url))
