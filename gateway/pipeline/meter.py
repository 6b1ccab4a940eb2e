"""Fill in a ledger entry's tokens and seconds from an engine's response, and write it."""

import asyncio
from collections.abc import Callable

from gateway.cluster.admission import Admission
from gateway.misses.counts import Counts
from gateway.schedule.request import GpuShare
from gateway.schedule.spans import Span
from gateway.store.entry import Entry
from gateway.store.ledger_tables import HOUR_S
from gateway.tasks import TaskSet
from gateway.upstream.attempt import Attempt


class Meter:
    def __init__(self, admission: Admission, tasks: TaskSet, write: Callable[[Entry], None]) -> None:
        self._admission, self._tasks, self._write = admission, tasks, write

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

    def write(self, entry: Entry, attempt: Attempt | None = None) -> None:
        """With its GPU seconds, for which it waits if another gateway leads."""
        share = attempt.gpu_share if attempt else None
        if share is None:
            entry.gpu_s = entry.gpu_prefill_s = entry.gpu_decode_s = 0.0
            self._write(entry)
        elif share.done():
            self._write_with(entry, share.result())
        else:
            self._tasks.start(self._write_when_known(entry, share))

    async def _write_when_known(self, entry: Entry, share: asyncio.Future[GpuShare | None]) -> None:
        known = None
        try:
            known = await asyncio.shield(share)
        finally:
            self._write_with(entry, known)

    def _write_with(self, entry: Entry, share: GpuShare | None) -> None:
        if share:
            entry.gpu_s = gpu_s = share.prefill_s + share.decode_s
            # The first token comes from the prefill.
            entry.gpu_decode_s = share.decode_s if entry.output_tokens > 1 else 0.0
            entry.gpu_prefill_s = gpu_s - entry.gpu_decode_s
            if share.hour_price is not None:
                entry.cost = gpu_s * share.hour_price / HOUR_S
        self._write(entry)
