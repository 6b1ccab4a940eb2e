"""Make an entry storable. Its names come from clients and its counts from engines: either can be absurd."""

import hashlib
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any

from msgspec import Meta, ValidationError, convert, defstruct

from gateway.store.entry import Entry
from gateway.store.ledger_tables import FIELDS

# Four of these fit a PostgreSQL index entry.
_MAX_TEXT_BYTES = 512
# Far beyond any real count, and small enough that sums cannot overflow.
_MAX_NUMBER = 2**32
_MAX_TIME_S = 2**35
_CLEAN: dict[type, Any] = {
    str: Annotated[str, Meta(max_length=_MAX_TEXT_BYTES, pattern=r"\A[\x01-\x7f]*\Z")],
    int: Annotated[int, Meta(gt=-_MAX_NUMBER, lt=_MAX_NUMBER)],
    float: Annotated[float, Meta(gt=-_MAX_NUMBER, lt=_MAX_NUMBER)],
    bool: bool,
}
# An entry that needs no cleaning, as nearly all do.
_CleanEntry: Any = defstruct(
    "CleanEntry",
    [(name, _CLEAN[kind] | None if optional else _CLEAN[kind]) for name, (kind, optional) in FIELDS.items()],
    bases=(Entry,),
)
_NUMBER = (int, float)


def clean_text(text: str) -> str:
    if len(text) <= _MAX_TEXT_BYTES and text.isascii() and "\0" not in text:
        return text
    data = text.replace("\0", "\ufffd").encode(errors="replace")
    if len(data) <= _MAX_TEXT_BYTES:
        return data.decode()
    # The hash keeps long names apart.
    return f"{data[: _MAX_TEXT_BYTES - 20].decode(errors='ignore')}~{hashlib.sha256(data).hexdigest()[:16]}"


def clean_entry(values: Mapping[str, Any]) -> Entry:
    """A number that cannot be true is stored as 0, and its row as estimated."""
    with suppress(ValidationError):
        entry: Entry = convert(values, _CleanEntry)
        if entry.at_s >= 0:
            return entry
    cleaned: dict[str, Any] = {}
    doubtful = False
    for name, (kind, _) in FIELDS.items():
        if (value := values.get(name)) is None:
            continue
        if kind is str:
            cleaned[name] = clean_text(str(value))
        elif name == "at_s":
            cleaned[name] = value if isinstance(value, _NUMBER) and 0 <= value < _MAX_TIME_S else time.time()
        elif isinstance(value, _NUMBER) and abs(value) < _MAX_NUMBER:
            cleaned[name] = kind(value)
        else:
            doubtful = True
    entry = Entry(**cleaned)
    entry.estimated |= doubtful
    return entry
