"""What can be asked of the ledger. Commands and admin routes both come through here."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, inspect, structs
from sqlalchemy import Engine

from gateway.ledger.reports.explain import BadQuery, Explain, TranscriptReport
from gateway.ledger.reports.overview import Conversations, Misses, ReplicaUsage, Series
from gateway.ledger.reports.scope import Report
from gateway.ledger.reports.usage import UsageReport
from gateway.store.sql import snapshot

T = TypeVar("T", bound=Struct)

REPORTS: dict[str, type[UsageReport | Series | Misses | Conversations | ReplicaUsage | Explain]] = {
    "usage": UsageReport,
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
    return _parsed(parameters, TranscriptReport).lines(database)


def _parsed(parameters: Mapping[str, Any], kind: type[T]) -> T:
    try:
        return msgspec.convert(dict(parameters), kind, strict=False)
    except msgspec.ValidationError as error:
        # What is left is the question's own error, such as one about a day.
        raise BadQuery(next(_parameter_errors(parameters, kind), str(error))) from None


def _parameter_errors(parameters: Mapping[str, Any], kind: type[Struct]) -> Iterator[str]:
    fields = {field.name: field for field in structs.fields(kind)}
    for name, value in parameters.items():
        if name not in fields:
            yield f"`{name}` is not a parameter here; it takes {', '.join(fields) or 'none'}"
            continue
        try:
            msgspec.convert(value, fields[name].type, strict=False)
        except msgspec.ValidationError:
            yield f"`{name}` must be {_in_words(fields[name].type)}"
    for name, field in fields.items():
        if field.required and name not in parameters:
            yield f"`{name}` is required"


def _in_words(kind: Any) -> str:
    match inspect.type_info(kind):
        case inspect.LiteralType(values=values):
            return f"one of {', '.join(map(str, values))}"
        case inspect.IntType(ge=least, le=most):
            return f"a whole number from {least} to {most}"
        case inspect.UnionType(types=(inspect.FloatType(), _)):
            return "a number, 0 or more"
        case _:
            return "text"
