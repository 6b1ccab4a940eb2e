"""How deep one cut goes, where that is not simply its policy's mark."""

from math import inf

from gateway.prompt.window.limits import Limits, Size

# A cut that is certain before the client's next input is known leaves this share of the mark for that input.
# Any input up to that size then meets the same cut, which can be prefilled ahead of it.
_INPUT_SHARE = 0.125


def raised(mark: Size, staying: Size, limits: Limits) -> tuple[Size, Size]:
    """The mark for a cut that must leave `staying`, and the ceiling after it.

    Under a mark that it cannot reach, a cut would remove all else. Over the ceiling, every call would cut.
    """
    tokens = min(limits.full_tokens, staying.tokens + limits.growth_tokens)
    ceiling = limits.later_ceiling._replace(tokens=max(limits.later_ceiling.tokens, tokens))
    marks = zip(mark, ceiling, staying, strict=True)
    return Size(*(low if stays <= low else (stays + high) / 2 for low, high, stays in marks)), ceiling


def with_room_for_input(mark: Size, size: Size, ceiling: Size, input_tokens: int, input_chars: int) -> Size:
    """`size` has crossed the ceiling, and includes the client's latest input."""
    if not size.less(Size(input_tokens, 0, input_chars, 0)).exceeds(ceiling):
        return mark
    return mark._replace(
        tokens=min(mark.tokens, _less_input(mark.tokens) + input_tokens),
        chars=min(mark.chars, _less_input(mark.chars) + input_chars),
    )


def mark_ahead(size: Size, ceiling: Size, mark: Size) -> Size | None:
    """The mark at which a cut now removes what the next one will. None while that one is far off."""
    gaps = {
        name: high + 1 - now
        for name, now, high, low in zip(Size._fields, size, ceiling, mark, strict=True)
        if high < inf and high + 1 - now < low and 2 * (high + 1 - now) <= high + 1 - low
    }
    if not gaps:
        return None
    nearest = min(gaps, key=lambda name: gaps[name] / max(1, getattr(ceiling, name)))
    return mark._replace(**{nearest: getattr(mark, nearest) - gaps[nearest]})


def _less_input(mark: float) -> float:
    return mark if mark == inf else int(mark * (1 - _INPUT_SHARE))
