"""Tables and figures for a terminal. Names come from clients, so they must stay text."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from math import floor, log10
from typing import Any

from rich.cells import cell_len

from gateway.protocol.names import printable
from gateway.store.ledger_tables import GPU_SECONDS

Report = Mapping[str, Any]

TIERS = {"ram_tokens": "RAM", "disk_tokens": "disk"}
# Any other column is headed by its name, less `_tokens`.
_HEADINGS = {key: f"From {tier}" for key, tier in TIERS.items()} | {
    "gpu_s": "GPU s",
    "gpu_s_per_turn": "GPU s/turn",
    "cost_per_turn": "Cost/turn",
    "gpu_prefill_s": "GPU prefill s",
    "gpu_decode_s": "GPU decode s",
    "lost_tokens": "Lost tokens",
    "size_tokens": "Tokens",
    "rounds_median": "Rounds",
    "rounds_p95": "p95",
    "share": "Of input",
    "time": "Time (UTC)",
}


class Figure(str):
    """Text that is aligned as a number."""


def table(columns: Sequence[str], rows: Sequence[Report]) -> str:
    plain = {key: key.removesuffix("_tokens").replace("_", " ").capitalize() for key in columns}
    cells = [[_HEADINGS.get(key, plain[key]) for key in columns]]
    cells += ([_cell_of(row, key) for key in columns] for row in rows)
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    numeric = [any(isinstance(row.get(key), int | float | Figure) for row in rows) for key in columns]

    def padded(text: str, width: int, right: bool) -> str:
        space = " " * (width - cell_len(text))
        return space + text if right else text + space

    return "\n".join("  ".join(map(padded, line, widths, numeric)).rstrip() for line in cells)


def _cell_of(row: Report, key: str) -> str:
    """With --url, an older gateway may be the one that answers."""
    value = row.get(key)
    if value is None and key in GPU_SECONDS:
        return "unknown"
    return money(value) if key.startswith("cost") and isinstance(value, float) else cell(value)


def money(amount: float) -> str:
    """A turn can cost far less than a cent."""
    return f"{amount:,.2f}" if amount >= 1 or not amount else f"{amount:.{min(9, 2 - floor(log10(amount)))}f}"


def cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}" if value < 100 else f"{value:,.0f}"
    return "-" if value is None else printable(value) if isinstance(value, str) else f"{value:,}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def utc_time(at_s: float) -> str:
    return datetime.fromtimestamp(at_s, UTC).strftime("%Y-%m-%d %H:%M:%S")


def printable_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))
