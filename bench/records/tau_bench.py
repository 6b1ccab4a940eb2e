"""τ-bench's results, as conversations in OpenAI's format.

They do not list the tools, which are longer than the system prompt. A clone of τ-bench has them in its code.
"""

import ast
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from bench.errors import BenchError
from bench.records.json_file import Record
from bench.workloads.model import Message, Tool

_DOMAINS = Path("tau_bench", "envs")
# The rest is LiteLLM's own, and mostly null.
_SENT = ("role", "content", "name", "tool_calls", "tool_call_id")


class _Result(Struct):
    traj: list[Message]


def converted(records: Sequence[Record], file: Path) -> Iterator[Record]:
    runs = [record.read(_Result).traj for record in records]
    used = {str(each.get("name")) for run in runs for each in run if each.get("role") == "tool"}
    tools = _tools_for(used, file) if used else []
    for record, run in zip(records, runs, strict=True):
        messages = [{name: each[name] for name in _SENT if each.get(name) is not None} for each in run]
        yield Record(record.place, msgspec.json.encode({"tools": tools, "messages": messages}))


def _tools_for(used: set[str], file: Path) -> list[Tool]:
    """Those of the domain that has most of the ones used, since a model sometimes makes one up."""
    clones = (folder for folder in file.resolve().parents if (folder / _DOMAINS).is_dir())
    folders = sorted((clone / _DOMAINS).glob("*/tools")) if (clone := next(clones, None)) else []
    domains = [
        dict(tool for code in sorted(each.glob("*.py")) for tool in _defined(code)) for each in folders
    ]
    tools = max(domains, key=lambda each: len(used & each.keys()), default={})
    if not used & tools.keys():
        raise BenchError(
            f"{file} does not list its tools, and no folder above it has them in {_DOMAINS}; "
            "give the file inside a clone of github.com/sierra-research/tau-bench"
        )
    return list(tools.values())


def _defined(code: Path) -> Iterator[tuple[str, Tool]]:
    """Each tool's `get_info` returns its schema as a literal. The code is parsed, and never run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(code.read_bytes())
        for node in ast.walk(tree):
            match node:
                case ast.FunctionDef(name="get_info", body=[*_, ast.Return(value=ast.expr() as schema)]):
                    tool = ast.literal_eval(schema)
                    yield tool["function"]["name"], tool
    except (OSError, SyntaxError, ValueError, LookupError, TypeError) as error:
        raise BenchError(f"cannot read a tool's schema from {code}: {error}") from None
