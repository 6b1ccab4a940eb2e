"""What a report opens with: what is saved and how, what was removed, and what is worth nothing."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from bench.measure.arms import CACHE_OFF, NAMES, SLIDING, STICKY, WARMLINE, builds_on
from bench.report import words
from bench.report.differences import difference, noise
from bench.report.model import Report, Result, Spread
from bench.report.removal import removes_text

_REPAIRS = {
    "clocks_moved": "moved a clock to the end of the prompt",
    "values_moved": "moved an id or a counter to the end of the prompt",
    "tools_reordered": "put shuffled tools back in order",
    "arguments_reordered": "put tool arguments back in order",
    "volatile_moved": "moved text that was marked as volatile",
    "blocks_moved": "moved changing lines to the end of the prompt",
    "lines_reordered": "put shuffled lines back in order",
    "retained": "kept messages that the client had dropped",
}
_IN_TOKENS = "prefill in tokens"


class _Findings(NamedTuple):
    """Each as a phrase, such as "40% less prefill time than sticky"."""

    gains: list[str]
    losses: list[str]


def verdicts(report: Report) -> dict[str, list[str]]:
    """The sentences for each workload and load that has something to compare, by its title."""
    device = report.setting.device
    return {case[0].title: lines for case in report.cases() if (lines := list(_sentences(case, device)))}


def _sentences(case: Sequence[Result], device: str | None) -> Iterator[str]:
    for each in case:
        if each.failed_calls:
            yield f"Failed: {each.arm} lost {each.failed_calls:,} of its calls, so it is not compared."
    if len(case := [each for each in case if each.per_turn and not each.failed_calls]) < 2:
        return
    worthless = []
    for result, rivals in _comparisons(case):
        subject = _subject(result, rivals)
        rivals = [each for each in rivals if not removes_text(each, case)]
        if not rivals:
            continue
        gains, losses = _findings(result, rivals, case, device)
        if removes_text(result, case):
            yield from _saved_in_spite_of_removal(subject, result, rivals, case)
            if losses:
                yield f"Worse: {subject} takes {words.listed(losses)}, although it removed text."
            continue
        if gains:
            yield f"Saved: {subject} takes {words.listed(gains)}."
        if losses:
            yield f"Worse: {subject} takes {words.listed(losses)}."
        if gains and result.arm == WARMLINE:
            yield _mechanism(result)
        if not (gains or losses):
            worthless.append(f"{subject}, against {words.listed([each.arm for each in rivals])}")
            continue
        for kind in result.per_kind if result.arm == WARMLINE else ():
            gains, losses = _findings(result, rivals, case, device, kind)
            if gains or losses:
                yield f"For {kind} clients: {words.listed([*gains, *losses])}."
            else:
                worthless.append(f"{subject} for {kind} clients, who do as well without it")
    yield _removed(case)
    if worthless:
        yield f"Worth nothing on this traffic: {'; '.join(worthless)}."
    yield _noise(case, device)


def _comparisons(case: Sequence[Result]) -> Iterator[tuple[Result, list[Result]]]:
    """Warmline against the other routers, if any ran. Every other arm against the one that it builds on."""
    by_arm = {each.arm: each for each in case}
    routers = [each for each in case if each.arm not in NAMES] if WARMLINE in by_arm else []
    for result in case:
        if result.arm == WARMLINE and routers:
            yield result, routers
        elif result not in routers and (base := builds_on(result.arm, list(by_arm))):
            yield result, [by_arm[base]]


def _subject(result: Result, rivals: Sequence[Result]) -> str:
    if result.arm not in NAMES or result.arm == WARMLINE:
        return "Warmline" if result.arm == WARMLINE else result.arm
    if result.arm == SLIDING:
        return "a sliding window"
    is_placement = result.arm == STICKY and rivals[0].arm != CACHE_OFF
    return "keeping each conversation on one replica" if is_placement else "vLLM's prefix cache"


def _times(case: Sequence[Result], device: str | None, kind: str | None = None) -> dict[str, str]:
    """The figures to judge by, in words. Without prefill seconds, prefilled tokens stand for them."""
    has_seconds = "prefill_s" in case[0].figures(kind)
    prefill = {"prefill_s": "prefill time"} if has_seconds else {"prefilled_tokens": _IN_TOKENS}
    return prefill | ({} if kind else {"busy_s": f"{device} time"}) | {"turn_s": "time per turn"}


def _findings(
    result: Result,
    rivals: Sequence[Result],
    case: Sequence[Result],
    device: str | None,
    kind: str | None = None,
) -> _Findings:
    """Against the best rival, which is chosen anew for each figure."""
    gains, losses = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)

    def judge(name: str, noun: str) -> bool:
        found = {each.arm: by for each in rivals if (by := difference(result, each, name, case, kind))}
        if not (found and (by := found[best := max(found, key=found.__getitem__)]).is_real):
            return False
        phrase = f"{abs(by.change):.0%} {'less' if by.change < 0 else 'more'} {noun}"
        (gains if by.change < 0 else losses)[best].append(phrase)
        return True

    for name, noun in _times(case, device, kind).items():
        # A busy machine can hide in the seconds what the tokens still show.
        if not judge(name, noun) and name == "prefill_s":
            judge("prefilled_tokens", _IN_TOKENS)
    which = " (the best other router)" if len(rivals) > 1 and not kind else ""
    return _Findings(
        *(
            [f"{words.listed(said)} than {arm}{which}" for arm, said in each.items()]
            for each in (gains, losses)
        )
    )


def _saved_in_spite_of_removal(
    subject: str, result: Result, rivals: Sequence[Result], case: Sequence[Result]
) -> Iterator[str]:
    """Each removed token is charged as if it had been prefilled, so none of this saving is from removal."""
    if not all("prefilled_tokens" in each.per_turn for each in (result, *rivals)) or not result.removed_share:
        return
    tokens = result.per_turn["prefilled_tokens"].mean + result.per_turn["removed_tokens"].mean
    charged = replace(result, per_turn={"prefilled_tokens": Spread(tokens, tokens, tokens)})
    best = min(rivals, key=lambda each: each.per_turn["prefilled_tokens"].mean)
    if (by := difference(charged, best, "prefilled_tokens", case)) and by.is_real and by.change < 0:
        yield (
            f"Saved: {subject} prefills {-by.change:.0%} fewer tokens than {best.arm}, even with all the "
            "text that it removed counted as prefilled."
        )
        if result.arm == WARMLINE:
            yield _mechanism(result)


def _mechanism(result: Result) -> str:
    repairs = [
        f"{phrase} in {words.share(result.edited_calls[name] / result.calls)} of the calls"
        for name, phrase in _REPAIRS.items()
        if name in result.edited_calls
    ]
    if repairs:
        return f"How: Warmline {words.listed(repairs)}, so that the rest of the prompt stayed cached."
    when = "" if result.load.is_serial else " and when"
    return f"How: Warmline repaired no prompt. The saving comes from where{when} it sent each call."


def _removed(case: Sequence[Result]) -> str:
    removals = [
        f"{each.arm} left out {words.share(each.removed_share) if each.removed_share else 'some'} of the text"
        for each in case
        if removes_text(each, case)
    ]
    if removals:
        return (
            f"Removed: {words.listed(removals)}. Shorter prompts take less of everything, "
            "and none of that is counted as a saving."
        )
    return "Removed: nothing. Every arm gave the model the same text."


def _noise(case: Sequence[Result], device: str | None) -> str:
    gaps = {noun: noise(case, name) for name, noun in _times(case, device).items()}
    if not (known := [f"{gap:.0%} in {noun}" for noun, gap in gaps.items() if gap is not None]):
        return "Noise: no arm ran twice, so a difference in time may be chance (see --repeats)."
    return f"Noise: identical runs differed by up to {words.listed(known)}. No smaller difference is counted."
