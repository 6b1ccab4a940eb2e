"""Lines of a list that come in another order, and how to put them back."""

import re
from collections import defaultdict
from collections.abc import Sequence

# What the items of one list have in common: a bullet, an indent, a tag or a key.
_OPENING = re.compile(r"\s*(?:</?\w+|\w+=|[^\w\s]*)")
# A shorter line with none of those may be a heading.
_MIN_PLAIN_CHARS = 20


def sources_in_order(marks: Sequence[int], order: Sequence[int]) -> dict[int, int]:
    """By position, the line that stood there, where that is another. The two hold the same marks."""
    places = defaultdict(list)
    for index in reversed(range(len(marks))):
        places[marks[index]].append(index)
    sources = (places[mark].pop() for mark in order)
    return {index: source for index, source in enumerate(sources) if source != index}


def is_one_list(text: str) -> bool:
    """A line that has moved under another heading means something else there."""
    lines = text.split("\n")
    openings = {match[0] if (match := _OPENING.match(line)) else "" for line in lines}
    if len(openings) > 1 or any(line.rstrip(" \r*").endswith((":", "：")) for line in lines):
        return False
    opening = openings.pop().strip()
    return not opening.startswith("#") and all(
        len(line) >= (1 if opening else _MIN_PLAIN_CHARS) for line in lines
    )
