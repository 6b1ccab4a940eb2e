"""What can be asked of the ledger. Commands and admin routes both come through here."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec
from sqlalchemy import Engine

from gateway.ledger.explain import BadQuestion, Explain, Transcript
from gateway.ledger.overview import Conversations, Misses, ReplicaUsage, Series
from gateway.ledger.scope import Report
from gateway.ledger.usage import Usage
from gateway.store.sql import snapshot

T = TypeVar("T")

REPORTS: dict[str, type[Usage | Series | Misses | Conversations | ReplicaUsage | Explain]] = {
    "usage": Usage,
    "series": Series,
    "misses": Misses,
    "conversations": Conversations,
    "replica-usage": ReplicaUsage,
    "explain": Explain,
}


def report(database: Engine, name: str, parameters: Mapping[str, Any]) -> Report:
    question = _parsed(parameters, REPORTS[name])
    with snapshot(database) as connection:
        return question.answer(connection)


def transcript(database: Engine, parameters: Mapping[str, Any]) -> Iterator[bytes]:
    return _parsed(parameters, Transcript).lines(database)


def _parsed(parameters: Mapping[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(parameters), kind, strict=False)
    except msgspec.ValidationError as error:
        raise BadQuestion(
            str(error).replace("`$.", "`").replace("Object contains", "The query has")
        ) from None
