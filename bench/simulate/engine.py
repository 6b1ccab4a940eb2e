"""vLLM's engine as a step machine: chunked prefill, batched decode and preemption. It has no clock."""

from bisect import bisect_left
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bench.simulate.blocks import BlockPool, Tier
from bench.simulate.profile import Profile


class Token(NamedTuple):
    """One generated token. That which is `first` ends the prefill, and that which is `last` the request."""

    request: Hashable
    first: bool
    last: bool
    cached_tokens: int


class Step(NamedTuple):
    """The tokens are due once the duration has passed."""

    duration_s: float
    tokens: list[Token]


@dataclass(slots=True, eq=False)
class _Request:
    id: Hashable
    hashes: list[Hashable]
    prompt_tokens: int
    final_tokens: int
    # The prompt and the output so far, and how much of that has its KV.
    tokens: int
    computed_tokens: int = 0
    blocks: int = 0
    filled_blocks: int = 0
    # As vLLM reports it: what was found the first time, whatever a preemption took later.
    cached_tokens: int | None = None


@dataclass(slots=True)
class Totals:
    # Recomputation after a preemption included.
    prefilled_tokens: int = 0
    preemptions: int = 0
    busy_s: float = 0.0


@dataclass(slots=True)
class _Batch:
    budget_tokens: int
    duration_s: float
    requests: list[_Request] = field(default_factory=list)


class Engine:
    def __init__(self, profile: Profile, disk: Tier | None = None) -> None:
        self.profile, self.totals = profile, Totals()
        self._block_tokens = size = profile.block_tokens
        self._pool = BlockPool(
            profile.kv_tokens // size, profile.cpu_tokens // size, Tier(0) if disk is None else disk
        )
        self._running: list[_Request] = []
        self._waiting: deque[_Request] = deque()

    @property
    def running_calls(self) -> int:
        return len(self._running)

    @property
    def waiting_calls(self) -> int:
        return len(self._waiting)

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def kv_usage(self) -> float:
        """As in vLLM's metric, an idle cached block counts as free."""
        return 1 - self._pool.free_blocks / self._pool.blocks

    def disk_read_s(self, hashes: Sequence[Hashable], prompt_tokens: int) -> float:
        """For what only the disk has of a prompt. The request waits this long, and holds up no other."""
        if not self.profile.disk_tokens:
            return 0.0
        found = self._pool.match(hashes[: (prompt_tokens - 1) // self._block_tokens])
        return (found.cached - found.in_memory) * self._block_tokens * self.profile.disk_load_s

    def add(self, id: Hashable, hashes: Sequence[Hashable], prompt_tokens: int, output_tokens: int) -> None:
        """`hashes` has one for each full block, covering all before it. It may run on into the output."""
        final_tokens = prompt_tokens + output_tokens
        if prompt_tokens < 1 or output_tokens < 1:
            raise ValueError("a request needs at least one token of prompt and one of output")
        if self._blocks_for(final_tokens) > self._pool.blocks:
            raise ValueError(f"a request of {final_tokens:,} tokens does not fit the KV cache")
        # Blocks that no later prompt will match take up room all the same.
        unnamed = (object() for _ in range(final_tokens // self._block_tokens - len(hashes)))
        self._waiting.append(_Request(id, [*hashes, *unnamed], prompt_tokens, final_tokens, prompt_tokens))

    def abort(self, id: Hashable) -> None:
        """Does nothing if the request has ended."""
        for queue in (self._running, self._waiting):
            for request in [request for request in queue if request.id == id]:
                queue.remove(request)
                self._free(request)

    def step(self) -> Step:
        if not self.busy:
            return Step(0.0, [])
        batch, preemptions = _Batch(self.profile.batch_tokens, self.profile.step_s), self.totals.preemptions
        self._continue_running(batch)
        if preemptions == self.totals.preemptions:
            self._start_waiting(batch)
        self.totals.busy_s += batch.duration_s
        ready = [request for request in batch.requests if request.computed_tokens == request.tokens]
        return Step(batch.duration_s, [self._sample(request) for request in ready])

    def coast_s(self) -> float:
        """How long the engine will only decode, with no request starting, ending or being preempted."""
        return self._decode_s(self._quiet_steps())

    def coast(self, seconds: float) -> float:
        """Take those of the steps that begin within `seconds`, without their tokens, and give their time.

        Call it before adding a request that came meanwhile.
        """
        steps = bisect_left(range(self._quiet_steps()), seconds, key=self._decode_s)
        duration_s = self._decode_s(steps)
        for request in self._running:
            request.tokens += steps
            self._compute(request, steps)
        self.totals.busy_s += duration_s
        return duration_s

    def _continue_running(self, batch: _Batch) -> None:
        # Preemption takes from the end of the list, so never a request that is already in the batch.
        for request in self._running:
            tokens = min(request.tokens - request.computed_tokens, batch.budget_tokens)
            if not tokens:
                return
            while (
                self._blocks_for(request.computed_tokens + tokens) - request.blocks > self._pool.free_blocks
            ):
                victim = self._running.pop()
                self._free(victim)
                self._waiting.appendleft(victim)
                self.totals.preemptions += 1
                if victim is request:
                    return
            self._schedule(request, tokens, batch)

    def _start_waiting(self, batch: _Batch) -> None:
        while batch.budget_tokens and (found := self._next_start()):
            (on_gpu, cached), request = found, self._waiting.popleft()
            self._running.append(request)
            self._pool.share(request.hashes[:on_gpu])
            request.blocks = request.filled_blocks = on_gpu
            request.computed_tokens = on_gpu * self._block_tokens
            loaded_tokens = (cached - on_gpu) * self._block_tokens
            self._compute(request, loaded_tokens)
            batch.duration_s += loaded_tokens * self.profile.load_s
            if request.cached_tokens is None:
                request.cached_tokens = request.computed_tokens
            self._schedule(request, min(request.tokens - request.computed_tokens, batch.budget_tokens), batch)

    def _next_start(self) -> tuple[int, int] | None:
        """If the whole prompt of the first in line fits: its blocks on the GPU, and on any tier."""
        if not self._waiting or len(self._running) >= self.profile.batch_calls:
            return None
        request = self._waiting[0]
        # The last token is always computed, for its logits.
        in_use, on_gpu, _, cached = self._pool.match(
            request.hashes[: (request.tokens - 1) // self._block_tokens]
        )
        fits = self._blocks_for(request.tokens) - in_use <= self._pool.free_blocks
        return (on_gpu, cached) if fits else None

    def _schedule(self, request: _Request, tokens: int, batch: _Batch) -> None:
        profile, before = self.profile, request.computed_tokens
        batch.duration_s += tokens * profile.token_s
        if before + 1 == request.tokens > request.prompt_tokens:
            batch.duration_s += before * profile.context_s
        else:
            batch.duration_s += tokens * (before + tokens / 2) * profile.attention_s
            self.totals.prefilled_tokens += tokens
        batch.budget_tokens -= tokens
        batch.requests.append(request)
        self._compute(request, tokens)

    def _compute(self, request: _Request, tokens: int) -> None:
        request.computed_tokens += tokens
        blocks = self._blocks_for(request.computed_tokens)
        if blocks > request.blocks:
            self._pool.take(blocks - request.blocks)
            request.blocks = blocks
        full_blocks = request.computed_tokens // self._block_tokens
        if full_blocks > request.filled_blocks:
            self._pool.fill(request.hashes[request.filled_blocks : full_blocks])
            request.filled_blocks = full_blocks

    def _sample(self, request: _Request) -> Token:
        request.tokens += 1
        first, last = request.tokens == request.prompt_tokens + 1, request.tokens == request.final_tokens
        if last:
            self._running.remove(request)
            self._free(request)
        return Token(request.id, first, last, request.cached_tokens or 0)

    def _free(self, request: _Request) -> None:
        # vLLM offloads prompts, and not what it generates.
        prompt_blocks = request.prompt_tokens // self._block_tokens
        self._pool.offload(request.hashes[: min(request.filled_blocks, prompt_blocks)])
        self._pool.free(request.hashes[: request.filled_blocks], request.blocks - request.filled_blocks)
        request.computed_tokens = request.blocks = request.filled_blocks = 0

    def _quiet_steps(self) -> int:
        running = self._running
        if not running or len(running) > self.profile.batch_tokens or self._next_start():
            return 0
        if not all(each.computed_tokens + 1 == each.tokens > each.prompt_tokens for each in running):
            return 0
        steps = min(each.final_tokens - each.tokens for each in running) - 1

        def overflows(steps: int) -> bool:
            wanted = sum(self._blocks_for(each.computed_tokens + steps) - each.blocks for each in running)
            return wanted > self._pool.free_blocks

        return bisect_left(range(steps), True, key=overflows) - 1 if overflows(steps) else steps

    def _decode_s(self, steps: int) -> float:
        profile, calls = self.profile, len(self._running)
        context = sum([request.computed_tokens for request in self._running]) + calls * (steps - 1) / 2
        return steps * (profile.step_s + calls * profile.token_s + context * profile.context_s)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_tokens)
