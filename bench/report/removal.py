"""The text that an arm kept from the model, told by setting its prompts beside whole ones."""

from collections.abc import Sequence

from msgspec.structs import replace

from bench.measure.arms import DIRECT
from bench.report.model import Figures, Result, Spread

# A run's opening words, the order of tools and a closing note can move a prompt's length by this much.
_SAME_PROMPT_TOKENS = 64
_NONE = Spread(0, 0, 0)


def is_shorter(result: Result, other: Result) -> bool:
    """Whether some round's prompts lack text that the other's had."""
    return any(_rounds_lacking(result, other))


def removes_text(result: Result, case: Sequence[Result]) -> bool:
    """By the gateway's own word, by whole prompts, or without those by any other arm's."""
    if _says_it_removed(result):
        return True
    if "removed_tokens" in result.per_turn:
        return bool(result.removed_share)
    return any(is_shorter(result, other) for other in case if not other.failed_calls)


def _says_it_removed(result: Result) -> bool:
    return "tokens_removed" in result.edited_calls


def _sends_whole(result: Result) -> bool:
    return result.arm in DIRECT or bool(result.router)


def _rounds_lacking(result: Result, other: Result) -> list[bool]:
    # A cut that the gateway has owned to counts however small it is.
    slack_tokens = 0 if _says_it_removed(result) and _sends_whole(other) else _SAME_PROMPT_TOKENS
    pairs = zip(result.per_round, other.per_round, strict=False)
    return [theirs["sent_tokens"].mean - own["sent_tokens"].mean > slack_tokens for own, theirs in pairs]


def with_removal(result: Result, case: Sequence[Result]) -> Result:
    """As it was if no arm of its case sent whole requests, straight to the engines or through a peer."""
    wholes = (each for each in case if _sends_whole(each) and not each.failed_calls)
    if result.failed_calls or not (whole := next(wholes, None)):
        return result

    def told(own: Figures, other: Figures, lacks: bool) -> Figures:
        tokens = other["sent_tokens"].less(own["sent_tokens"]) if lacks else _NONE
        return own | {"removed_tokens": Spread(max(0, tokens.mean), max(0, tokens.low), max(0, tokens.high))}

    rounds = zip(result.per_round, whole.per_round, _rounds_lacking(result, whole), strict=True)
    return replace(
        result,
        per_turn=told(result.per_turn, whole.per_turn, is_shorter(result, whole)),
        per_round=[told(*each) for each in rounds],
    )
