"""How figures are named and written, and the sentences that the table and the page share."""

from collections.abc import Iterator, Sequence

from bench.measure.arms import CACHE_OFF, ROUND_ROBIN, SLIDING, STICKY, WARMLINE, builds_on
from bench.report.model import Figures, Report, Result, Spread

_LABELS = {
    "sent_chars": "Chars sent",
    "sent_tokens": "Tokens sent",
    "removed_tokens": "Tokens removed",
    "cached_tokens": "Tokens cached",
    "reloaded_tokens": "Tokens reloaded",
    "prefilled_tokens": "Tokens prefilled",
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
}
_ONLY_IF_ANY = ("reloaded_tokens", "removed_tokens")
_ADDS = {
    ROUND_ROBIN: "The cache",
    STICKY: "Staying on one replica",
    SLIDING: "A sliding window",
    WARMLINE: "Warmline",
}
# Block rounding moves token counts by this much, and a quiet machine's noise moves times by that.
_SAME_TOKENS, _SAME_TIME = 0.02, 0.1


def label(name: str, device: str | None) -> str:
    return _LABELS[name].format(device=device or "GPU")


def _columns(rows: Sequence[Figures]) -> list[str]:
    """The figures that any row has. One call at a time, a turn's time says nothing new."""
    serial = any("prefill_s" in row for row in rows)
    names = {name for row in rows for name, each in row.items() if each.high or name not in _ONLY_IF_ANY}
    return [name for name in _LABELS if name in names and not (serial and "turn_s" in name)]


def column_groups(rows: Sequence[Figures]) -> list[list[str]]:
    """Times and costs, then counts. One table would be too wide for both."""
    names = _columns(rows)
    counts = [name for name in names if name.endswith(("_chars", "_tokens"))]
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


def about(case: Sequence[Result]) -> str:
    first = case[0]
    played = f"; {first.conversations:,} played" if first.conversations > 1 else ""
    policies = "".join(f"; {each.arm} has policy `{each.policy}`" for each in case if each.policy)
    return f"{first.description}{played}{policies}"


def verdicts(case: Sequence[Result], device: str | None) -> Iterator[str]:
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
            yield f"{added}, over {base.arm}: {_worth(result, base, device)}."
            # Where both bound the history, the other way of doing so is the fair rival.
            slid = by_arm.get(SLIDING)
            if result.arm == WARMLINE and slid and slid.removed_share:
                yield f"{added}, over {SLIDING}: {_worth(result, slid, device)}."
        if result.other_calls:
            yield (
                f"{result.arm}: the engines served {result.other_calls:,} more calls than were sent. "
                "They are a gateway's own, or other traffic, and their work is counted."
            )


def _changes(result: Result, base: Result) -> dict[str, float]:
    """Each figure's, as a share of the base's. Tokens sent are there only if they differ."""
    changes = {
        name: own.mean / other.mean - 1
        for name, own in result.per_turn.items()
        if (other := base.per_turn.get(name)) and other.mean
    }
    return {name: by for name, by in changes.items() if name != "sent_tokens" or abs(by) >= _SAME_TOKENS}


def _worth(result: Result, base: Result, device: str | None) -> str:
    if not (result.removed_share or base.removed_share):
        return _differences(result, base, device)
    removed = f"{share(result.removed_share)} of the text removed, against {share(base.removed_share)}"
    return f"{removed}. The prompts differ, so these are no savings: {_differences(result, base, device)}"


def share(part: float) -> str:
    return f"{part:.0%}" if part >= 0.01 else "under 1%" if part else "none"


def removals(results: Sequence[Result]) -> str:
    """For a chart of these results. Of a sweep it gives each arm's most."""
    most: dict[str, float] = {}
    for result in sorted(results, key=lambda each: each.removed_share):
        most[result.arm] = result.removed_share
    shares = [f"{arm} {share(part)}" for arm, part in most.items() if part]
    return f"Text removed: {', '.join(shares)}" if shares else ""


def _differences(result: Result, base: Result, device: str | None) -> str:
    changes = _changes(result, base)
    same_tokens = "sent_tokens" not in changes and abs(changes.get("prefilled_tokens", 1)) < _SAME_TOKENS
    same_text = not (result.removed_share or base.removed_share)
    if same_text and same_tokens and (result.load.is_serial or abs(changes.get("turn_s", 0)) < _SAME_TIME):
        return "worth nothing here, as about as many tokens are prefilled"
    names = {"sent_tokens": "tokens sent", "prefilled_tokens": "tokens prefilled"}
    names |= (
        {"prefill_s": "prefill time"} if "prefill_s" in changes else {"first_token_s": "first-token time"}
    )
    names |= {"busy_s": f"{device} seconds"} | ({} if result.load.is_serial else {"turn_s": "turn time"})
    return ", ".join(f"{words} {changes[name]:+z.0%}" for name, words in names.items() if name in changes)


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
    setting, repeats = report.setting, max((result.repeats for result in report.results), default=0)
    replicas = f" in {setting.replicas} replicas" if (setting.replicas or 0) > 1 else ""
    runs = (
        f"the mean of {repeats} runs, ± half their range" if repeats > 1 else "from one run (see --repeats)"
    )
    lines = [] if report.complete else ["This bench was stopped early. Only what it finished is shown."]
    lines += [
        f"Measured on {setting.engine}{replicas}, {setting.model}, {setting.hardware}; seed {setting.seed}.",
        f"Each figure is {runs}. Every run starts cold. Figures are per completed turn, but first-token "
        "time is per call. Token counts and prefill seconds are the engines' own. What the cache saved is "
        "against the same prompts with nothing cached.",
    ]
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
