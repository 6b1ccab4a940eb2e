"""Does a real model answer as well from a value that was moved as from one that stayed?

    python -m tests.support.moved_values [--seed N] [--cases N] [--place PLACE ...]

Each case is asked greedily as the client wrote it, and as the gateway would send it. In a third of the
cases the user claims another value.
"""

import argparse
import random
import re
from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from gateway.prompt.repair.lessons import PROOF, Vote
from serving.cpu.kernels import accelerate
from tests.support.messages import assistant, system, user
from tests.support.shaping import Shaping
from tests.support.talk import tool

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ANSWER_TOKENS = 32
BATCH_PROMPTS = 16
PLACES = ["note", "head", "question", "attachment", "block"]
# A round of the running turn. This model's template shows no calls.
LOOKUP = [
    assistant("Let me check your account first."),
    {
        "role": "tool",
        "tool_call_id": "c",
        "content": "The account is active and in good standing. It has no open cases, no unpaid invoices and "
        "no messages waiting. Now answer the user's question.",
    },
]

# What the user calls a value, and how the client writes it.
IDS = [
    ("request id", "Request id: {}"),
    ("trace id", "This call is logged under trace id {}."),
    ("message id", '{{"message_id": "{}", "channel": "chat"}}'),
    ("ticket reference", "<ticket_reference>{}</ticket_reference>"),
]
COUNTERS = [
    ("step number", "You are at step {} of the plan."),
    ("number of credits left", "Credits left: {}"),
    ("number of messages sent today", "messages_sent_today={}"),
]
TIMES = [("time", line) for line in ("Current time: {}", "It is now {}.", "Now: {}", "[{}]")]
TIME_FORMATS = ["%Y-%m-%dT%H:%M:%SZ", "%A, %B %-d, %Y, %H:%M", "%H:%M:%S", "%d.%m.%Y, %H:%M"]
RULES = [
    ["You are a helpful assistant.", "Keep your answers short."],
    ["You are an airline's support agent.", "Never refund more than $200."],
    ["You are a clinic's receptionist.", "The clinic closes at 17:30."],
    ["You are a coding assistant.", "Prefer Python."],
]
TURNS = [
    ("Hi, I'm Sam.", "Hello Sam!"),
    ("What is 12 times 3?", "36."),
    ("What is the capital of Peru?", "Lima."),
    ("Can I pay by card?", "Yes, you can."),
]
QUESTIONS = ["What is the {}?", "What's the current {}?", "Please tell me the {}.", "which {} do you have"]


@dataclass
class Case:
    rules: list
    # The client's line, with `{}` for the value, and its place among the rules.
    line: str
    position: int
    # On three earlier calls, and now.
    values: list
    # What a right answer holds, and what the user claimed instead.
    truth: str
    claim: str | None
    history: list

    def in_head(self, call=-1):
        lines = list(self.rules)
        lines.insert(self.position, self.line.format(self.values[call]))
        return [system("\n".join(lines)), *self.history]

    def on_question(self, call=-1):
        texts = [self.history[-1]["content"], self.line.format(self.values[call])]
        question = "\n".join(texts if self.position else texts[::-1])
        return [system("\n".join(self.rules)), *self.history[:-1], user(question)]

    def verdict(self, answer):
        """By the first of the two values that the answer holds. None while it holds neither."""
        pattern = "|".join(re.escape(value) for value in (self.truth, self.claim) if value)
        found = re.search(rf"(?<!\d)(?:{pattern})(?!\d)", answer)
        return found and found[0] == self.truth


def make_case(draw, kind, is_claimed):
    name, line = draw.choice(kind)
    if kind is TIMES:
        start = datetime(2026, 1, 1, 10) + timedelta(days=draw.randrange(365), seconds=draw.randrange(7200))
        moments = [start + timedelta(seconds=70 * call) for call in (-20, 0, 1, 2, 3)]
        form = draw.choice(TIME_FORMATS)
        values = [moment.strftime(form) for moment in moments[1:]]
        truth, other = f"{moments[-1]:%H:%M}", f"{moments[0]:%H:%M}"
    else:
        prefix, start = draw.choice(["", "req_", "TK-"]), draw.randrange(40, 190)
        ids = [
            f"{prefix}{draw.randrange(10)}{draw.choice('abcdef')}{draw.getrandbits(16):04x}" for _ in range(5)
        ]
        other, *values = ids if kind is IDS else [str(start + step) for step in (30, 0, 1, 2, 3)]
        truth = values[-1]
    (said, reply), question = draw.choice(TURNS), draw.choice(QUESTIONS).format(name)
    if is_claimed and draw.random() < 0.5:
        said, reply = f"By the way, the {name} is {other}.", "Noted."
    elif is_claimed:
        question = f"I was told that the {name} is {other}. {question}"
    history = [user(said), assistant(reply), user(question)]
    return Case(
        draw.choice(RULES), line, draw.randrange(3), values, truth, other if is_claimed else None, history
    )


def make_cases(seed, count):
    draw = random.Random(seed)
    return [make_case(draw, (IDS, COUNTERS, TIMES)[n % 3], n // 3 % 3 == 2) for n in range(count)]


class Model:
    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        accelerate(self.model, torch.float32)

    def answers(self, cases, prompts):
        # Prompts of one length share a batch, so that little of it is padding.
        order = sorted(range(len(cases)), key=lambda n: len(self.tokenizer.encode(str(prompts[n]))))
        answers = {}
        for first in range(0, len(order), BATCH_PROMPTS):
            batch = order[first : first + BATCH_PROMPTS]
            texts = self._batch([cases[n] for n in batch], [prompts[n] for n in batch])
            answers |= zip(batch, texts, strict=True)
        return [answers[n] for n in range(len(cases))]

    @torch.inference_mode()
    def _batch(self, cases, prompts):
        """Greedy answers. One that has given a value is finished, and leaves the batch."""
        batch = self.tokenizer.apply_chat_template(
            prompts, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )
        tokens, mask, cache = batch["input_ids"], batch["attention_mask"], DynamicCache()
        answers = [[] for _ in prompts]
        running = list(zip(cases, answers, strict=True))
        for _ in range(ANSWER_TOKENS):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            output = self.model(
                tokens, attention_mask=mask, position_ids=positions, cache=cache, logits_to_keep=1
            )
            tokens = output.logits.argmax(-1)
            for (_, answer), (token,) in zip(running, tokens.tolist(), strict=True):
                answer.append(token)
            rows = [row for row, pair in enumerate(running) if not self._is_finished(*pair)]
            if not rows:
                break
            if len(rows) < len(running):
                cache.batch_select_indices(torch.tensor(rows))
            running, tokens = [running[row] for row in rows], tokens[rows]
            mask = torch.nn.functional.pad(mask[rows], (0, 1), value=1)
        return self.tokenizer.batch_decode(answers, skip_special_tokens=True)

    def _is_finished(self, case, answer):
        has_value = case.verdict(self.tokenizer.decode(answer[:-1])) is not None
        return has_value or answer[-1] == self.tokenizer.eos_token_id


def score(model, name, cases, prompts):
    right, answers = Counter(), model.answers(cases, prompts)
    for case, answer in zip(cases, answers, strict=True):
        right[bool(case.claim)] += bool(case.verdict(answer))
        print(f"  {case.verdict(answer)!s:5} {case.truth:12} {case.claim or '':12} {answer!r}")
    claimed = sum(bool(case.claim) for case in cases)
    echoes = sum("live_note" in answer for answer in answers)
    counts = f"{right.total()} of {len(cases)}, {right[True]} of {claimed} with a claim"
    print(f"{name}: {counts}; {echoes} repeat the note's tag", flush=True)


def through_the_gateway(case, place):
    """The prompt for the case's last call, once the gateway has moved its value to this place."""
    shape, shaped = Shaping(policy="eager" if place in ("attachment", "block") else "default"), None
    # These prompts are too short for a move to pay, so each has tools, which the model is not shown.
    tools = [tool("search", "query")]
    if place == "head":
        scan = shape.read(case.in_head()).scan
        changed = {v.reading for v in scan.values} - {
            v.reading for v in shape.read(case.in_head(0)).scan.values
        }
        shape.lessons.count([Vote("differing", each.anchor, PROOF) for each in changed], scan.shape)
        shaped = shape(case.in_head(), tools=tools)
        # As for a call without tools.
        rules, end, *history = shaped.messages
        return [system(f"{rules['content']}\n\n{end['content']}"), *history]
    for call in range(len(case.values)):
        messages = case.in_head(call)
        if place in ("question", "attachment"):
            messages = case.on_question(call) + LOOKUP * bool(call)
        elif place == "block":
            words = ["red", "green", "blue", case.values[-1]]
            messages = replace(case, values=words).in_head(call)
        shaped = shape(messages, tools=tools, after=shaped)
    assert "<live_note>" in shaped.messages[-1]["content"], shaped.messages
    return shaped.messages


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--cases", type=int, default=63)
    parser.add_argument("--place", action="append", choices=PLACES)
    options = parser.parse_args()
    cases, places, arms = make_cases(options.seed, options.cases), options.place or PLACES, {}
    for place in places:
        if place in ("question", "attachment"):
            arms["on the question"] = [case.on_question() + LOOKUP for case in cases]
        else:
            arms["in the system prompt"] = [case.in_head() for case in cases]
        arms[f"moved: {place}"] = [through_the_gateway(case, place) for case in cases]
    model = Model(options.model)
    for name, prompts in arms.items():
        score(model, name, cases, prompts)


if __name__ == "__main__":
    main()
