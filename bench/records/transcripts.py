"""Every transcript in a gateway's data folder."""

from collections.abc import Iterator
from pathlib import Path

from bench.errors import BenchError
from bench.records.json_file import Record
from gateway.ledger.reports import questions
from gateway.ledger.reports.explain import NotFound
from gateway.store.folder import StoreError, existing_database, uses_postgresql
from gateway.store.sqlite import FILE


def is_data_folder(folder: Path) -> bool:
    return uses_postgresql(folder) or (folder / FILE).is_file()


def transcript_records(folder: Path) -> Iterator[Record]:
    if uses_postgresql(folder):
        raise BenchError(
            f"the gateway of {folder} keeps its transcripts in PostgreSQL; save them with "
            "`warmline explain --transcript --config FILE > transcripts.jsonl`, and give that file"
        )
    try:
        with existing_database(folder) as database:
            for number, line in enumerate(questions.transcript(database, {}), 1):
                yield Record(f"{folder}, line {number} of its transcripts", line.strip())
    except (StoreError, NotFound) as error:
        raise BenchError(f"{folder}: {error}") from None
