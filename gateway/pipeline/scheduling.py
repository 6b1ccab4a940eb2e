"""A call, in the scheduler's terms."""

import time

import msgspec

from gateway.conversation.trail import link
from gateway.misses.changes import first_change
from gateway.pipeline.call import Call
from gateway.pipeline.diagnose import seat_of
from gateway.schedule.demand import Demand, Outcome, Sequel
from gateway.upstream.attempt import Attempt
from gateway.upstream.replicas.health import Replica

# No person reads an answer and replies as soon as this.
_MACHINE_PAUSE_S = 2.0


def demand_of(call: Call) -> Demand:
    visit, prompt = call.identity.visit, call.draft.prompt
    head = msgspec.msgpack.encode((prompt.sketch.model, prompt.sketch.systems, prompt.sketch.tools))
    return Demand(
        visit.conversation,
        prompt.tokens,
        visit.replica,
        # Even if its start has changed: a conversation that moved would hide the true cause of its miss.
        min(visit.prompt_tokens, prompt.tokens),
        # A repeat that is mostly head would pull every conversation that opens alike to one replica.
        call.identity.holders if prompt.tokens > 2 * prompt.head_tokens else (),
        call.tenant,
        call.batch,
        link(call.draft.trail.seed, head),
        prompt.head_tokens,
    )


def outcome_of(call: Call, attempt: Attempt, replica: Replica) -> Outcome:
    reply, previous = attempt.reply, call.identity.previous
    if reply.finish_reason is None:
        return Outcome()
    # A miss that the prompt itself explains says nothing about how much the replica holds.
    changed = previous and (
        first_change(previous, attempt.prompt, call.model.traits)
        or seat_of(replica, attempt.prompt).has_other_date(previous.seat)
    )
    guessed = not reply.has_calls and _loops_on_text(call)
    sequel = Sequel.ROUND if reply.has_calls or guessed else Sequel.TURN
    cached_tokens = None if changed else reply.cached_tokens
    return Outcome(sequel, reply.input_tokens, cached_tokens, reply.output_tokens, guessed)


def _loops_on_text(call: Call) -> bool:
    """Many agents find their commands in the answer's text, and no tool call shows that they will be back."""
    previous, history = call.identity.previous, call.draft.prompt.history
    if previous is None or previous.called:
        return False
    pause_s = time.time() - (time.monotonic() - call.started_s) - previous.ended_s
    return pause_s < _MACHINE_PAUSE_S or (bool(history) and history[-1].role == "tool")
