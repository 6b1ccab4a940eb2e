"""Reading a workload's file: JSON lines or one JSON document, gzipped or not."""

import gzip
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from bench.errors import BenchError

T = TypeVar("T")


class Record(NamedTuple):
    place: str
    text: str

    def read(self, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(self.text, type=shape)
        except (msgspec.DecodeError, RecursionError) as error:
            raise BenchError(f"{self.place}: {error}") from None


def records(path: Path) -> Iterator[Record]:
    """Those of a file, or of the `.json` files in a folder, which is how WEKA's traces are published."""
    if path.is_dir():
        for file in sorted(path.glob("*.json")):
            yield from records(file)
        return
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as text:
            if path.name.removesuffix(".gz").endswith(".json"):
                yield Record(str(path), text.read())
            else:
                yield from (
                    Record(f"{path}, line {n}", line) for n, line in enumerate(text, 1) if line.strip()
                )
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise BenchError(f"cannot read {path}: {error}") from None
