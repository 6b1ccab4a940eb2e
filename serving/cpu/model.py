"""Loading the model, and what its files say about how to generate from it."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, TokenizersBackend

from serving.cpu.kernels import accelerate
from serving.cpu.prompts import Prompts
from serving.cpu.settings import DEFAULT_CONTEXT_CEILING_TOKENS, Settings, SettingsError

SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Model:
    network: PreTrainedModel
    prompts: Prompts
    eos_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]


def load_model(settings: Settings) -> Model:
    # bfloat16 prefills a quarter faster with AVX-512, but 3.7 times slower with only AVX2.
    dtype = torch.bfloat16 if settings.dtype == "bfloat16" else torch.float32
    try:
        tokenizer = AutoTokenizer.from_pretrained(settings.model)
        network = AutoModelForCausalLM.from_pretrained(
            settings.model, dtype=dtype, attn_implementation="sdpa"
        )
    except (OSError, ValueError) as error:
        raise SettingsError(f"cannot load {settings.model}: {error}") from error
    if not isinstance(tokenizer, TokenizersBackend):
        raise SettingsError(f"{settings.model} has no tokenizer that the `tokenizers` library can run")
    config, generation = network.config.get_text_config(), network.generation_config
    limit_tokens = getattr(config, "max_position_embeddings", DEFAULT_CONTEXT_CEILING_TOKENS)
    prompts = Prompts(tokenizer, settings.context_tokens(limit_tokens), config.vocab_size)
    accelerate(network, dtype)

    eos = generation.eos_token_id
    eos_ids = [*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id]
    return Model(
        network=network,
        prompts=prompts,
        eos_token_ids=frozenset(token_id for token_id in eos_ids if token_id is not None),
        sampling_defaults={
            name: value for name in SAMPLING_FIELDS if (value := getattr(generation, name)) is not None
        },
    )
