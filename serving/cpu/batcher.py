"""The continuous batching of transformers, stepped by its caller.

The manager's own thread polls while idle, and would run on past a stop string until told from outside.
Everything here must be called from one thread.
"""

from dataclasses import dataclass
from typing import Any, cast

import psutil
from transformers import ContinuousBatchingConfig, GenerationConfig, LogitsProcessorList
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.cache import hook_cached_tensor_meta
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessorList,
)
from transformers.generation.continuous_batching.continuous_api import ContinuousBatchProcessor
from transformers.generation.continuous_batching.requests import RequestState
from transformers.generation.continuous_batching.scheduler import FIFOScheduler
from transformers.generation.continuous_batching.utils import drain_queue

from serving.cpu.cache import PrefixCache, Tenancy
from serving.cpu.model import Model
from serving.cpu.sampling import BatchSampler, Sampler
from serving.cpu.settings import Settings

# Larger batches prefill no faster, and hold up aborts and other requests' tokens for longer.
BATCH_TOKENS = 256
BATCH_REQUESTS = 32
# New prompts wait while less than this share of the cache is free, so that running ones can grow.
RESERVE_SHARE = 0.1


@dataclass(frozen=True)
class Token:
    request_id: str
    token_id: int
    matched_tokens: int
    scheduled_at_s: float


class Batcher:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._network = model.network
        layers = hook_cached_tensor_meta(self._network, num_tokens=1)
        token_bytes = sum(
            shape.numel() * dtype.itemsize for tensors in layers.values() for shape, dtype, _ in tensors
        )
        self.cache_blocks = settings.cache_blocks(
            model.prompts.context_tokens, token_bytes, psutil.virtual_memory().total
        )
        manager = ContinuousBatchingManager(
            cast(Any, self._network),
            GenerationConfig.from_dict({"do_sample": False}),
            ContinuousBatchingConfig(
                page_size=settings.block_size,
                num_blocks=self.cache_blocks,
                max_batch_tokens=BATCH_TOKENS,
                max_requests_per_batch=BATCH_REQUESTS,
                allow_block_sharing=settings.enable_prefix_caching,
                use_async_batching=False,
                auto_switch_to_flash=False,
            ),
        )
        config, batching = self._network.config.get_text_config(), manager.continuous_batching_config
        device, dtype = self._network.device, self._network.dtype
        self._cache = PrefixCache(config, batching, device, layers, dtype)
        self._scheduler = FIFOScheduler(self._cache, RESERVE_SHARE, BATCH_REQUESTS)
        self._samplers: dict[str, Sampler] = {}
        self._batch_sampler = BatchSampler()
        self._outputs = manager.output_router.output_queue
        self._processor = ContinuousBatchProcessor(
            cache=self._cache,
            config=config,
            generation_config=manager.generation_config,
            continuous_batching_config=batching,
            logit_processor=ContinuousBatchingLogitsProcessorList(LogitsProcessorList([self._batch_sampler])),
            input_queue=None,
            cancel_queue=None,
            output_router=manager.output_router,
            background_thread_status=manager.background_thread_status,
            model_device=device,
            model_dtype=dtype,
            scheduler=self._scheduler,
            distributed_helper=manager.distributed_helper,
        )

    @property
    def running(self) -> int:
        return len(self._scheduler.active_requests)

    @property
    def waiting(self) -> int:
        return len(self._scheduler.waiting_requests)

    @property
    def cache_usage(self) -> float:
        return 1 - self._cache.compute_free_capacity()

    def warm_up(self) -> None:
        """Proves that the model runs, and keeps one-off costs out of the first call's prefill time."""
        self.add("warm-up", [0, 0], max_tokens=2, salt=None, sampler=Sampler())
        while self.schedule():
            self.run()
        self.remove("warm-up")

    def add(
        self, request_id: str, prompt_ids: list[int], max_tokens: int, salt: str | None, sampler: Sampler
    ) -> None:
        """Generates up to `max_tokens`, past any end token. Every request must be removed afterwards."""
        self._cache.tenancies[request_id] = Tenancy(salt)
        self._samplers[request_id] = sampler
        state = RequestState(request_id, prompt_ids, streaming=True, max_new_tokens=max_tokens)
        self._scheduler.add_waiting_request(state)

    def remove(self, request_id: str) -> None:
        self._scheduler.set_request_cancellation(request_id)
        self._scheduler.clear_cancelled_requests()
        # A preemption bars new requests until one finishes, and the scheduler does not count a cancellation.
        self._scheduler.block_new_requests = False
        del self._cache.tenancies[request_id], self._samplers[request_id]

    def schedule(self) -> bool:
        """Picks the next batch. If there is one, `run` must follow."""
        return self._processor.prepare_next_batch()

    def run(self) -> list[Token]:
        batch, _, _ = self._processor.inputs_and_outputs.prepare_batch_update()
        self._batch_sampler.rows = [self._samplers[e.state.request_id] for e in batch if e.has_new_token]
        self._processor._generation_step(self._network)
        self._processor.update_batch()
        tokens = []
        for output in drain_queue(self._outputs):
            if output.error:
                raise RuntimeError(output.error)
            matched_tokens = self._cache.tenancies[output.request_id].matched_tokens
            tokens.append(
                Token(output.request_id, output.generated_tokens[-1], matched_tokens, output.lifespan[0])
            )
        return tokens
