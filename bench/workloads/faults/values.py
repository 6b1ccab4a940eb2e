"""Clients that put a changing time, id or number in their prompts."""

from collections.abc import Iterator
from random import Random
from typing import Any

from bench.workloads.faults import formats
from bench.workloads.faults.edits import Scene, in_head, on_questions, sent_as
from bench.workloads.faults.formats import Count, Edit, Format, Id, Place, Time, Values
from bench.workloads.model import Call, text_message, text_of

_SHORT_CHAT_TURNS = 3


def _with_value(call: Call, form: Format[Any], value: str) -> Call:
    return sent_as(call, in_head(call.messages, form.place, form.template, value), [value])


def _meant(call: Call, form: Format[Any], value: str) -> Call:
    """A change that the app intends, and that a tidy client would make too."""
    changed = call._replace(messages=in_head(call.messages, form.place, form.template, value))
    return sent_as(changed, changed.messages, [value])


def clock(scene: Scene, form: Format[Time]) -> Iterator[Call]:
    return (_with_value(step.call, form, form.source(step.now)) for step in scene.steps)


def ids(scene: Scene, form: Format[Id], each_turn: bool = False) -> Iterator[Call]:
    drawn: dict[int, str] = {}
    for n, step in enumerate(scene.steps):
        value = drawn.setdefault(step.turn if each_turn else n, form.source(scene.rng, step.now))
        yield _with_value(step.call, form, value)


def counters(scene: Scene, form: Format[Count], each_turn: bool = False) -> Iterator[Call]:
    seed = scene.rng.random()
    for n, step in enumerate(scene.steps):
        yield _with_value(step.call, form, form.source(Random(seed), step.turn if each_turn else n))


def question_time(scene: Scene, form: Format[Time], kept: bool = False) -> Iterator[Call]:
    """`kept` leaves each earlier question with the last time that it had."""
    times: dict[int, str] = {}
    for call, turn, now in scene.steps:
        times = (times if kept else {}) | {turn: form.source(now)}
        yield sent_as(call, on_questions(call.messages, form.place, form.template, times), [times[turn]])


def short_chats(scene: Scene, forms: tuple[Format[Time], tuple[Place, str]]) -> Iterator[Call]:
    (form, user_line), name = forms, formats.name(scene.rng)
    for call, turn, now in scene.steps:
        if turn < _SHORT_CHAT_TURNS:
            named = call._replace(messages=in_head(call.messages, *user_line, name))
            yield _with_value(named, form, form.source(now))


def one_shot(scene: Scene, form: Format[Id]) -> Iterator[Call]:
    for call, _, now in scene.steps[:1]:
        value = form.source(scene.rng, now)
        if form is formats.ID_WITHOUT_SYSTEM_PROMPT:
            # No tools either: a template puts them first, where they would be cached whatever the id.
            whole = [text_message("user", "\n\n".join(map(text_of, call.messages)))]
            sent = on_questions(whole, form.place, form.template, {0: value})
            yield sent_as(call._replace(messages=whole, tools=()), sent, [value])
        else:
            yield _with_value(call, form, value)


def rule(scene: Scene, form: Format[Values]) -> Iterator[Call]:
    chosen = ""
    for step in scene.steps:
        chosen = scene.rng.choice([other for other in form.source if other != chosen])
        yield _meant(step.call, form, chosen)


def limit(scene: Scene, form: Format[Values]) -> Iterator[Call]:
    """It rises and falls alternately. From the fifth on, the formats do so once, and then go either way."""
    levels, level = range(len(form.source)), len(form.source) // 2
    for n, step in enumerate(scene.steps):
        yield _meant(step.call, form, form.source[level])
        is_free = n >= 2 and form in formats.LIMITS[4:]
        allowed = [to for to in levels if to != level and (is_free or (to > level) == (n % 2 == 0))]
        level = scene.rng.choice(allowed)


def edit(scene: Scene, form: Format[Edit]) -> Iterator[Call]:
    (before, draw), steps = form.source, scene.steps
    after, at = draw(scene.rng, steps[0].now), scene.rng.randrange(1, max(len(steps), 2))
    return (_meant(step.call, form, before if n < at else after) for n, step in enumerate(steps))
