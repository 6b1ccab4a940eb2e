"""The date that a replica's chat template writes into prompts, which changes at the engine's midnight."""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import product
from math import inf
from typing import NamedTuple

from xxhash import xxh32_intdigest

from gateway.prompt.repair.stamps import find_stamps
from gateway.upstream.replicas.rendering import NotRendered, Renderer, said, tool


class Shape(NamedTuple):
    """Some templates write the date only in their default system prompt, and some only beside tools."""

    has_system: bool
    has_tools: bool


class Sample(NamedTuple):
    ids: list[int]
    text: str


@dataclass(slots=True)
class Dates:
    """Its methods raise `httpx.RequestError` if the replica is away."""

    # A hash of the date, for each shape of prompt that gets one.
    current: Mapping[Shape, int] = field(default_factory=dict)
    _former: Mapping[Shape, int] = field(default_factory=dict)
    # When the change between those two was seen.
    _since_s: float = -inf
    # The first of those prompts, as it was last rendered.
    _watched_ids: list[int] = field(default_factory=list)

    def at(self, monotonic_s: float) -> Mapping[Shape, int]:
        """For a call that was sent then. One that was sent as the date changed is given the earlier."""
        return self._former if monotonic_s < self._since_s else self.current

    async def read(self, renderer: Renderer) -> None:
        since_s, samples = time.monotonic(), await render_samples(renderer)
        dates = {shape: mark for shape, (_, text) in samples.items() if (mark := _mark(text))}
        if dates != self.current:
            self._former, self.current, self._since_s = self.current, dates, since_s
        self._watched_ids = samples[next(iter(dates))].ids if dates else []

    async def refresh(self, renderer: Renderer) -> None:
        """One request for a template that writes a date, and none for another."""
        with suppress(NotRendered):
            if self.current and await _ids(renderer, next(iter(self.current))) != self._watched_ids:
                await self.read(renderer)


async def render_samples(renderer: Renderer) -> dict[Shape, Sample]:
    """A small prompt of each shape that the template takes."""
    samples = {}
    for shape in map(Shape._make, product((False, True), repeat=2)):
        with suppress(NotRendered):
            ids = await _ids(renderer, shape)
            samples[shape] = Sample(ids, await renderer.text(ids))
    return samples


def holds_date(text: str, today: date) -> bool:
    """Whether a day and its year stand close together, in any order and whatever the month is called."""
    # The engine's time zone may be a day away.
    for day in (today + timedelta(days) for days in (-1, 0, 1)):
        number, year = rf"(?<!\d)0?{day.day}(?!\d)", rf"(?<!\d){day.year}(?!\d)"
        if re.search(rf"{number}.{{1,16}}{year}|{year}.{{1,16}}{number}", text):
            return True
    return False


def _mark(text: str) -> int:
    """0 without a date, and with a time of day, which changes the prompt far more often than at midnight."""
    lines = [line for line in text.splitlines() if holds_date(line, date.today())]
    return (xxh32_intdigest("\n".join(lines).encode()) or 1) if lines and not find_stamps(text) else 0


async def _ids(renderer: Renderer, shape: Shape) -> list[int]:
    messages = [said("system"), said("user")] if shape.has_system else [said("user")]
    return await renderer.ids(messages, **({"tools": [tool()]} if shape.has_tools else {}))
