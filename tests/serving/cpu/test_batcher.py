import random

import pytest
import torch

from serving.cpu.batcher import Batcher
from serving.cpu.model import load_model
from serving.cpu.sampling import Sampler
from serving.cpu.settings import Settings

CONTEXT_TOKENS = 256


@pytest.mark.parametrize("seed", range(2))
@torch.inference_mode()
def test_a_crowded_cache_never_stalls_leaks_or_changes_an_answer(tiny_folder, seed):
    """Requests share prefixes, outgrow a cache of one context, and are cancelled at any moment."""
    settings = Settings(tiny_folder, max_model_len=CONTEXT_TOKENS, block_size=16, kv_cache_memory_bytes=2**16)
    batcher, chance = Batcher(load_model(settings), settings), random.Random(seed)
    stems = [chance.choices(range(1000, 40_000), k=200) for _ in range(3)]
    live, next_tokens, finished = {}, {}, 0

    for number in range(1500):
        if len(live) < 6 and chance.random() < 0.2:
            prompt = chance.choice(stems)[: chance.choice((1, 16, 50, 128, 200))]
            max_tokens = chance.randint(1, CONTEXT_TOKENS - 200)
            live[str(number)] = list(prompt), len(prompt) + max_tokens
            batcher.add(
                str(number), prompt, max_tokens, chance.choice((None, "salt")), Sampler(temperature=0)
            )
        if live and chance.random() < 0.03:
            batcher.remove(cancelled := chance.choice(list(live)))
            del live[cancelled]
        assert batcher.schedule() == bool(live)
        for token in batcher.run() if live else ():
            ids, length = live[token.request_id]
            assert next_tokens.setdefault(tuple(ids), token.token_id) == token.token_id
            ids.append(token.token_id)
            if len(ids) == length:
                batcher.remove(token.request_id)
                del live[token.request_id]
                finished += 1

    for request_id in live:
        batcher.remove(request_id)
    assert finished > 30
    assert (batcher.running, batcher.waiting, batcher.cache_usage) == (0, 0, 0)
