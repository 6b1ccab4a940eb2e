"""The generation thread. Other threads reach it only through a queue of orders."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial

import torch

from serving.cpu.batcher import Batcher, Token
from serving.cpu.choice import Choice, Step
from serving.cpu.metrics import Metrics

log = logging.getLogger(__name__)

Listener = Callable[[Step], object]


class Engine:
    def __init__(self, batcher: Batcher, metrics: Metrics) -> None:
        self.healthy = True
        self._batcher, self._metrics = batcher, metrics
        self._orders: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._live: dict[str, tuple[Choice, Listener]] = {}
        threading.Thread(target=self._work, name="generation", daemon=True).start()

    def submit(self, choice: Choice, listener: Listener) -> None:
        """The listener hears every step on the generation thread, and always one with a finish reason."""
        self._orders.put(partial(self._add, choice, listener))

    def abort(self, choices: list[Choice]) -> None:
        self._orders.put(lambda: self._abort([choice.id for choice in choices]))

    def abort_all(self) -> None:
        self._orders.put(lambda: self._abort(list(self._live)))

    def _work(self) -> None:
        try:
            with torch.inference_mode():
                while True:
                    self._turn()
        except Exception:
            log.exception("Generation failed, and this engine can serve no more.")
        self.healthy = False
        while self._live:
            _, (choice, listener) = self._live.popitem()
            self._fail(choice, listener)
        # A call that passed the health check a moment ago still needs its answer.
        while True:
            self._orders.get()()

    def _turn(self) -> None:
        while not self._live or not self._orders.empty():
            self._orders.get()()
        if not self._batcher.schedule():
            raise RuntimeError("Requests are waiting, but none can be scheduled.")
        self._record_load()
        for token in self._batcher.run():
            self._advance(token)

    def _add(self, choice: Choice, listener: Listener) -> None:
        if not self.healthy:
            self._fail(choice, listener)
            return
        self._live[choice.id] = choice, listener
        self._batcher.add(choice.id, choice.prompt_ids, choice.max_tokens, choice.salt, choice.sampler)

    def _advance(self, token: Token) -> None:
        choice, _ = self._live[token.request_id]
        if choice.output_tokens == 0:
            choice.cached_tokens = token.matched_tokens
            queue_s = token.scheduled_at_s - choice.arrived_at_s
            prefill_s = time.perf_counter() - token.scheduled_at_s
            self._metrics.prefilled(len(choice.prompt_ids), choice.cached_tokens, queue_s, prefill_s)
        self._metrics.generated.inc()
        self._deliver(choice.id, choice.advance(token.token_id))

    def _abort(self, choice_ids: list[str]) -> None:
        for choice_id in choice_ids:
            if choice_id in self._live:
                self._deliver(choice_id, self._live[choice_id][0].end("abort"))

    def _deliver(self, choice_id: str, step: Step) -> None:
        _, listener = self._live[choice_id]
        # Metrics first: a client that reads them right after its response must find its request there.
        if step.finish_reason:
            self._batcher.remove(choice_id)
            del self._live[choice_id]
            self._metrics.ended[step.finish_reason].inc()
            self._record_load()
        listener(step)

    def _fail(self, choice: Choice, listener: Listener) -> None:
        self._metrics.ended["error"].inc()
        listener(choice.end("error"))

    def _record_load(self) -> None:
        self._metrics.running.set(self._batcher.running)
        self._metrics.waiting.set(self._batcher.waiting)
        self._metrics.cache_usage.set(self._batcher.cache_usage)
