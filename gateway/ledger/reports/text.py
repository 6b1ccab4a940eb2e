"""Reports as plain text and as CSV. Names come from clients, so they must stay text."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from rich.cells import cell_len

from gateway.protocol.names import printable

Report = Mapping[str, Any]

_USAGE_COLUMNS = ("calls", "input_tokens", "cached_tokens", "distinct_tokens", "output_tokens")
_TIME_COLUMNS = ("prefill_s", "saved_s", "lost_s")
_TURN_COLUMNS = ("conversation", "tenant", "turn", "rounds", "input_tokens", "distinct_tokens", "prefill_s")
_HEAD_COLUMNS = ("head", "tenant", "model", "size_tokens", "calls", "share")
_CALL_COLUMNS = ("turn", "round", "replica", "input_tokens", "cached_tokens", "output_tokens", "prefill_s")
_TIERS = {"ram_tokens": "RAM", "disk_tokens": "disk"}
# Any other column is headed by its name, less `_tokens`.
_HEADINGS = {key: f"From {tier}" for key, tier in _TIERS.items()} | {
    "lost_tokens": "Lost tokens",
    "size_tokens": "Tokens",
    "rounds_median": "Rounds",
    "rounds_p95": "p95",
    "share": "Of input",
    "time": "Time (UTC)",
}
_NOT_CACHED = ("input_tokens", "distinct_tokens", "prefill_s")
# For scripts that read by position, these come last in a CSV, in the order in which they were added.
_LATER_COLUMNS = (
    "ram_tokens",
    "disk_tokens",
    "reload_s",
    "would_remove_tokens",
    "shortened_calls",
    "would_save_eager_tokens",
)
_OWN_WORK = {"summary": "Written summaries", "warm": "Warmed cuts"}


def usage_text(report: Report) -> str:
    by, total = report["by"], report["total"]
    if not total["calls"]:
        return "The ledger has no calls" + (" that match." if any(report["scope"].values()) else " yet.")
    groups = [each | {"removed": _removed(each)} for each in (*report["groups"], total | {by: "Total"})]
    optional = [key for key in (*_TIERS, "removed") if groups[-1].get(key)]
    last = ["lost_tokens"] if by == "cause" else ["rounds_median", "rounds_p95"]
    columns = [by, *_USAGE_COLUMNS, *_TIME_COLUMNS, *optional, *last]
    sections = [_table(columns, groups), _lines(_findings(report))]
    if turns := report["heaviest_turns"]:
        sections.append("Heaviest turns\n" + _table(_TURN_COLUMNS, turns))
    if heads := [head | {"share": _Figure(f"{head['share']:.1%}")} for head in report["largest_heads"]]:
        sections.append("Largest heads (system prompt and tools)\n" + _table(_HEAD_COLUMNS, heads))
    return "\n\n".join(sections)


def _findings(report: Report) -> Iterable[str]:
    total = report["total"]
    # No cache could have served these, so they stay out of its figures.
    tasks = report.get("tasks", {})
    total = total | {name: total[name] - sum(part[name] for part in tasks.values()) for name in _NOT_CACHED}
    read, distinct, cached = (total[f"{name}_tokens"] for name in ("input", "distinct", "cached"))
    if read:
        times = f", so each was read {read / distinct:,.1f} times" if distinct else ""
        yield f"Tokens read: {read:,}, of which {distinct:,} were distinct{times}."
        yield f"Tokens prefilled: {read - cached:,}. The cache served {cached / read:.1%}."
        # With --url, an older gateway may be the one that answers.
        ram, disk = total.get("ram_tokens", 0), total.get("disk_tokens", 0)
        if ram or disk:
            tiers = f"{cached - ram - disk:,} from the GPU, {ram:,} from RAM and {disk:,} from disk"
            yield f"Cached tokens, as modelled: {tiers}. Reloading took {_cell(total['reload_s'])} s."
        yield (
            f"Prefill, as modelled: {_cell(total['prefill_s'])} s spent, {_cell(total['lost_s'])} s of it on "
            f"misses; {_cell(total['saved_s'])} s saved by the cache."
        )
        yield from _removals(report)
    if total["turns"]:
        rounds = f"median {total['rounds_median']}, 95th percentile {total['rounds_p95']}"
        yield f"Rounds a turn: {rounds}, over {_count(total['turns'], 'turn')}."
    if tasks:
        used = (
            f"{task} ({_count(part['calls'], 'call')}, {part['input_tokens']:,} tokens)"
            for task, part in tasks.items()
        )
        yield f"In the table only, since they generate nothing: {', '.join(used)}."
    parts = {label: report["own_work"][kind] for kind, label in _OWN_WORK.items()}
    for label, part in (parts | {"Estimated, not counted by an engine": report["estimated"]}).items():
        if part["calls"]:
            tokens = f"{part['input_tokens']:,} input and {part['output_tokens']:,} output tokens"
            yield f"{label}: {_count(part['calls'], 'call')}, {tokens} of the total."
    for label, counts in (
        ("Calls that did not end well", report["outcomes"]),
        ("Guards tripped", report["guards"]),
    ):
        if counts:
            yield f"{label}: {', '.join(f'{name} ({calls:,})' for name, calls in counts.items())}."
    if (observed := report["observed"])["calls"]:
        tokens = observed["would_save_tokens"]
        effect = f"{tokens:,} more" if tokens >= 0 else f"{-tokens:,} fewer"
        yield (
            f"Observed in {_count(observed['calls'], 'call')}: with the edits, the cache would have saved "
            f"{effect} tokens of prefill."
        )
        if (eager_tokens := observed.get("would_save_eager_tokens", 0)) > max(0, tokens):
            yield f"With the `eager` policy's repairs too, that would be {eager_tokens:,} in all."
        if tokens := observed.get("would_remove_tokens"):
            yield f"Apart from that, the edits would have removed {tokens:,} tokens of text from prompts."


def _removed(sums: Report) -> int:
    return int(sums["capped_tokens"] + sums["cut_tokens"])


def _removals(report: Report) -> Iterable[str]:
    total, by_policy = report["total"], report.get("shortened", {})
    if not (tokens := _removed(total)):
        yield "Text removed from prompts: none."
        return
    yield (
        f"Text removed from prompts: {tokens:,} tokens, {total['capped_tokens']:,} by caps and "
        f"{total['cut_tokens']:,} by cuts. The model did not see them, and they count as no saving."
    )
    for policy, part in by_policy.items():
        yield f"  Under {policy or '-'}: {_removed(part):,} tokens, from {_count(part['calls'], 'call')}."
    if rest := tokens - sum(map(_removed, by_policy.values())):
        yield f"  Recorded by an earlier release, which did not count the calls: {rest:,} tokens."


def usage_csv(report: Report) -> str:
    """A row for each group, and none for the total, so that a column can be summed."""
    columns = list(report["groups"][0]) if report["groups"] else [report["by"], *report["total"]]
    columns.sort(key=lambda name: _LATER_COLUMNS.index(name) if name in _LATER_COLUMNS else -1)
    output = io.StringIO()
    writer = csv.writer(output, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows([columns, *([_inert(group[name]) for name in columns] for group in report["groups"])])
    return output.getvalue()


def _inert(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(tuple("=+-@＝＋－＠")) else text


def explain_text(report: Report) -> str:
    sections = [_conversation(conversation) for conversation in report["conversations"]]
    if report["matches"] > len(sections):
        sections.append(f"These are the latest {len(sections)} of {report['matches']:,} with this name.")
    return "\n\n".join(sections)


def _conversation(conversation: Report) -> str:
    total, calls = conversation["total"], conversation["calls"]
    known = (f"{name} {conversation[name]}" for name in ("name", "tenant", "model") if conversation[name])
    heading = [
        ", ".join([f"Conversation {conversation['conversation']}", *known]),
        f"{_count(total['calls'], 'call')} read {total['input_tokens']:,} tokens: "
        f"{total['cached_tokens']:,} cached, {total['distinct_tokens']:,} distinct. "
        f"Misses cost {_cell(total['lost_s'])} s of prefill.",
    ]
    if removed := [tokens for call in calls if (tokens := _removed(call))]:
        heading.append(
            f"Text removed from prompts: {sum(removed):,} tokens, from {_count(len(removed), 'call')}."
        )
    rows = [call | {"time": _time(call["at_s"]), "notes": ", ".join(_notes(call))} for call in calls]
    header, *lines = _table(["time", *_CALL_COLUMNS, "notes"], rows).split("\n")
    body = [text for line, call in zip(lines, calls, strict=True) for text in (line, *_miss(call))]
    return _lines([*heading, "", header, *body])


def _notes(call: Report) -> Iterable[str]:
    yield from (call[name] for name in ("kind", "outcome") if call[name] not in ("client", "ok"))
    yield from ["cold"] * (call["cause"] == "cold") + ["estimated"] * call["estimated"]
    yield from (f"{call[key]:,} from {tier}" for key, tier in _TIERS.items() if call.get(key))
    if tokens := _removed(call):
        yield f"{tokens:,} removed"
    if place := call.get("orphaned_result"):
        yield f"orphaned result: {place} has no tool call before it"
    for name in ("edits", "guard", "observed"):
        if call[name] not in (None, "none"):
            yield f"{name}: {call[name]}"


def _miss(call: Report) -> list[str]:
    if call["cause"] in (None, "cold"):
        return []
    where = f" at {call['place']}" if call["place"] else ""
    where += f", character {call['character']}" if call["character"] is not None else ""
    cost = f"{call['lost_tokens']:,} tokens, {_cell(call['lost_s'])} s"
    return [
        f"    Miss ({call['party']}): {call['cause']}{where}. Lost {cost}.",
        f"    Remedy: {call['remedy']}",
    ]


class _Figure(str):
    """Text that is aligned as a number."""


def _table(columns: Sequence[str], rows: Sequence[Report]) -> str:
    plain = {key: key.removesuffix("_tokens").replace("_", " ").capitalize() for key in columns}
    cells = [[_HEADINGS.get(key, plain[key]) for key in columns]]
    cells += ([_cell(row[key]) for key in columns] for row in rows)
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    numeric = [any(isinstance(row[key], int | float | _Figure) for row in rows) for key in columns]

    def padded(text: str, width: int, right: bool) -> str:
        space = " " * (width - cell_len(text))
        return space + text if right else text + space

    return "\n".join("  ".join(map(padded, line, widths, numeric)).rstrip() for line in cells)


def _cell(value: str | float | None) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}" if value < 100 else f"{value:,.0f}"
    return "-" if value is None else printable(value) if isinstance(value, str) else f"{value:,}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _time(at_s: float) -> str:
    return datetime.fromtimestamp(at_s, UTC).strftime("%Y-%m-%d %H:%M:%S")


def _lines(lines: Iterable[str]) -> str:
    return "\n".join(map(printable, lines))
