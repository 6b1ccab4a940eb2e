"""Fill in a ledger entry's tokens and seconds from an engine's response."""

from gateway.cluster.admission import Admission
from gateway.misses.counts import Counts
from gateway.schedule.spans import Span
from gateway.store.entry import Entry
from gateway.upstream.attempt import Attempt


class Meter:
    def __init__(self, admission: Admission) -> None:
        self._admission = admission

    def learn(self, attempt: Attempt, counts: Counts) -> None:
        if attempt.output_s is not None and not counts.estimated:
            reload = attempt.reach.reload(counts.input_tokens, counts.cached_tokens)
            # A stream's time is that of its first token, which the prefill gives.
            decoded_tokens = 0 if attempt.streamed else max(0, counts.output_tokens - 1)
            tokens = counts.input_tokens - counts.cached_tokens, counts.cached_tokens, decoded_tokens
            span = Span(attempt.started_s, attempt.output_s).less(reload.seconds)
            self._admission.observe(attempt.replica, tokens, span, attempt.other_calls)

    def charge(self, entry: Entry, attempt: Attempt, counts: Counts) -> None:
        """Set the entry's `lost_tokens` first."""
        entry.replica, entry.response_id = attempt.replica, attempt.reply.id
        entry.input_tokens, entry.cached_tokens, entry.cache_write_tokens, entry.output_tokens = counts[:4]
        entry.estimated = counts.estimated
        prefill_s, cached_tokens = self._admission.costs[attempt.replica].prefill_s, counts.cached_tokens
        new_tokens = counts.input_tokens - cached_tokens
        entry.prefill_s = prefill_s(new_tokens, cached_tokens)
        entry.ram_tokens, entry.disk_tokens, entry.reload_s = attempt.reach.reload(*counts[:2])
        entry.saved_s = max(0.0, prefill_s(cached_tokens, 0) - entry.reload_s)
        entry.lost_s = prefill_s(min(entry.lost_tokens, new_tokens), cached_tokens)
