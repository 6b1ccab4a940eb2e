"""Rows as aligned columns, for a terminal."""

from collections.abc import Mapping, Sequence


def table(columns: Sequence[str], rows: Sequence[Mapping[str, object]]) -> str:
    from gateway.protocol.names import printable

    def cell(value: object) -> str:
        text = ",".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
        return printable(text) or "-"

    lines = [[name.upper() for name in columns], *([cell(row[name]) for name in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
