"""Clients that break their own prompt prefix. A habit turns a recorded conversation into its calls."""

import json
import random
import re
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

from tests.fakes.template import text_of
from tests.support import habit_formats as formats
from tests.support.messages import requests_in, system, user
from tests.support.talk import shuffled_tools

_START = datetime(2026, 3, 9, 11, 40, tzinfo=UTC)
_NOTICE = "[Earlier messages were removed to save space.]"


class Call(NamedTuple):
    # The body that a tidy client would send, and the one that this client sends.
    tidy: dict
    sent: dict
    # What the model must read whole, wherever it stands.
    values: tuple = ()
    # What stands for removed text, so that the model need not read it.
    placeholders: tuple = ()


class Step(NamedTuple):
    """A recorded call, with its turn's number from 0 and its simulated time."""

    body: dict
    turn: int
    now: datetime


def calls_of(conversation, number=0, habit="tidy", format_number=1):
    """The same arguments give the same calls. `number` tells conversations apart."""
    play, variants = HABITS[habit]
    rng = random.Random(f"{habit}.{format_number}.{number}")
    return list(play(_steps(conversation, number), variants[format_number - 1], rng))


def _steps(conversation, number):
    rng, steps = random.Random(number), []
    now = _START + timedelta(seconds=45 * number)
    for messages in requests_in(conversation["messages"]):
        turn = max(len(_questions(messages)) - 1, 0)
        is_same_turn = steps and steps[-1].turn == turn
        now += timedelta(seconds=rng.uniform(1, 6) if is_same_turn else rng.uniform(20, 150))
        steps.append(Step({"tools": conversation.get("tools"), "messages": messages}, turn, now))
    return steps


def _questions(messages):
    return [n for n, message in enumerate(messages) if message["role"] == "user"]


def _split(messages):
    """The system message, if there is one, and the history."""
    count = sum(message["role"] in ("system", "developer") for message in messages[:1])
    return messages[:count], messages[count:]


def _placed(message, place, template, value):
    text, added = text_of(message), template.replace("§", value)
    if place == "middle":
        breaks = [found.end() for found in re.finditer("\n", text)] or [len(text)]
        at = min(breaks, key=lambda end: abs(end - len(text) // 2))
        parts = [text[:at].removesuffix("\n"), added, text[at:]]
    else:
        parts = [added, text] if place == "top" else [text, added]
    return message | {"content": "\n".join(filter(None, parts))}


def _in_head(body, place, template, value):
    head, history = _split(body["messages"])
    return body | {"messages": [_placed(head[0] if head else system(""), place, template, value), *history]}


def _on_questions(body, place, template, values):
    """`values` is by turn."""
    messages = list(body["messages"])
    for turn, at in enumerate(_questions(messages)):
        if turn in values:
            messages[at] = _placed(messages[at], place, template, values[turn])
    return body | {"messages": messages}


def _with_value(body, form, value):
    return Call(body, _in_head(body, form.place, form.template, value), (value,))


def _meant(step, form, value):
    """A change that the app intends, and that a tidy client would make too."""
    call = _with_value(step.body, form, value)
    return call._replace(tidy=call.sent)


def _written(sentence, rng):
    return re.sub(r"\{(.*?)\}", lambda found: rng.choice(found[1].split("/")), sentence)


def _tidy(steps, *_):
    return (Call(step.body, step.body) for step in steps)


def _clock(steps, form, _):
    return (_with_value(step.body, form, form.source(step.now)) for step in steps)


def _shuffle(steps, _, rng):
    return (Call(s.body, s.body | {"tools": shuffled_tools(s.body["tools"], rng)}) for s in steps)


def _ids(steps, form, rng, each_turn=False):
    ids = {}
    for n, step in enumerate(steps):
        value = ids.setdefault(step.turn if each_turn else n, form.source(rng, step.now))
        yield _with_value(step.body, form, value)


def _counters(steps, form, rng, each_turn=False):
    seed = rng.random()
    for n, step in enumerate(steps):
        yield _with_value(step.body, form, form.source(random.Random(seed), step.turn if each_turn else n))


def _question_time(steps, form, _, kept=False):
    times = {}
    for step in steps:
        times = (times if kept else {}) | {step.turn: form.source(step.now)}
        yield Call(step.body, _on_questions(step.body, form.place, form.template, times), (times[step.turn],))


def _short_chats(steps, variant, rng):
    (clock, user_line), name = variant, formats.name(rng)
    for step in steps:
        if step.turn < 3:
            yield _with_value(_in_head(step.body, *user_line, name), clock, clock.source(step.now))


def _one_shot(steps, form, rng):
    for body, _, now in steps[:1]:
        value = form.source(rng, now)
        if form is formats.ONE_SHOT_IDS[-1]:
            # No tools either: a template puts them first, where they would be cached whatever the id.
            whole = user("\n\n".join(map(text_of, body["messages"])))
            tidy = {"messages": [whole]}
            yield Call(tidy, _on_questions(tidy, form.place, form.template, {0: value}), (value,))
        else:
            yield _with_value(body, form, value)


def _last_messages(history, _, count):
    """A plain slice, which can lose the task and orphan a result."""
    return history[-count:]


def _from_whole_round(history, start):
    """From `start`, or from the call whose result stands there."""
    while start > 0 and history[start]["role"] == "tool":
        start -= 1
    return history[max(start, 0) :]


def _task_and_last_messages(history, _, count, notice=()):
    tail = _from_whole_round(history, len(history) - count)
    return history if len(tail) >= len(history) - 1 else [history[0], *notice, *tail]


def _last_turns(history, _, count):
    starts = _questions(history)
    return history[starts[-count] :] if len(starts) > count else history


def _with_question(history, tail):
    """The running turn's question stays, however old."""
    return tail if _questions(tail) else [*(history[n] for n in _questions(history)[-1:]), *tail]


def _last_rounds(history, _, count):
    starts = [n for n, message in enumerate(history) if message["role"] == "assistant"]
    return _with_question(history, history[starts[-count] :]) if len(starts) > count else history


def _within_budget(history, final_history):
    """The budget is half of what the conversation grows to, so that every workload outgrows it."""
    room_chars = max(2000, sum(len(text_of(message)) for message in final_history) // 2)
    start = len(history) - 1
    room_chars -= len(text_of(history[start]))
    while start and (room_chars := room_chars - len(text_of(history[start - 1]))) >= 0:
        start -= 1
    return _with_question(history, _from_whole_round(history, start))


_WINDOWS = [
    partial(_last_messages, count=20),
    partial(_task_and_last_messages, count=24),
    partial(_last_turns, count=4),
    _within_budget,
    partial(_task_and_last_messages, count=16, notice=[user(_NOTICE)]),
    partial(_last_rounds, count=6),
]


def _window(steps, keep, _):
    for step in steps:
        head, history = _split(step.body["messages"])
        kept = keep(history, _split(steps[-1].body["messages"])[1])
        yield Call(step.body, step.body | {"messages": head + kept}, placeholders=(_NOTICE,))


# How many results stay whole, how many characters stay of each of the others, and what follows those.
_PRUNINGS = [
    (10, 0, lambda _: "[output omitted]"),
    (3, 0, lambda text: f"(older result: {len(text.splitlines())} lines hidden)"),
    (5, 200, lambda _: "… [truncated]"),
    (2, 0, lambda _: ""),
    (4, 0, lambda text: json.dumps({"pruned": True, "chars": len(text)})),
    (1, 80, lambda text: f'\n<gekürzt zeichen="{len(text) - 80}"/>'),
]


def _pruning(steps, variant, _):
    count, chars, marker = variant
    for step in steps:
        messages, markers = list(step.body["messages"]), set()
        for at in [n for n, message in enumerate(messages) if message["role"] == "tool"][:-count]:
            if len(text := text_of(messages[at])) > chars:
                messages[at] = messages[at] | {"content": text[:chars] + marker(text)}
                markers.add(marker(text))
        yield Call(step.body, step.body | {"messages": messages}, placeholders=tuple(sorted(markers)))


def _memories(steps, form, rng):
    lay_out, facts = form.source
    lines = [_written(fact, rng) for fact in rng.sample(facts, rng.randint(6, 12))]
    orders = {step.turn: rng.sample(lines, len(lines)) for step in steps}
    for step in steps:
        tidy, sent = (
            _in_head(step.body, form.place, form.template, lay_out(order))
            for order in (orders[steps[0].turn], orders[step.turn])
        )
        yield Call(tidy, sent, tuple(lines))


def _passage(sentences, rng):
    text = " ".join(_written(rng.choice(sentences), rng) for _ in range(16))
    return text[: rng.randint(201, 500)].rstrip()


def _passages(steps, form, rng):
    lay_out, sentences = form.source
    turns = dict.fromkeys(step.turn for step in steps)
    found = {turn: [_passage(sentences, rng) for _ in range(rng.randint(2, 4))] for turn in turns}
    blocks = {turn: lay_out(passages) for turn, passages in found.items()}
    for step in steps:
        tidy = _on_questions(step.body, "top", form.template, blocks)
        sent = _in_head(step.body, form.place, form.template, blocks[step.turn])
        yield Call(tidy, sent, tuple(found[step.turn]))


def _rule(steps, form, rng):
    rule = None
    for step in steps:
        rule = rng.choice([other for other in form.source if other != rule])
        yield _meant(step, form, rule)


def _limit(steps, form, rng):
    """It rises and falls alternately. The last two formats do so once, and then go either way."""
    levels, level = range(len(form.source)), len(form.source) // 2
    for n, step in enumerate(steps):
        yield _meant(step, form, form.source[level])
        is_free = n >= 2 and form in formats.LIMITS[-2:]
        level = rng.choice([to for to in levels if to != level and (is_free or (to > level) == (n % 2 == 0))])


def _edit(steps, form, rng):
    before, draw = form.source
    after, at = draw(rng, steps[0].now), rng.randrange(1, max(len(steps), 2))
    return (_meant(step, form, before if n < at else after) for n, step in enumerate(steps))


# Each habit's function, and its formats.
HABITS = {
    "tidy": (_tidy, [None]),
    "clock": (_clock, [formats.CLOCK]),
    "shuffle": (_shuffle, [None]),
    "id-each-call": (_ids, formats.CALL_IDS),
    "id-each-turn": (partial(_ids, each_turn=True), formats.TURN_IDS),
    "counter-each-call": (_counters, formats.CALL_COUNTERS),
    "counter-each-turn": (partial(_counters, each_turn=True), formats.TURN_COUNTERS),
    "question-time": (_question_time, formats.QUESTION_TIMES),
    "question-time-kept": (partial(_question_time, kept=True), formats.QUESTION_TIMES),
    "short-chats": (_short_chats, list(zip(formats.MINUTE_CLOCKS, formats.USER_LINES, strict=True))),
    "one-shot": (_one_shot, formats.ONE_SHOT_IDS),
    "window": (_window, _WINDOWS),
    "pruning": (_pruning, _PRUNINGS),
    "memories": (_memories, formats.MEMORIES),
    "passages": (_passages, formats.PASSAGES),
    "rule": (_rule, formats.RULES),
    "limit": (_limit, formats.LIMITS),
    "edit": (_edit, formats.EDITS),
}


def format_numbers(habit):
    return range(1, len(HABITS[habit][1]) + 1)


def lacks_text(prompt, call):
    """Whether the messages that an engine got lack a value or a line of the call.

    A line may be rewritten, so long as its words and its values stand in lines that the gateway wrote.
    """
    if prompt == call.sent["messages"]:
        return False
    sent, arrived = _lines(call.sent["messages"]), _lines(prompt)
    written = "\n".join(arrived - sent)
    words = set(_words(written))
    for line in sent - arrived:
        if any(_has(line, value) and not _has(written, value) for value in call.values):
            return True
        for placeholder in call.placeholders:
            line = line.removesuffix(placeholder.strip())
        if not words.issuperset(_words(line)) and not any(line in other for other in arrived):
            return True
    return False


def _lines(messages):
    return {line.strip() for message in messages for line in text_of(message).splitlines()}


def _words(text):
    # Outside ASCII each letter counts alone, since some scripts put no space beside a value.
    return re.findall(r"[A-Za-z0-9]+|[^\W_]", text)


def _has(text, value):
    return re.search(rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])", text)
