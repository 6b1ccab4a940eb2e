"""What every workload is made from."""

import random
from dataclasses import dataclass

from bench.workloads.sizes import Sizes
from bench.workloads.text import Filler


@dataclass(frozen=True)
class Source:
    sizes: Sizes
    context_tokens: int
    tokens_per_word: float
    seed: int

    def filler(self, *name: object) -> Filler:
        """The same name gives the same text."""
        return Filler(repr((self.seed, *name)), self.tokens_per_word)

    def random(self, *name: object) -> random.Random:
        return random.Random(repr((self.seed, *name)))
