"""The gateway's prompt code with no server around it, counting three bytes a token."""

import json
from dataclasses import dataclass

import msgspec

from gateway.prompt.edits import Edits
from gateway.prompt.limits import limits_for
from gateway.prompt.policy import Policy, policy_fields
from gateway.prompt.shaper import Shaper
from gateway.prompt.tokens import ESTIMATE, Overhead, TokenCounter
from gateway.prompt.transcript import Reader

POLICIES = {name: Policy(**fields) for name, fields in policy_fields({}).items()}
OUTPUT_RESERVE = 0.125


@dataclass
class Shaped:
    messages: list
    edits: Edits
    untouched: bool


class Shaping:
    def __init__(self, context_tokens=8192, policy="default", memo_bytes=2**24, tokenizer=ESTIMATE):
        self.counter = TokenCounter(tokenizer, Overhead(), context_tokens)
        self.policy = POLICIES[policy] if isinstance(policy, str) else policy
        self._reader = Reader(self.counter, memo_bytes)
        self._shaper = Shaper(self.counter, OUTPUT_RESERVE, memo_bytes)

    def read(self, messages, seed=b"seed"):
        return self._reader.read(seed, [msgspec.Raw(msgspec.json.encode(message)) for message in messages])

    def limits(self, messages):
        return limits_for(
            self.policy, self.counter.context_tokens, OUTPUT_RESERVE, self.read(messages).head_tokens
        )

    def __call__(self, messages, forced=None):
        prompt = self._shaper.shape(self.read(messages), self.policy, forced or {})
        sent = messages if prompt.messages is None else json.loads(msgspec.json.encode(prompt.messages))
        return Shaped(sent, prompt.edits, untouched=prompt.messages is None)
