"""Text for a terminal."""

import textwrap

WIDTH = 80


def wrap(text: str) -> str:
    return textwrap.fill(text, WIDTH, break_on_hyphens=False, break_long_words=False)
