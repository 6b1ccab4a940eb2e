"""The fourth stage: get a call its place on a replica, and tell the scheduler how it ended."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import msgspec

from gateway.cluster.admission import Admission, Replicas
from gateway.cluster.guarded_placer import HELD
from gateway.conversation.prefix_keys import PrefixKeys, link
from gateway.misses.changes import first_change
from gateway.pipeline.call import Call
from gateway.pipeline.diagnose import cache_id
from gateway.prompt.composer import Prompt
from gateway.protocol.errors import ApiError
from gateway.schedule.request import Copy, Form, Outcome, SchedulingRequest, Sequel
from gateway.schedule.ticket import Lease
from gateway.state.conversations import Identity
from gateway.upstream.attempt import Attempt
from gateway.upstream.replicas.health import Replica

# No person reads an answer and replies as soon as this.
_MACHINE_PAUSE_S = 2.0
_ASK_AGAIN_S = 0.05
# What the hashes of a prompt already cover, and what may differ between two sendings of one request.
_NOT_IN_KEY = frozenset(
    {
        *("model", "messages", "prompt", "tools", "stream", "stream_options", "seed", "truncation"),
        *("max_tokens", "max_completion_tokens", "user", "safety_identifier", "metadata", "store"),
        *("service_tier", "prompt_cache_key", "prompt_cache_options", "cache_salt"),
    }
)


async def enter_when_allowed(
    admission: Admission, request: Callable[[float], SchedulingRequest], replicas: Replicas
) -> Lease:
    """`request` is given the time for which the quarantine has held the call back."""
    since_s, held_s = time.monotonic(), 0.0
    while True:
        try:
            return await admission.enter(request(held_s), replicas)
        except ApiError as refusal:
            if refusal.code != HELD:
                raise
        await asyncio.sleep(_ASK_AGAIN_S)
        held_s = time.monotonic() - since_s


@dataclass(slots=True)
class Admitter:
    """For one call."""

    _admission: Admission
    _call: Call
    _identity: Identity
    _keys: PrefixKeys
    # Told of the replica that the call is about to use, and of the call that it continues.
    _on_placed: Callable[[str, str | None], None]
    waited_s: float = 0.0

    async def enter(self, prompt: Prompt, replicas: Replicas, form: Form, is_first: bool) -> Lease:
        call, call_node, previous = self._call, self._identity.call_node, self._identity.previous
        if is_first and previous and previous.fingerprint.model != call.request.model:
            call_node.replica, call_node.prompt_tokens = previous.homes.get(call.request.model), 0
        since_s = time.monotonic()
        try:
            lease = await enter_when_allowed(self._admission, partial(self._request, prompt, form), replicas)
        finally:
            self.waited_s += time.monotonic() - since_s
        call_node.replica, call_node.prompt_tokens = lease.replica, prompt.tokens
        self._on_placed(lease.replica, call_node.parent)
        return lease

    def leave(self, lease: Lease, attempt: Attempt, replica: Replica, has_crashed: bool) -> None:
        reply, previous, token_s = attempt.reply, self._identity.previous, attempt.token_s
        if token_s:
            replica.pace.observe(self._identity.call_node.id, token_s)
        if reply.finish_reason is None or has_crashed:
            return self._admission.leave(lease, Outcome(has_crashed=has_crashed, token_s=token_s), attempt)
        # A miss that the prompt itself explains says nothing about how much the replica holds.
        changed = previous and (
            first_change(previous, attempt.prompt, self._call.model.template)
            or cache_id(replica, attempt.prompt).has_other_date(previous.cache)
        )
        guessed = not reply.has_calls and self._loops_on_text(attempt.prompt)
        sequel = Sequel.ROUND if reply.has_calls or guessed else Sequel.TURN
        cached_tokens = None if changed else reply.cached_tokens
        outcome = Outcome(
            sequel, reply.input_tokens, cached_tokens, reply.output_tokens, guessed, token_s=token_s
        )
        return self._admission.leave(lease, outcome, attempt)

    def _request(self, prompt: Prompt, form: Form, held_s: float) -> SchedulingRequest:
        call_node, fingerprint = self._identity.call_node, prompt.fingerprint
        head = msgspec.msgpack.encode((fingerprint.model, fingerprint.systems, fingerprint.tools))
        # It is stored with the call, so that a new leader knows which conversations share a head.
        call_node.cached_head = link(self._keys.seed, head), prompt.head_tokens
        request, fields = self._call.request, self._call.request.fields
        options = msgspec.json.encode([(name, fields[name]) for name in sorted(fields.keys() - _NOT_IN_KEY)])
        return SchedulingRequest(
            call_node.conversation,
            prompt.tokens,
            call_node.replica,
            # Even if its start has changed: a conversation that moved would hide the true cause of its miss.
            min(call_node.prompt_tokens, prompt.tokens),
            # A repeat that is mostly head would pull every conversation that opens alike to one replica.
            self._identity.holders if prompt.tokens > 2 * prompt.head_tokens else (),
            self._call.tenant,
            self._call.batch,
            *call_node.cached_head,
            call_node.id,
            Copy(link(self._keys.request + call_node.cached_head[0], options), form, held_s),
            request.sequences,
            request.max_output_tokens,
        )

    def _loops_on_text(self, prompt: Prompt) -> bool:
        """Many agents find their commands in the answer's text, with no tool call to show a loop."""
        previous, history = self._identity.previous, prompt.history
        if previous is None or previous.called:
            return False
        pause_s = self._call.at_s - previous.ended_s
        return pause_s < _MACHINE_PAUSE_S or (bool(history) and history[-1].role == "tool")
