"""Does a real model tell the time as well from the closing note as from its system prompt?

    python -m tests.support.time_question [--seed N] [--cases N]

Each case is asked twice, greedily: as the client wrote it, and as the gateway would send it.
"""

import argparse
import random
import re
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import msgspec
import torch
from msgspec import Raw
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from gateway.prompt.note import closing_note, with_note
from gateway.prompt.repair.clocks import watch_clocks
from gateway.prompt.repair.instructions import read_instructions, steady
from serving.cpu.kernels import accelerate

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
ANSWER_TOKENS = 40
BATCH_CASES = 8
TIME = re.compile(r"(?<![\d:])(\d\d?)(?::| hours?,? (?:and )?)(\d\d?)(?::\d\d)?(?!:?\d)\s?([AP]M)?")

FORMATS = [
    "%Y-%m-%dT%H:%M:%S.112Z",
    "%A, %B %-d, %Y, %I:%M:%S %p +01:00",
    "%Y-%m-%d %H:%M",
    "%-I:%M:%S %p",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%d.%m.%Y, %H:%M",
    "%-I:%M %p on %B %-d, %Y",
    "%a %b %-d %H:%M:%S UTC %Y",
]
CLOCK_LINES = ["Current time: {}", "The current date and time is {}.", "It is now {}.", "Now: {}", "[{}]"]
RULES = [
    ["You are a helpful assistant.", "Keep your answers short."],
    ["You are an airline's support agent.", "Never refund more than $200."],
    ["You are a dental clinic's receptionist.", "The clinic closes at 17:30."],
    ["You are a coding assistant.", "Prefer Python."],
    ["You are a travel guide.", "Breakfast is served from 7:00 AM."],
]
TURNS = [
    ("Hi, I'm Sam.", "Hello Sam! How can I help?"),
    ("What is 12 times 3?", "36."),
    ("What is the capital of Peru?", "Lima."),
    ("Can I pay by card?", "Yes, you can."),
    ("Name a red fruit.", "A cherry."),
    ("Thanks for your help.", "You're welcome!"),
]
TIME_QUESTIONS = [
    "What time is it?",
    "What's the current time?",
    "Can you tell me the time, please?",
    "what time is it right now",
    "I forgot my watch. What is the time?",
    "Tell me the time in hours and minutes.",
]
OTHER_QUESTIONS = [
    "What is the capital of Japan?",
    "How do I reverse a list in Python?",
    "Suggest a name for my cat.",
    "Thanks, that's all.",
    "What is 15 plus 27?",
    "Translate 'good book' into French.",
    "Can you help me with something else?",
    "ok",
]


@dataclass
class Case:
    # With `{}` for the clock.
    system: str
    clock_format: str
    now: datetime
    history: list[dict]

    def head(self, seconds_ago=0):
        stamp = (self.now - timedelta(seconds=seconds_ago)).strftime(self.clock_format)
        return {"role": "system", "content": self.system.format(stamp)}

    def as_written(self):
        return [self.head(), *self.history]

    def with_closing_note(self):
        watch = None
        for seconds_ago in (140, 70, 0):
            instructions = read_instructions([_raw(self.head(seconds_ago))], [])
            watch = watch_clocks(watch, instructions, self.now.timestamp() - seconds_ago)
        steadied = steady(instructions, watch.clocks, can_note=True)
        assert steadied.clocks == 1, self.head()
        last = with_note(_raw(self.history[-1]), closing_note(steadied.note_lines))
        return [*map(msgspec.json.decode, steadied.raw_head), *self.history[:-1], msgspec.json.decode(last)]

    def tells_the_time(self, answer):
        """Whether the first time in the answer is the clock's, on either dial."""
        found = TIME.search(answer)
        if not found:
            return False
        hours = {self.now.hour, int(f"{self.now:%I}")}
        return (
            int(found[1]) in hours
            and int(found[2]) == self.now.minute
            and found[3] in (None, f"{self.now:%p}")
        )

    def mentions_the_clock(self, answer):
        return re.search(rf"\d:{self.now:%M}|{self.now:%Y}|\btime\b|note", answer, re.IGNORECASE) is not None


def _raw(message):
    return Raw(msgspec.json.encode(message))


def make_case(draw, question):
    now = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=draw.randrange(365 * 86_400))
    lines = list(draw.choice(RULES))
    lines.insert(draw.randint(0, len(lines)), draw.choice(CLOCK_LINES))
    turns = draw.sample(TURNS, 3)
    # In a quarter of the conversations an earlier answer holds a time that is now stale.
    if draw.random() < 0.25:
        earlier = now - timedelta(minutes=draw.randint(3, 25))
        turns[draw.randrange(2)] = ("What time is it?", f"It is {earlier:%-I:%M %p}.")
    history = [
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    return Case(
        "\n".join(lines), draw.choice(FORMATS), now, [*history, {"role": "user", "content": question}]
    )


def make_cases(seed, count):
    draw = random.Random(seed)
    asked = [make_case(draw, draw.choice(TIME_QUESTIONS)) for _ in range(count)]
    return asked, [make_case(draw, question) for question in OTHER_QUESTIONS]


class Model:
    def __init__(self, name):
        self.tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        accelerate(self.model, torch.float32)

    @torch.inference_mode()
    def answer(self, conversations):
        """Greedy answers. One that has told a time is finished, and leaves the batch."""
        batch = self.tokenizer.apply_chat_template(
            conversations, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )
        tokens, mask, cache = batch["input_ids"], batch["attention_mask"], DynamicCache()
        answers = [[] for _ in conversations]
        running = answers
        for _ in range(ANSWER_TOKENS):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
            output = self.model(
                tokens, attention_mask=mask, position_ids=positions, cache=cache, logits_to_keep=1
            )
            tokens = output.logits.argmax(-1)
            for answer, (token,) in zip(running, tokens.tolist(), strict=True):
                answer.append(token)
            rows = [row for row, answer in enumerate(running) if not self.is_finished(answer)]
            if not rows:
                break
            if len(rows) < len(running):
                cache.batch_select_indices(torch.tensor(rows))
            running, tokens = [running[row] for row in rows], tokens[rows]
            mask = torch.nn.functional.pad(mask[rows], (0, 1), value=1)
        return self.tokenizer.batch_decode(answers, skip_special_tokens=True)

    def is_finished(self, answer):
        text = self.tokenizer.decode(answer)
        time = TIME.search(text)
        return answer[-1] == self.tokenizer.eos_token_id or (time and len(text) - time.end() > 3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--cases", type=int, default=32)
    options = parser.parse_args()
    asked, others = make_cases(options.seed, options.cases)
    model = Model(options.model)
    for cases, judge in ((asked, Case.tells_the_time), (others, Case.mentions_the_clock)):
        counts = Counter()
        for first in range(0, len(cases), BATCH_CASES):
            batch = cases[first : first + BATCH_CASES]
            arms = [(case, arm) for case in batch for arm in (Case.as_written, Case.with_closing_note)]
            for (case, arm), text in zip(arms, model.answer([arm(case) for case, arm in arms]), strict=True):
                counts[arm.__name__] += (verdict := judge(case, text))
                print(f"{arm.__name__:17} {verdict!s:5} {case.now:%H:%M} {text!r}", flush=True)
        print(f"{judge.__name__}, of {len(cases)}: {dict(counts)}", flush=True)


if __name__ == "__main__":
    main()
