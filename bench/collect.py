"""Replaying a workload one call at a time, and noting what each call cost."""

from dataclasses import dataclass

from bench.target import Target
from bench.workloads import Workload
from serving.meters import Meter
from serving.progress import Progress


@dataclass(frozen=True)
class Cost:
    """Of one call, or a sum or mean of several. None where the hardware does not say."""

    sent_tokens: float
    prefilled_tokens: float
    prefill_s: float
    busy_s: float | None
    joules: float | None


def replay(workload: Workload, model: str, target: Target, meter: Meter, progress: Progress) -> list[Cost]:
    costs = []
    with progress.step(workload.name) as show:
        before = target.prefill_totals()
        for number, request in enumerate(workload.requests, 1):
            show(f"{workload.step} {number} of {len(workload.requests)}")
            meter.start()
            sent_tokens, cached_tokens = target.call({"model": model, **request})
            # Stopped first, so that serving /metrics is not charged to the call.
            usage = meter.stop()
            after = target.prefill_totals_after_call(before)
            prefill_s, before = after.seconds - before.seconds, after
            costs.append(
                Cost(sent_tokens, sent_tokens - cached_tokens, prefill_s, usage.busy_s, usage.joules)
            )
    return costs
