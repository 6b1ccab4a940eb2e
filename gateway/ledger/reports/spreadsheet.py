"""The usage report as CSV. Names come from clients, so none may run as a formula."""

import csv
import io
from typing import Any

from gateway.ledger.reports.table import Report
from gateway.protocol.names import printable

# For scripts that read by position, these come last in a CSV, in the order in which they were added.
_LATER_COLUMNS = (
    "ram_tokens",
    "disk_tokens",
    "reload_s",
    "would_remove_tokens",
    "shortened_calls",
    "would_save_eager_tokens",
    *("gpu_s", "gpu_prefill_s", "gpu_decode_s", "metered_calls", "cost", "unpriced_gpu_s", "gpu_s_per_turn"),
    "cost_per_turn",
)
# No tenant can have this name.
IDLE = "_idle"


def usage_csv(report: Report, with_idle: bool = False) -> str:
    """A row for each group, and none for the total, so that a column can be summed."""
    by, rows = report["by"].split(","), report["groups"]
    columns = list(rows[0]) if rows else [*by, *report["total"]]
    if with_idle and report.get("idle"):
        rows = [*rows, *(each | {"tenant": IDLE} for each in report["idle"]["groups"])]
    columns.sort(key=lambda name: _LATER_COLUMNS.index(name) if name in _LATER_COLUMNS else -1)
    output = io.StringIO()
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([columns, *([_inert(row.get(name)) for name in columns] for row in rows)])
    return output.getvalue()


def _inert(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) else text
