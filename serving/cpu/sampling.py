"""Sampling per request. The batch takes the largest score, so a draw is expressed as noise on the scores."""

from collections.abc import Iterable
from typing import Any, cast

import torch
from transformers import LogitsProcessorList, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

# Dividing by less could overflow the scores, and could not be told from greedy anyway.
_GREEDY_BELOW = 1e-5


class Sampler:
    def __init__(
        self,
        temperature: float = 1,
        top_p: float = 1,
        top_k: int = 0,
        min_p: float = 0,
        repetition_penalty: float = 1,
        seed: int | None = None,
        prompt_ids: Iterable[int] = (),
    ) -> None:
        self._temperature, self._penalty = temperature, repetition_penalty
        self._seen_ids = set(prompt_ids)
        self._filters = LogitsProcessorList()
        if min_p > 0:
            self._filters.append(MinPLogitsWarper(min_p))
        if top_k > 0:
            self._filters.append(TopKLogitsWarper(top_k))
        if top_p < 1:
            self._filters.append(TopPLogitsWarper(top_p))
        self._random = torch.Generator()
        if seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(seed % 2**64)

    def perturb(self, scores: torch.Tensor) -> torch.Tensor:
        """Scores, of shape [1, vocabulary], whose maximum is a draw from the distribution (Gumbel-max)."""
        if self._penalty == 1:
            return self._draw(scores)
        seen, scores = torch.tensor(list(self._seen_ids), dtype=torch.long), scores.clone()
        repeats = scores[:, seen]
        scores[:, seen] = torch.where(repeats > 0, repeats / self._penalty, repeats * self._penalty)
        drawn = self._draw(scores)
        self._seen_ids.add(int(drawn.argmax()))
        return drawn

    def _draw(self, scores: torch.Tensor) -> torch.Tensor:
        if self._temperature < _GREEDY_BELOW:
            return scores
        # The filters ignore the token history that their signature asks for.
        kept: torch.Tensor = self._filters(cast(Any, None), cast(Any, scores / self._temperature))
        waits = torch.empty_like(kept).exponential_(generator=self._random)
        return kept - waits.clamp_(min=torch.finfo(waits.dtype).tiny).log_()


class BatchSampler:
    """A logits processor that applies each row's own sampler. Set `rows` before every forward pass."""

    supports_continuous_batching = True

    def __init__(self) -> None:
        self.rows: list[Sampler] = []

    def __call__(self, _input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        for row, sampler in enumerate(self.rows):
            scores[row : row + 1] = sampler.perturb(scores[row : row + 1])
        return scores
