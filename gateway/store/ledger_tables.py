"""The ledger's tables: a row for each call, the rollups that reports read, and transcripts.

A `day` or an `hour` counts from the epoch, in UTC. In a key, an absent name is the empty string.
"""

from typing import Any, get_args, get_type_hints

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, LargeBinary, Table, Text

from gateway.store.entry import Entry
from gateway.store.tables import metadata

HOUR_S = 3600
DAY_S = 24 * HOUR_S


def _kind(hint: Any) -> tuple[type, bool]:
    options = get_args(hint) or (hint,)
    return next((kind for kind in (bool, int, float) if kind in options), str), type(None) in options


# For each field of an entry, its type and whether it may be None.
FIELDS = {name: _kind(hint) for name, hint in get_type_hints(Entry).items()}
_TYPES: dict[type, Any] = {bool: Boolean, int: BigInteger, float: Double, str: Text, bytes: LargeBinary}

GPU_SECONDS = ("gpu_s", "gpu_prefill_s", "gpu_decode_s")
IDLE_MEASURES = ("gpu_s", "cost", "unpriced_gpu_s")
_GPU_MEASURES = (*GPU_SECONDS, "metered_calls", "cost", "unpriced_gpu_s")
# What is summed: `calls`, and then attributes of an entry.
MEASURES = (
    "calls",
    "input_tokens",
    "cached_tokens",
    "ram_tokens",
    "disk_tokens",
    "cache_write_tokens",
    "output_tokens",
    "distinct_tokens",
    "head_tokens",
    "capped_tokens",
    "cut_tokens",
    "lost_tokens",
    "would_save_tokens",
    "would_remove_tokens",
    "would_save_eager_tokens",
    "prefill_s",
    "saved_s",
    "lost_s",
    "reload_s",
    *_GPU_MEASURES,
)
BRIEF_MEASURES = (
    "calls",
    "input_tokens",
    "cached_tokens",
    "output_tokens",
    "distinct_tokens",
    "prefill_s",
    "saved_s",
    "lost_s",
    *_GPU_MEASURES,
)

_TEXT = {"facet", "value", "tenant", "model", "cause", "place", "head", "conversation", "name", "id", "worst"}
_BYTES = {"digest", "body", "latest", "change"}
# An older gateway writes its rows without these.
_DEFAULTS = dict.fromkeys(
    (
        "ram_tokens",
        "disk_tokens",
        "reload_s",
        "would_remove_tokens",
        "would_save_eager_tokens",
        "metered_turns",
        "worst_s",
        "worst_tokens",
        *_GPU_MEASURES,
    ),
    "0",
) | {"worst": ""}


def is_fractional(measure: str) -> bool:
    return measure.endswith("_s") or measure == "cost"


def _column(name: str, kind: type | None = None, nullable: bool = False, **options: Any) -> Column[Any]:
    kind = kind or (
        str if name in _TEXT else bytes if name in _BYTES else float if is_fractional(name) else int
    )
    default = None if nullable else _DEFAULTS.get(name)
    return Column(name, _TYPES[kind], nullable=nullable, server_default=default, **options)


def _table(
    name: str, key: str, *columns: str, indexes: tuple[str, ...] = (), small_rows: bool = True
) -> Table:
    return Table(
        name,
        metadata,
        *(_column(column, primary_key=True, autoincrement=False) for column in key.split()),
        *map(_column, columns),
        *(Index(f"ix_{name}_{index.split()[-1]}", *index.split()) for index in indexes),
        sqlite_with_rowid=not small_rows,
    )


calls = Table(
    "ledger_calls",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    *(
        _column(name, kind, optional, index=name in ("at_s", "tenant", "conversation"))
        for name, (kind, optional) in FIELDS.items()
    ),
)

# Each call is summed under the facet `all`, and under each other facet that it has a value for.
days = _table("ledger_days", "facet day tenant model value", *MEASURES)
hours = _table("ledger_hours", "hour tenant model", *BRIEF_MEASURES)
# `conversation` is the latest to have missed so, and `worst` the one with the call that lost most.
misses = _table(
    "ledger_misses",
    "cause place day tenant model",
    *("calls", "lost_tokens", "lost_s", "conversation", "worst_s", "worst_tokens", "worst"),
)
heads = _table(
    "ledger_heads", "head tenant model day", "calls", "head_tokens", indexes=("day tenant model head_tokens",)
)
# A turn or a conversation is filed under the day and model of its latest call.
turns = _table(
    "ledger_turns",
    "conversation tenant turn",
    *("day", "model", "last_s", "rounds", *BRIEF_MEASURES),
    indexes=("day tenant model input_tokens",),
)
rounds = _table("ledger_rounds", "rounds day tenant model", "turns", "metered_turns")
conversations = _table(
    "ledger_conversations",
    "conversation tenant",
    *("day", "model", "last_s", "first_s", "name", "turns", *BRIEF_MEASURES),
    indexes=("day tenant model input_tokens", "day tenant model last_s"),
)
# A resumed session gives an old conversation a new name.
names = _table("ledger_names", "name tenant conversation", "last_s", indexes=("last_s",))

idle = _table("ledger_idle", "day model", *IDLE_MEASURES)

# Batches that are committed, and whose files may still be in a spill folder.
batches = _table("ledger_batches", "id", "loaded_s")
# By the hash of a tenant's name: its calls up to this time are not to be stored.
forgotten = _table("ledger_forgotten", "digest", "until_s")

# No call used a transcript's row later than its `used_s`.
transcripts = _table(
    "transcripts", "tenant conversation", "steps", "used_s", "latest", indexes=("used_s",), small_rows=False
)
transcript_steps = _table(
    "transcript_steps", "tenant conversation step", "used_s", "change", indexes=("used_s",), small_rows=False
)
transcript_texts = _table(
    "transcript_texts", "tenant digest", "used_s", "body", indexes=("used_s",), small_rows=False
)
