"""Reports as plain text."""

from collections.abc import Iterable, Sequence

from gateway.ledger.reports.table import (
    TIERS,
    Figure,
    Report,
    cell,
    counted,
    money,
    printable_lines,
    table,
    utc_time,
)

_USAGE_COLUMNS = ("calls", "input_tokens", "cached_tokens", "distinct_tokens", "output_tokens")
_TIME_COLUMNS = ("prefill_s", "saved_s", "lost_s")
_TURN_COLUMNS = (
    "conversation",
    "tenant",
    "turn",
    "rounds",
    "input_tokens",
    "distinct_tokens",
    "prefill_s",
    "gpu_s",
)
_HEAD_COLUMNS = ("head", "tenant", "model", "size_tokens", "calls", "share")
_CALL_COLUMNS = (
    "turn",
    "round",
    "replica",
    "input_tokens",
    "cached_tokens",
    "output_tokens",
    "prefill_s",
    "gpu_prefill_s",
    "gpu_decode_s",
)
_NOT_CACHED = ("input_tokens", "distinct_tokens", "prefill_s")
_OWN_WORK = {"summary": "Written summaries", "warm": "Warmed cuts"}


def usage_text(report: Report, misses: Sequence[Report] = ()) -> str:
    by, total = report["by"].split(","), report["total"]
    if not total["calls"]:
        return "The ledger has no calls" + (" that match." if any(report["scope"].values()) else " yet.")
    groups = [each | {"removed": _removed(each)} for each in (*report["groups"], total | _named(by, "Total"))]
    optional = [key for key in (*TIERS, "removed") if groups[-1].get(key)]
    has_turns = "turns" in groups[0]
    amounts = ["gpu_s", *["cost"] * bool(total.get("cost"))]
    gpu = [column for name in amounts for column in (name, *[f"{name}_per_turn"] * has_turns)]
    last = ["lost_tokens"] * ("cause" in by) + ["rounds_median", "rounds_p95"] * has_turns
    columns = [*by, *_USAGE_COLUMNS, *_TIME_COLUMNS, *gpu, *optional, *last]
    if (idle := report.get("idle")) and idle["gpu_s"]:
        groups.append(dict.fromkeys(columns, "") | idle | _named(by, "Idle"))
    sections = [table(columns, groups), *map(_miss_text, misses), printable_lines(_findings(report))]
    if turns := report["heaviest_turns"]:
        sections.append("Heaviest turns\n" + table(_TURN_COLUMNS, turns))
    if heads := [head | {"share": Figure(f"{head['share']:.1%}")} for head in report["largest_heads"]]:
        sections.append("Largest heads (system prompt and tools)\n" + table(_HEAD_COLUMNS, heads))
    return "\n\n".join(sections)


def _miss_text(miss: Report) -> str:
    place = f" at {miss['place']}" if miss["place"] else ""
    latest = f", last at {utc_time(miss['last_s'])} UTC" if miss.get("last_s") else ""
    lost = f"{miss['lost_tokens']:,} tokens lost in {counted(miss['calls'], 'call')}"
    examples = (
        f"  {each['tenant']} lost {each['lost_tokens']:,}. See: warmline explain {each['conversation']}"
        for each in miss["examples"]
        if each.get("lost_tokens") and each["conversation"]
    )
    remedy = [f"  Remedy: {miss['remedy']}"] if miss["remedy"] else []
    return printable_lines([f"{miss['cause']}{place}: {lost}{latest}", *examples, *remedy])


def _named(by: Sequence[str], name: str) -> dict[str, str]:
    return dict.fromkeys(by, "") | {by[0]: name}


def _gpu_findings(report: Report) -> Iterable[str]:
    total, idle_s = report["total"], (report.get("idle") or {}).get("gpu_s")
    if gpu_s := total.get("gpu_s"):
        prefill_s, decode_s = cell(total["gpu_prefill_s"]), cell(total["gpu_decode_s"])
        yield f"GPU seconds: {cell(gpu_s)}, of which {prefill_s} in prefill and {decode_s} in decoding."
        if turn_s := total["gpu_s_per_turn"]:
            cost = f", which cost {money(total['cost_per_turn'])}" if total["cost_per_turn"] else ""
            yield f"A turn took {cell(turn_s)} GPU seconds on average{cost}."
        if idle_s:
            share = f"{idle_s / (idle_s + gpu_s):.0%} of the replicas' time"
            yield f"Idle: {cell(idle_s)} GPU seconds, or {share}. No tenant is charged for it."
        if total["cost"] is None:
            yield "For costs, set `gpu_hour_price`, or add --gpu-hour-price to this command."
        elif unpriced_s := total["unpriced_gpu_s"]:
            left_out = f"{cell(unpriced_s)} GPU seconds that had no price"
            yield f"The cost leaves out {left_out}. --gpu-hour-price prices them all."
    if unknown := total["calls"] - total.get("metered_calls", 0):
        yield f"GPU seconds are unknown for {counted(unknown, 'call')}, which no GPU figure includes."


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
            yield f"Cached tokens, as modelled: {tiers}. Reloading took {cell(total['reload_s'])} s."
        yield (
            f"Prefill, as modelled: {cell(total['prefill_s'])} s spent, {cell(total['lost_s'])} s of it on "
            f"misses; {cell(total['saved_s'])} s saved by the cache."
        )
        yield from _removals(report)
    yield from _gpu_findings(report)
    if total["turns"]:
        rounds = f"median {total['rounds_median']}, 95th percentile {total['rounds_p95']}"
        yield f"Rounds a turn: {rounds}, over {counted(total['turns'], 'turn')}."
    if tasks:
        used = (
            f"{task} ({counted(part['calls'], 'call')}, {part['input_tokens']:,} tokens)"
            for task, part in tasks.items()
        )
        yield f"In the table only, since they generate nothing: {', '.join(used)}."
    parts = {label: report["own_work"][kind] for kind, label in _OWN_WORK.items()}
    for label, part in (parts | {"Estimated, not counted by an engine": report["estimated"]}).items():
        if part["calls"]:
            tokens = f"{part['input_tokens']:,} input and {part['output_tokens']:,} output tokens"
            yield f"{label}: {counted(part['calls'], 'call')}, {tokens} of the total."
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
            f"Observed in {counted(observed['calls'], 'call')}: with the edits, the cache would have saved "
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
        yield f"  Under {policy or '-'}: {_removed(part):,} tokens, from {counted(part['calls'], 'call')}."
    if rest := tokens - sum(map(_removed, by_policy.values())):
        yield f"  Recorded by an earlier release, which did not count the calls: {rest:,} tokens."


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
        f"{counted(total['calls'], 'call')} read {total['input_tokens']:,} tokens: "
        f"{total['cached_tokens']:,} cached, {total['distinct_tokens']:,} distinct. "
        f"Misses cost {cell(total['lost_s'])} s of prefill.",
    ]
    if total.get("gpu_s") is not None:
        cost = f", which cost {money(total['cost'])}" if total["cost"] else ""
        heading.append(
            f"It took {cell(total['gpu_s'])} GPU seconds in {counted(total['turns'], 'turn')}{cost}."
        )
    if removed := [tokens for call in calls if (tokens := _removed(call))]:
        heading.append(
            f"Text removed from prompts: {sum(removed):,} tokens, from {counted(len(removed), 'call')}."
        )
    rows = [call | {"time": utc_time(call["at_s"]), "notes": ", ".join(_notes(call))} for call in calls]
    header, *lines = table(["time", *_CALL_COLUMNS, "notes"], rows).split("\n")
    body = [text for line, call in zip(lines, calls, strict=True) for text in (line, *_miss(call))]
    return printable_lines([*heading, "", header, *body])


def _notes(call: Report) -> Iterable[str]:
    yield from (call[name] for name in ("kind", "outcome") if call[name] not in ("client", "ok"))
    yield from ["cold"] * (call["cause"] == "cold") + ["estimated"] * call["estimated"]
    yield from (f"{call[key]:,} from {tier}" for key, tier in TIERS.items() if call.get(key))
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
    cost = f"{call['lost_tokens']:,} tokens, {cell(call['lost_s'])} s"
    return [
        f"    Miss ({call['party']}): {call['cause']}{where}. Lost {cost}.",
        f"    Remedy: {call['remedy']}",
    ]
