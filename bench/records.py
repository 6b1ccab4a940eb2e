"""Reading a workload's file: JSON lines, an array or one document, gzipped or not."""

import gzip
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from bench.errors import BenchError
from gateway.protocol.jsontext import mend_surrogates

T = TypeVar("T")

MOONCAKE, WEKA, CONVERSATIONS = "Mooncake trace", "WEKA trace", "conversations"
_KINDS = {
    "input_length": MOONCAKE,
    "requests": WEKA,
    "messages": CONVERSATIONS,
    "conversations": CONVERSATIONS,
}


class Record(NamedTuple):
    place: str
    text: bytes

    def read(self, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(self.text, type=shape)
        except (msgspec.DecodeError, RecursionError) as error:
            raise BenchError(f"{self.place}: {error}") from None


def open_records(path: Path) -> tuple[str, Iterator[Record]]:
    """What the file holds, as told from its first record's fields, and every record."""
    rest = records(path)
    if (first := next(rest, None)) is None:
        raise BenchError(f"{path} is empty")
    fields = first.read(dict[str, msgspec.Raw])
    for name, kind in _KINDS.items():
        if name in fields:
            return kind, chain([first], rest)
    raise BenchError(
        f"{first.place}: expected `messages` (OpenAI), `conversations` (ShareGPT), `input_length` (Mooncake) "
        "or `requests` (WEKA)"
    )


def records(path: Path) -> Iterator[Record]:
    """Those of a file, or of the JSON files in a folder, which is how WEKA's traces are published."""
    if path.is_dir():
        for file in sorted(path.iterdir()):
            if file.name.lower().removesuffix(".gz").endswith((".json", ".jsonl")) and file.is_file():
                yield from records(file)
        return
    opened = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        # A bad byte is kept until its line's number is known.
        with opened(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as text:
            yield from _records(path, (_encoded(path, *each) for each in enumerate(text, 1)))
    except (OSError, EOFError, zlib.error) as error:
        raise BenchError(f"cannot read {path}: {error}") from None


def _encoded(path: Path, number: int, line: str) -> bytes:
    try:
        return mend_surrogates(line.encode())
    except UnicodeEncodeError:
        raise BenchError(
            f"{path}, line {number}: this is not UTF-8 text, nor a gzip of it named .gz"
        ) from None


def _records(path: Path, lines: Iterator[bytes]) -> Iterator[Record]:
    filled = ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
    if (first := next(filled, None)) is None:
        return
    _, opening = first
    if opening.startswith(b"["):
        items = Record(str(path), b"".join([opening, *lines])).read(list[msgspec.Raw])
        yield from (Record(f"{path}, item {number}", bytes(item)) for number, item in enumerate(items, 1))
    elif not opening.endswith(b"}") and ".jsonl" not in path.name.lower():
        yield Record(str(path), b"".join([opening, *lines]))
    else:
        yield from (Record(f"{path}, line {number}", line) for number, line in chain([first], filled))
