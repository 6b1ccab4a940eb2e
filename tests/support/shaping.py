"""The gateway's prompt code with no server around it, counting three bytes a token."""

import json
from dataclasses import dataclass

import msgspec

from gateway.prompt.composer import Composer, Prompt
from gateway.prompt.edits import Edits
from gateway.prompt.guards import tripped
from gateway.prompt.policy import Policy, policy_fields
from gateway.prompt.repair.stabilise import Shared, as_it_came, stabilise
from gateway.prompt.template import TemplateCapabilities
from gateway.prompt.tokens import ESTIMATE, Overhead, TokenCounter
from gateway.prompt.transcript import Inputs, Reader
from gateway.prompt.window.shaper import CutTerms, Shaper
from gateway.prompt.window.summary import Written

POLICIES = {name: Policy(**fields) for name, fields in policy_fields({}).items()}
OUTPUT_RESERVE = 0.125


def raw(value):
    return msgspec.Raw(msgspec.json.encode(value))


@dataclass
class Shaped:
    messages: list
    tools: list | None
    edits: Edits
    untouched: bool
    prompt: Prompt


class Shaping:
    def __init__(self, context_tokens=8192, policy="default", memo_bytes=2**24, tokenizer=ESTIMATE):
        self.counter = TokenCounter(tokenizer, Overhead(), context_tokens)
        policy = POLICIES[policy] if isinstance(policy, str) else policy
        self.policy = policy.hands_off() if policy.observe else policy
        self._reader = Reader(self.counter, memo_bytes)
        self._composer = Composer(
            Shaper(self.counter, OUTPUT_RESERVE, memo_bytes), self.counter, TemplateCapabilities()
        )

    def read(self, messages, seed=b"seed", tools=None):
        inputs = Inputs("model", [raw(message) for message in messages], tools and raw(tools), {})
        return self._reader.read(seed, inputs, self.policy.volatile)

    def limits(self, messages):
        return self._composer.shaper.limits(self.read(messages), self.policy)

    def __call__(self, messages, forced=None, tools=None, after=None, now_s=0.0):
        """`after` is what the conversation's previous call gave."""
        transcript, previous = self.read(messages, tools=tools), after and after.prompt.fingerprint
        stable = as_it_came(transcript)
        if self.policy.stabilise:
            stable = stabilise(transcript, previous, Shared(), self._reader, now_s)
        trip = tripped(transcript.history, self.policy, may_enforce=bool(tools))
        prompt = self._composer.compose(stable, self.policy, CutTerms(forced or {}), Written(), trip)
        sent = {"messages": messages, "tools": tools} | json.loads(msgspec.json.encode(prompt.changed_fields))
        return Shaped(sent["messages"], sent["tools"], prompt.edits, not prompt.changed_fields, prompt)
