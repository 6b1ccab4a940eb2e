"""The gateway's prompt code with no server around it, counting three bytes a token."""

import json
from dataclasses import dataclass

import msgspec

from gateway.prompt.composer import Composer, Prompt
from gateway.prompt.edits import Edits
from gateway.prompt.guards import tripped
from gateway.prompt.policy import Policy, policy_fields
from gateway.prompt.repair.lessons import Lessons
from gateway.prompt.repair.retention import Retention
from gateway.prompt.repair.stabilise import Known, as_it_came, stabilise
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
    retention: Retention | None


class Shaping:
    def __init__(
        self, context_tokens=8192, policy="default", memo_bytes=2**24, tokenizer=ESTIMATE, learns=False
    ):
        """With `learns`, its conversations teach each other."""
        self.lessons, self._learns, self._template = Lessons(), learns, TemplateCapabilities(is_probed=True)
        self.counter = TokenCounter(tokenizer, Overhead(), context_tokens)
        policy = POLICIES[policy] if isinstance(policy, str) else policy
        self.policy = policy.hands_off() if policy.observe else policy
        self.reader = Reader(self.counter, memo_bytes)
        self._composer = Composer(
            Shaper(self.counter, OUTPUT_RESERVE, memo_bytes), self.counter, self._template
        )

    def read(self, messages, seed=b"seed", tools=None):
        inputs = Inputs("model", [raw(message) for message in messages], tools and raw(tools), {})
        return self.reader.read(seed, inputs, self.policy.volatile)

    def limits(self, messages):
        return self._composer.shaper.limits(self.read(messages), self.policy)

    def __call__(self, messages, forced=None, tools=None, after=None, now_s=0.0):
        """`after` is what the conversation's previous call gave."""
        transcript, previous = self.read(messages, tools=tools), after and after.prompt.fingerprint
        # As the store keeps it.
        previous = previous and msgspec.msgpack.decode(msgspec.msgpack.encode(previous), type=type(previous))
        stable = as_it_came(transcript)
        if self.policy.stabilise:
            retention, max_tokens = (
                after and after.retention,
                self.counter.context_tokens * (1 - OUTPUT_RESERVE),
            )
            known = Known(now_s, previous, retention, None, self.lessons, self._template, max_tokens)
            stable = stabilise(transcript, self.policy, known, self.reader)
            if self._learns:
                self.lessons.count(stable.votes, stable.shape)
        trip = tripped(transcript.history, self.policy, may_enforce=bool(tools))
        prompt = self._composer.compose(stable, self.policy, CutTerms(forced or {}), Written(), trip)
        sent = {"messages": messages, "tools": tools} | json.loads(msgspec.json.encode(prompt.changed_fields))
        return Shaped(
            sent["messages"], sent["tools"], prompt.edits, not prompt.changed_fields, prompt, stable.retention
        )
