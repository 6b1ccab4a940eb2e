"""Reading one file: JSON lines, an array or one document, gzipped or not."""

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


class Record(NamedTuple):
    place: str
    text: bytes

    def read(self, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(self.text, type=shape)
        except (msgspec.DecodeError, RecursionError) as error:
            raise BenchError(f"{self.place}: {error}") from None

    def has(self, field: str) -> bool:
        return field in self.read(dict[str, msgspec.Raw])


def file_records(path: Path) -> Iterator[Record]:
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
