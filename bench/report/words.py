"""How figures are named and written, and the sentences that the table and the page share."""

from collections.abc import Iterator, Sequence

from bench.measure.arms import CACHE_OFF, ROUND_ROBIN, SLIDING, STICKY, WARMLINE, builds_on
from bench.report.differences import difference
from bench.report.model import Figures, Report, Result, Spread

_LABELS = {
    "sent_chars": "Chars sent",
    "sent_tokens": "Tokens sent",
    "removed_tokens": "Tokens removed",
    "cached_tokens": "Tokens cached",
    "reloaded_tokens": "Tokens reloaded",
    "prefilled_tokens": "Tokens prefilled",
    "output_tokens": "Tokens generated",
    "excess_prefill": "Excess prefill",
    "first_token_s": "First-token s",
    "prefill_s": "Prefill s",
    "saved_s": "Cache-saved s",
    "busy_s": "{device} s",
    "joules": "Energy J",
    "cost": "Cost busy",
    "held_s": "GPU-held s",
    "held_cost": "Cost held",
    "turn_s": "Turn s",
    "p95_turn_s": "p95-turn s",
    "longest_call_s": "Longest-call s",
    "run_s": "All-done s",
}
_ONLY_IF_ANY = ("reloaded_tokens", "removed_tokens")
_BY_KIND = ("prefilled_tokens", "prefill_s", "busy_s", "turn_s")
_ADDS = {
    ROUND_ROBIN: "The cache",
    STICKY: "Staying on one replica",
    SLIDING: "A sliding window",
    WARMLINE: "Warmline",
}


def label(name: str, device: str | None) -> str:
    return _LABELS[name].format(device=device or "GPU")


def _columns(rows: Sequence[Figures]) -> list[str]:
    """The figures that any row has."""
    names = {name for row in rows for name, each in row.items() if each.high or name not in _ONLY_IF_ANY}
    return [name for name in _LABELS if name in names]


def column_groups(rows: Sequence[Figures]) -> list[list[str]]:
    """Times and costs, then counts, where one table would be too wide for both."""
    if len(names := _columns(rows)) <= len(_BY_KIND):
        return [names] if names else []
    counts = [name for name in names if name.endswith(("_chars", "_tokens", "_prefill"))]
    return [group for group in ([name for name in names if name not in counts], counts) if group]


def number(name: str, value: float) -> str:
    if name.endswith(("_chars", "_tokens")) or abs(value) >= 1000:
        return f"{value:z,.0f}"
    if "cost" in name:
        return f"{value:.6f}"
    return f"{value:z.{1 if abs(value) >= 100 else 2 if abs(value) >= 1 else 3}f}"


def cell(name: str, spread: Spread | None) -> str:
    """The mean, and half the range of the repeats as a share of it."""
    if spread is None:
        return "n/a"
    half, mean = (spread.high - spread.low) / 2, number(name, spread.mean)
    # A saving can be near zero, and a share of it then says nothing.
    if half > abs(spread.mean):
        return f"{mean} ±{number(name, half)}"
    return f"{mean} ±{half / abs(spread.mean):.0%}" if half > 0.005 * abs(spread.mean) else mean


def listed(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def kind_tables(case: Sequence[Result]) -> dict[str, dict[str, Figures]]:
    """For each kind of client, the few figures of each arm that show how it fared."""
    return {
        f"{kind.capitalize()} clients": {
            each.arm: {name: spread for name, spread in each.figures(kind).items() if name in _BY_KIND}
            for each in case
        }
        for kind in dict.fromkeys(kind for each in case for kind in each.per_kind)
    }


def about(case: Sequence[Result], cache_tokens: int | None) -> str:
    first = case[0]
    played = f"; {first.conversations:,} played" if first.conversations > 1 else ""
    policies = "".join(f"; {each.arm} has policy `{each.policy}`" for each in case if each.policy)
    replaced = "; one replica was replaced in the middle of each run" if first.replaced_replica else ""
    text = f"{first.description}{played}{policies}{replaced}"
    if not (first.floor_tokens and cache_tokens):
        return text
    multiple = first.floor_tokens / cache_tokens
    text += f". The floor is {first.floor_tokens:,} tokens, {multiple:.2f} times the replicas' own caches"
    fits = ", so these were not outgrown: play more --conversations, or lower --kv-cache-memory-bytes"
    return text + (fits if first.per_kind and multiple < 1 else "")


def comparisons(case: Sequence[Result], device: str | None) -> Iterator[str]:
    """What each arm is worth over the one that it builds on, and what went wrong."""
    by_arm = {result.arm: result for result in case}
    for result in case:
        base = by_arm.get(builds_on(result.arm, list(by_arm)) or "")
        if result.failed_calls:
            yield (
                f"{result.arm}: {result.failed_calls:,} of {result.calls + result.failed_calls:,} calls "
                "FAILED and ended their conversations, so it is compared with no other arm. "
                f"The first: {result.first_failure}"
            )
        elif base and not base.failed_calls:
            added = (
                "The cache"
                if (result.arm, base.arm) == (STICKY, CACHE_OFF)
                else _ADDS.get(result.arm, result.arm)
            )
            yield f"{added}, over {base.arm}: {_worth(result, base, case, device)}."
            # Where both bound the history, the other way of doing so is the fair rival.
            slid = by_arm.get(SLIDING)
            if result.arm == WARMLINE and slid and slid.removed_share:
                yield f"{added}, over {SLIDING}: {_worth(result, slid, case, device)}."
        if result.other_calls:
            yield (
                f"{result.arm}: the engines served {result.other_calls:,} more calls than were sent. "
                "They are a gateway's own, or other traffic, and their work is counted."
            )


def _worth(result: Result, base: Result, case: Sequence[Result], device: str | None) -> str:
    names = {"sent_tokens": "tokens sent", "prefilled_tokens": "tokens prefilled"}
    timed = "prefill_s" in result.per_turn
    names |= {"prefill_s": "prefill time"} if timed else {"first_token_s": "first-token time"}
    names |= {"busy_s": f"{device} seconds"} | ({} if result.load.is_serial else {"turn_s": "turn time"})
    found = {noun: difference(result, base, name, case) for name, noun in names.items()}
    changes = ", ".join(f"{noun} {by.change:+z.0%}" for noun, by in found.items() if by and by.is_real)
    if not (result.removed_share or base.removed_share):
        return changes or "worth nothing here, as no difference is beyond the noise"
    removed = f"{share(result.removed_share)} of the text removed, against {share(base.removed_share)}"
    return f"{removed}. The prompts differ, so these are no savings: {changes or 'nothing beyond the noise'}"


def share(part: float) -> str:
    return f"{part:.0%}" if part >= 0.01 else "under 1%" if part else "none"


def removals(results: Sequence[Result]) -> str:
    """For a chart of these results. Of a sweep it gives each arm's most."""
    most: dict[str, float] = {}
    for result in sorted(results, key=lambda each: each.removed_share):
        most[result.arm] = result.removed_share
    shares = [f"{arm} {share(part)}" for arm, part in most.items() if part]
    return f"Text removed: {', '.join(shares)}" if shares else ""


def capacity_lines(report: Report) -> Iterator[str]:
    for each in report.capacities:
        met = f"{each.met}" if each.met else "none of the loads tried"
        missed = f"{each.missed.level:g} missed it" if each.missed else "no higher load was tried"
        sweep = (
            result for result in report.results if (result.workload, result.arm) == (each.workload, each.arm)
        )
        most = max((result.removed_share for result in sweep), default=0)
        removed = f", with {share(most)} of the text removed" if most else ""
        yield f"{each.workload}, {each.arm}: {met}{removed}; {missed}."


def capacity_title(report: Report) -> str:
    return f"Capacity at a 95th-percentile turn of {report.setting.turn_limit_s:g} s"


def method(report: Report) -> list[str]:
    setting, counts = report.setting, sorted({result.repeats for result in report.results} or {1})
    replicas = f" in {setting.replicas} replicas" if (setting.replicas or 0) > 1 else ""
    runs = "from one run (see --repeats)"
    if counts[-1] > 1:
        runs = f"the mean of {' or '.join(map(str, counts))} runs, ± half their range"
    lines = [] if report.complete else ["This bench was stopped early. Only what it finished is shown."]
    lines += [
        f"Measured on {setting.engine}{replicas}, {setting.model}, {setting.hardware}; seed {setting.seed}.",
        f"Each figure is {runs}. Every run starts cold. Figures are per completed turn, but first-token "
        "time is per call. Token counts and prefill seconds are the engines' own. What the cache saved is "
        "against the same prompts with nothing cached.",
    ]
    if setting.interleaved and len({result.arm for result in report.results}) > 1:
        lines.append("Arms on the same engines took turns, run by run.")
    if any(result.floor_tokens for result in report.results):
        lines.append(
            "Excess prefill is the tokens prefilled over the floor: what one cache that never evicts would "
            "prefill for the same conversations without the faults that the bench adds. What a recording "
            "changes by itself is in its floor, so repairing that can give less than 1."
        )
    if any(result.replaced_replica for result in report.results):
        lines.append(
            "To replace a replica, the bench lets the running calls end, restarts one engine, and goes on "
            "once the router can use it. Each repeat takes the next engine. That wait is in no figure."
        )
    peers = {result.arm: result.router for result in report.results if result.router}
    lines += [f"{arm} is {router}, and gets each call's session id." for arm, router in peers.items()]
    if any(result.removed_share for result in report.results):
        lines.append(
            "Removed text is what the model did not get of the requests. It lowers an arm's times, tokens "
            "and costs, and is no part of its saving, for which the arm's own shorter prompts are also "
            "played uncached."
        )
    if len(setting.caches) == 1:
        lines.append(f"A replica has {setting.caches[0]}.")
    elif setting.caches:
        lines.append(
            f"The replicas differ, so an arm's figures depend on those it used: {'; '.join(setting.caches)}."
        )
    if any(not result.load.is_serial for result in report.results):
        lines.append(
            "Calls that overlap share the engine's time, so under load there are no prefill seconds. "
            "Turn times include every wait but the tools' own."
            + (" Held is wall time times the GPUs." if setting.gpus else "")
        )
    if setting.gpu_hour_price and setting.device == "GPU":
        lines.append(f"Cost is at {setting.gpu_hour_price:g} a GPU-hour.")
    return [*lines, *report.notes]
