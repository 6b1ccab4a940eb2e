"""The checks of a pooling model: whether it answers, and whether its replicas answer alike."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import httpx
import msgspec

from gateway.protocol.model_tasks import TASK_PATHS, Task, in_order, sample_task
from gateway.upstream.replicas.health import ModelCard, Replica
from serving.doctor.findings import Finding

_TEXT = "The harbour was quiet, and the boats were in."
# As a share of the output's length. Another precision or GPU moves it by a few hundredths at most.
_MOST_DISTANCE = 0.1


class Pooled(NamedTuple):
    task: Task
    # JSON has null for a value that overflowed.
    values: list[float | None]


class _Item(msgspec.Struct):
    embedding: object = None
    probs: object = None
    data: object = None


class _Answer(msgspec.Struct):
    data: list[_Item]


def _flat(value: object) -> list[float | None]:
    if isinstance(value, list):
        return [number for each in value for number in _flat(each)]
    return [value if isinstance(value, int | float) else None]


async def pool_sample(http: httpx.AsyncClient, replica: Replica, model: str) -> Pooled:
    """Raises `httpx.HTTPError` or `msgspec.DecodeError`."""
    task = sample_task(replica.tasks) or "pooling"
    response = await http.post(
        replica.server_url + TASK_PATHS[task][0], json={"model": model, "input": _TEXT}
    )
    items = msgspec.json.decode(response.raise_for_status().content, type=_Answer).data
    return Pooled(task, _flat([item.embedding or item.probs or item.data for item in items]))


def judge_pooled(pooled: Pooled, replica: Replica, card: ModelCard) -> Finding:
    if not pooled.values or None in pooled.values:
        message = "It answers with values that are not numbers."
        return Finding("pooling", "fault", message, "Give it a wider --dtype, such as bfloat16 or float32.")
    limit = f" of up to {card.max_model_len:,} tokens" if card.max_model_len else ""
    tasks, size = ", ".join(in_order(replica.tasks)), len(pooled.values)
    return Finding(
        "pooling", "ok", f"Its tasks are {tasks}. An input{limit} gives a vector of size {size:,}."
    )


def judge_outputs(outputs: Mapping[str, Pooled]) -> list[Finding]:
    """By replica. Vectors from unlike ones would share an index, and no call would fail."""
    (first, expected), *others = outputs.items()
    if not (unlike := [url for url, pooled in others if not _are_alike(expected, pooled)]):
        return []
    message = f"One input gets another output on {', '.join(unlike)} than on {first}."
    return [Finding("outputs", "fault", message, "Give each the same model revision and --pooler-config.")]


def _are_alike(one: Pooled, other: Pooled) -> bool:
    if (one.task, len(one.values)) != (other.task, len(other.values)):
        return False
    ones, others = ([value or 0.0 for value in each.values] for each in (one, other))
    return math.dist(ones, others) <= _MOST_DISTANCE * max(math.hypot(*ones), math.hypot(*others))
