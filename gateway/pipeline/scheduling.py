"""A call, in the scheduler's terms."""

import time

import msgspec

from gateway.conversation.prefix_keys import link
from gateway.misses.changes import first_change
from gateway.pipeline.call import Call
from gateway.pipeline.diagnose import cache_id
from gateway.schedule.request import Outcome, SchedulingRequest, Sequel
from gateway.upstream.attempt import Attempt
from gateway.upstream.replicas.health import Replica

# No person reads an answer and replies as soon as this.
_MACHINE_PAUSE_S = 2.0


def scheduling_request(call: Call) -> SchedulingRequest:
    call_node, prompt = call.identity.call_node, call.builder.prompt
    head = msgspec.msgpack.encode(
        (prompt.fingerprint.model, prompt.fingerprint.systems, prompt.fingerprint.tools)
    )
    # It is stored with the call, so that a new leader knows which conversations share a head.
    call_node.cached_head = link(call.builder.prefix_keys.seed, head), prompt.head_tokens
    return SchedulingRequest(
        call_node.conversation,
        prompt.tokens,
        call_node.replica,
        # Even if its start has changed: a conversation that moved would hide the true cause of its miss.
        min(call_node.prompt_tokens, prompt.tokens),
        # A repeat that is mostly head would pull every conversation that opens alike to one replica.
        call.identity.holders if prompt.tokens > 2 * prompt.head_tokens else (),
        call.tenant,
        call.batch,
        *call_node.cached_head,
        call_node.id,
    )


def outcome_of(call: Call, attempt: Attempt, replica: Replica) -> Outcome:
    reply, previous = attempt.reply, call.identity.previous
    if reply.finish_reason is None:
        return Outcome()
    # A miss that the prompt itself explains says nothing about how much the replica holds.
    changed = previous and (
        first_change(previous, attempt.prompt, call.model.template)
        or cache_id(replica, attempt.prompt).has_other_date(previous.cache)
    )
    guessed = not reply.has_calls and _loops_on_text(call)
    sequel = Sequel.ROUND if reply.has_calls or guessed else Sequel.TURN
    cached_tokens = None if changed else reply.cached_tokens
    return Outcome(sequel, reply.input_tokens, cached_tokens, reply.output_tokens, guessed)


def _loops_on_text(call: Call) -> bool:
    """Many agents find their commands in the answer's text, and no tool call shows that they will be back."""
    previous, history = call.identity.previous, call.builder.prompt.history
    if previous is None or previous.called:
        return False
    pause_s = time.time() - (time.monotonic() - call.started_s) - previous.ended_s
    return pause_s < _MACHINE_PAUSE_S or (bool(history) and history[-1].role == "tool")
