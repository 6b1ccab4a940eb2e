"""Marked answers as a table, and whether an edit made a difference."""

from collections.abc import Sequence
from math import comb

import msgspec
from msgspec import Struct

from bench.layout import WIDTH, wrap
from bench.recall.questions import Prompt

_SIGNIFICANT = 0.05
_ROW = "{:<16}{:<9}{:>17}{:>17}  {}"


class Answer(Struct):
    prompt: Prompt
    text: str
    is_right: bool
    is_cut_short: bool


class Trial(Struct):
    truth: str
    is_claimed: bool
    written: Answer
    edited: Answer


class Result(Struct):
    edit: str
    policy: str
    verdict: str
    trials: list[Trial]


class Recall(Struct):
    model: str
    seed: int
    results: list[Result]


def verdict(gained: int, lost: int) -> str:
    """A two-sided sign test, on the questions that only one form of the prompt got right."""
    differing = gained + lost
    chance = 2 * sum(comb(differing, n) for n in range(min(gained, lost) + 1)) / 2**differing
    return "no clear change" if chance >= _SIGNIFICANT else "better" if gained > lost else "worse"


def as_json(recall: Recall) -> str:
    return msgspec.json.encode(recall).decode()


def as_text(recall: Recall) -> str:
    lines = [_ROW.format("Edit", "Policy", "Right as written", "Right as edited", "Verdict"), "-" * WIDTH]
    for result in recall.results:
        lines.append(_ROW.format(result.edit, result.policy, *_counts(result.trials), result.verdict))
        if claimed := [trial for trial in result.trials if trial.is_claimed]:
            lines.append(_ROW.format("  with a claim", "", *_counts(claimed), "").rstrip())
    notes = [
        f"{recall.model} was asked each question twice: as the client wrote it, and as the gateway would "
        "send it. In a question with a claim, the user names a wrong value. An edit is better or worse "
        f"only where chance is unlikely to explain the difference (a sign test at {_SIGNIFICANT:.0%})."
    ]
    answers = [a for result in recall.results for t in result.trials for a in (t.written, t.edited)]
    if cut_short := sum(answer.is_cut_short and not answer.is_right for answer in answers):
        notes.append(
            f"{cut_short} of {len(answers)} answers count as wrong and ended at the limit on their tokens. "
            "If the model reasons first, raise --max-tokens or turn reasoning off with --extra-body."
        )
    return "\n\n".join(["\n".join(lines), *map(wrap, notes)])


def _counts(trials: Sequence[Trial]) -> list[str]:
    right = sum(t.written.is_right for t in trials), sum(t.edited.is_right for t in trials)
    return [f"{count} of {len(trials)}" for count in right]
