"""What a replica's KV tiers add to its model: which of its cache is on the GPU, and which calls may run."""

import math
from collections import Counter

from gateway.schedule.gpu_queue import GpuQueue
from gateway.schedule.request import Outcome
from gateway.schedule.residency import Residency
from gateway.schedule.ticket import Allocation, Ticket
from gateway.schedule.tiers import NO_REACH, Reach, Tiers

# Of the GPU's cache, what the calls sent to it may take. The engine's own queue then never runs dry.
_GPU_OVERCOMMIT = 1.5


class Offload:
    """Without `tiers` it does nothing."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.tiers: Tiers | None = None
        self.on_gpu, self.queue = Residency(Counter()), GpuQueue()

    @property
    def has_disk(self) -> bool:
        return bool(self.tiers and self.tiers.has_disk)

    def disk_ratio(self, prefill_s: float) -> float:
        """A token's load from the disk, over its prefill."""
        return self.tiers.load_s(prefill_s)[1] / prefill_s if self.tiers else math.inf

    def reach(self, ticket: Ticket, warm_tokens: int, prefill_s: float) -> Reach:
        """`warm_tokens` are those thought to be in memory, and `prefill_s` is for one token."""
        if not (tiers := self.tiers):
            return NO_REACH
        request, head, is_home = ticket.request, ticket.head, self._url == ticket.request.warm_on
        gpu_tokens = self.on_gpu.kept_tokens(request) if is_home else 0
        if head in self.on_gpu.cached.heads:
            gpu_tokens = max(gpu_tokens, head.tokens)
        # A repeat shows no sign of how long ago its prompt was sent, and mostly comes at once.
        if self._url in request.holders and not is_home:
            gpu_tokens = request.prompt_tokens
        # Whatever else is cached is shared with other conversations, and so in frequent use.
        sent_tokens = max(request.warm_tokens, head.tokens) if is_home or tiers.has_disk else 0
        ram_tokens = max(gpu_tokens, warm_tokens, 0 if tiers.has_disk else sent_tokens)
        reaches = gpu_tokens, ram_tokens, max(ram_tokens, sent_tokens)
        return Reach(max(1, request.prompt_tokens), *reaches, *tiers.load_s(prefill_s))

    def start(self, ticket: Ticket, lease: Allocation, tokens: int) -> None:
        if self.tiers:
            lease.on_gpu = self.on_gpu.start(
                lease.resident.conversation, ticket.request.tenant, ticket.head, tokens
            )
            self.queue.add(lease, tokens)

    def finish(self, lease: Allocation, tokens: int, now_s: float) -> None:
        if lease.on_gpu:
            self.on_gpu.finish(lease.on_gpu, tokens, Outcome(), now_s, 0.0)
            self.queue.remove(lease)

    def fit(self, gpu_tokens: float) -> None:
        self.on_gpu.evict_down_to(gpu_tokens)
        self.queue.fill(_GPU_OVERCOMMIT * gpu_tokens)
