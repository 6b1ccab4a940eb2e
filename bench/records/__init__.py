"""A workload's records, from a file, a folder of files or a gateway's data folder."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from bench.errors import BenchError
from bench.records import mini_swe_agent, tau_bench
from bench.records.json_file import Record, file_records

__all__ = ["CONVERSATIONS", "MOONCAKE", "WEKA", "Record", "open_records", "records"]

MOONCAKE, WEKA, CONVERSATIONS = "Mooncake trace", "WEKA trace", "conversations"
_KINDS = {
    "input_length": MOONCAKE,
    "requests": WEKA,
    "messages": CONVERSATIONS,
    "conversations": CONVERSATIONS,
}


def open_records(path: Path) -> tuple[str, Iterator[Record]]:
    """What the file holds, as told from its first record's fields, and every record."""
    rest = records(path)
    if (first := next(rest, None)) is None:
        raise BenchError(f"{path} holds no JSON file with a record" if path.is_dir() else f"{path} is empty")
    for name, kind in _KINDS.items():
        if first.has(name):
            return kind, chain([first], rest)
    raise BenchError(
        f"{first.place}: expected `messages` (OpenAI, mini-swe-agent), `traj` (τ-bench), `conversations` "
        "(ShareGPT), `input_length` (Mooncake) or `requests` (WEKA)"
    )


def records(path: Path) -> Iterator[Record]:
    """Those of τ-bench and mini-swe-agent come in OpenAI's format."""
    if not path.is_dir():
        return _converted(path)
    # Only a folder needs the store's code, which is slow to import.
    from bench.records.transcripts import is_data_folder, transcript_records

    if is_data_folder(path):
        return transcript_records(path)
    # mini-swe-agent writes a folder for each task, beside its predictions and logs.
    files = _named(path.rglob("*.traj.json*"), ".json") or _named(path.iterdir(), ".json", ".jsonl")
    return chain.from_iterable(map(_converted, files))


def _named(paths: Iterator[Path], *endings: str) -> list[Path]:
    return sorted(
        each for each in paths if each.name.lower().removesuffix(".gz").endswith(endings) and each.is_file()
    )


def _converted(path: Path) -> Iterator[Record]:
    rest = file_records(path)
    if (first := next(rest, None)) is None:
        return
    every = chain([first], rest)
    if first.has("traj"):
        yield from tau_bench.converted(list(every), path)
    else:
        yield from map(mini_swe_agent.converted, every) if first.has("trajectory_format") else every
