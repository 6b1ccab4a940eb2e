"""A result as plain text that fits 80 columns, on a terminal or in a pipe."""

import textwrap
from collections.abc import Sequence

from bench.summary import Comparison, Pair, Result

WIDTH = 80
_LABEL_WIDTH = 10


def render(result: Result) -> str:
    setting, device = result.setting, result.setting.device
    sections = [_by_step(comparison, device) for comparison in result.comparisons]
    rows = [_row(comparison.workload.name, comparison.per_turn, device) for comparison in result.comparisons]
    sections.append("\n".join(["Per turn", *_table("", device, rows)]))
    sections.append("\n".join(_wrap(_verdict(comparison, device)) for comparison in result.comparisons))
    busy = (
        "GPU seconds are NVML's busy time, summed over the GPUs."
        if device == "GPU"
        else "No GPU was used: CPU seconds are the engine's, summed over its threads."
    )
    sections.append(
        _wrap(f"Measured on {setting.engine}, {setting.model}, {setting.hardware}.")
        + "\n"
        + _wrap(
            f"One run through the gateway, one call at a time, {setting.output_tokens} output tokens a call. "
            '"Off" and "on" are the prefix cache. '
            f"Token counts and prefill seconds are the engine's own. {busy}"
        )
    )
    return "\n\n".join(sections)


def _by_step(comparison: Comparison, device: str) -> str:
    workload = comparison.workload
    rows = [_row(str(number), step, device) for number, step in enumerate(comparison.steps, 1)]
    *body, total = _table(
        workload.step.capitalize(), device, [*rows, _row("Total", comparison.total, device)]
    )
    return "\n".join([f"{workload.name}: {workload.description}", *body, "-" * len(total), total])


def _row(label: str, pair: Pair, device: str) -> list[str]:
    off, on = pair.off, pair.on
    tokens = (on.sent_tokens, off.prefilled_tokens, on.prefilled_tokens)
    seconds = (off.prefill_s, on.prefill_s, pair.saved_s, off.busy_s, on.busy_s)
    decimals = 3 if device == "GPU" else 2  # A cached prefill on a GPU takes milliseconds.
    return [
        label,
        *(f"{count:,.0f}" for count in tokens),
        *("n/a" if figure is None else f"{figure:z.{decimals}f}" for figure in seconds),
    ]


def _table(label: str, device: str, rows: Sequence[list[str]]) -> list[str]:
    groups = [("", [label]), ("Tokens", ["sent"]), ("Prefilled", ["off", "on"])]
    groups += [("Prefill seconds", ["off", "on", "saved"]), (f"{device} seconds", ["off", "on"])]
    widths = [_LABEL_WIDTH, 10, 10, 9, 8, 8, 8, 9, 8]
    heading, first = "", 0
    for title, columns in groups:
        heading += title.rjust(sum(widths[first : first + len(columns)]))
        first += len(columns)

    def line(cells: list[str]) -> str:
        figures = (f" {cell}".rjust(width) for cell, width in zip(cells[1:], widths[1:], strict=True))
        return cells[0].ljust(_LABEL_WIDTH) + "".join(figures)

    names = [name for _, columns in groups for name in columns]
    return [heading, line(names), "-" * sum(widths), *map(line, rows)]


def _verdict(comparison: Comparison, device: str) -> str:
    pair = comparison.per_turn
    off, on = pair.off, pair.on
    share = f" ({pair.saved_s / off.prefill_s:.0%})" if off.prefill_s else ""
    verdict = f"{comparison.workload.name}: the cache saves {pair.saved_s:z.2f} s of prefill a turn{share}"
    if off.busy_s is not None and on.busy_s is not None:
        verdict += f"; {device} seconds go from {off.busy_s:.2f} to {on.busy_s:.2f}"
    if off.joules is not None and on.joules is not None:
        verdict += f"; joules from {off.joules:,.0f} to {on.joules:,.0f}"
    return f"{verdict}."


def _wrap(text: str) -> str:
    return textwrap.fill(text, WIDTH, break_on_hyphens=False, break_long_words=False)
