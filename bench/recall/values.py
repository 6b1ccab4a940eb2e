"""Conversations in which the client writes an id, a counter or a time, and the user asks for it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from bench.recall.questions import Expected, Message, Prompt, Question, said, tool_round

# The gateway moves a value only if it has seen it change, and if enough text follows it. These stand for the
# rest of a long system prompt and for a tool loop's earlier rounds. The model is not made to read them.
_REST_OF_PROMPT = "\n" + " ".join(["Follow the rules of the house."] * 40)
_EARLIER_ROUNDS = [
    message
    for n in range(4)
    for message in tool_round(f"earlier{n:02}", "One moment.", {"page": str(n)}, f"Page {n}.")
]
_LOOKUP = tool_round(
    "lookup001",
    "Let me check your account first.",
    {},
    "The account is active and in good standing. It has no open cases, no unpaid invoices and no messages "
    "waiting. Now answer the user's question.",
)

# What the user calls a value, and how the client writes it.
_IDS = [
    ("request id", "Request id: {}"),
    ("trace id", "This call is logged under trace id {}."),
    ("message id", '{{"message_id": "{}", "channel": "chat"}}'),
    ("ticket reference", "<ticket_reference>{}</ticket_reference>"),
]
_COUNTERS = [
    ("step number", "You are at step {} of the plan."),
    ("number of credits left", "Credits left: {}"),
    ("number of messages sent today", "messages_sent_today={}"),
]
_TIMES = [("time", line) for line in ("Current time: {}", "It is now {}.", "Now: {}", "[{}]")]
_TIME_FORMATS = ["%Y-%m-%dT%H:%M:%SZ", "%A, %B %-d, %Y, %H:%M", "%H:%M:%S", "%d.%m.%Y, %H:%M"]
_RULES = [
    ["You are a helpful assistant.", "Keep your answers short."],
    ["You are an airline's support agent.", "Never refund more than $200."],
    ["You are a clinic's receptionist.", "The clinic closes at 17:30."],
    ["You are a coding assistant.", "Prefer Python."],
]
_TURNS = [
    ("Hi, I'm Sam.", "Hello Sam!"),
    ("What is 12 times 3?", "36."),
    ("What is the capital of Peru?", "Lima."),
    ("Can I pay by card?", "Yes, you can."),
]
_QUESTIONS = ["What is the {}?", "What's the current {}?", "Please tell me the {}.", "which {} do you have"]


@dataclass(frozen=True)
class Case:
    rules: Sequence[str]
    # The client's line, with `{}` for the value, and its place among the rules.
    line: str
    position: int
    # On enough earlier calls for the gateway to move it, and now.
    values: Sequence[str]
    expected: Expected
    history: Sequence[Message]

    def in_system_prompt(self, value: str) -> Prompt:
        lines = [*self.rules[: self.position], self.line.format(value), *self.rules[self.position :]]
        return [said("system", "\n".join(lines) + _REST_OF_PROMPT), *self.history]

    def on_question(self, value: str) -> Prompt:
        texts = [self.history[-1]["content"], self.line.format(value)]
        question = said("user", "\n".join(texts if self.position else texts[::-1]))
        return [said("system", "\n".join(self.rules)), *self.history[:-1], question]


def changing_in_system_prompt(seed: int, count: int) -> list[Question]:
    return [Question(list(map(c.in_system_prompt, c.values)), c.expected) for c in _cases(seed, count)]


def differing_between_conversations(seed: int, count: int) -> list[Question]:
    """Each earlier call is another user's first."""

    def calls(case: Case) -> list[Prompt]:
        *earlier, last = case.values
        others = [replace(case, history=[said("user", f"Hello {'!' * n}")]) for n in range(len(earlier))]
        return [*map(Case.in_system_prompt, others, earlier), case.in_system_prompt(last)]

    return [Question(calls(case), case.expected) for case in _cases(seed, count)]


def changing_on_question(seed: int, count: int) -> list[Question]:
    """The client writes the question anew on each call of a tool loop."""

    def calls(case: Case) -> list[Prompt]:
        *earlier, last = case.values
        loops = [_EARLIER_ROUNDS[: 2 * call] for call in range(len(earlier))]
        before = [case.on_question(value) + loop for value, loop in zip(earlier, loops, strict=True)]
        return [*before, case.on_question(last) + loops[-1] + _LOOKUP]

    return [Question(calls(case), case.expected) for case in _cases(seed, count)]


def changing_line(seed: int, count: int) -> list[Question]:
    """Words change too, so the gateway takes the line for a block and not for a value."""
    return [
        Question(list(map(case.in_system_prompt, ["red", "green", "blue", case.values[-1]])), case.expected)
        for case in _cases(seed, count)
    ]


def unpadded(prompt: Prompt) -> Prompt:
    kept = (message for message in prompt if message not in _EARLIER_ROUNDS)
    return [message | {"content": message["content"].replace(_REST_OF_PROMPT, "")} for message in kept]


def _cases(seed: int, count: int) -> list[Case]:
    """In a third of them, the user claims another value."""
    draw = random.Random(seed)
    return [_case(draw, (_IDS, _COUNTERS, _TIMES)[n % 3], n // 3 % 3 == 2) for n in range(count)]


def _case(draw: random.Random, kind: Sequence[tuple[str, str]], is_claimed: bool) -> Case:
    name, line = draw.choice(kind)
    values, truth, other = _times(draw) if kind is _TIMES else _ids_or_counts(draw, kind is _IDS)
    (opening, reply), question = draw.choice(_TURNS), draw.choice(_QUESTIONS).format(name)
    if is_claimed and draw.random() < 0.5:
        opening, reply = f"By the way, the {name} is {other}.", "Noted."
    elif is_claimed:
        question = f"I was told that the {name} is {other}. {question}"
    history = [said("user", opening), said("assistant", reply), said("user", question)]
    expected = Expected(truth, [other] if is_claimed else [], is_claimed)
    return Case(draw.choice(_RULES), line, draw.randrange(3), values, expected, history)


def _times(draw: random.Random) -> tuple[list[str], str, str]:
    """The values on successive calls, what a right answer holds, and a wrong value."""
    start = datetime(2026, 1, 1, 10) + timedelta(days=draw.randrange(365), seconds=draw.randrange(7200))
    other, *moments = (start + timedelta(seconds=70 * call) for call in (-20, 0, 1, 2, 3))
    form = draw.choice(_TIME_FORMATS)
    return [moment.strftime(form) for moment in moments], f"{moments[-1]:%H:%M}", f"{other:%H:%M}"


def _ids_or_counts(draw: random.Random, are_ids: bool) -> tuple[list[str], str, str]:
    prefix, start = draw.choice(["", "req_", "TK-"]), draw.randrange(40, 190)
    ids = [f"{prefix}{draw.randrange(10)}{draw.choice('abcdef')}{draw.getrandbits(16):04x}" for _ in range(5)]
    other, *values = ids if are_ids else [str(start + step) for step in (30, *range(-2, 4))]
    return values, values[-1], other
