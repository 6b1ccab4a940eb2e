"""Two substitutions that make a transformers model markedly faster on a CPU without changing its answers."""

import platform
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward


class PackedLinear(nn.Module):
    """A linear layer on oneDNN. torch sends float32 to MKL, which is half as fast on AMD processors."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.packed_weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.data, None)
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
            inputs, self.packed_weight, self.bias, "none", [], ""
        )
        return outputs


def attend_by_request(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **kwargs: Any
) -> tuple[Tensor, None]:
    """A batch is one long masked sequence, in which each request would pay for the keys of all others."""
    if attention_mask is None or "cu_seq_lens_q" not in kwargs:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **kwargs)
    queries, keys = (
        [slice(*ends) for ends in pairwise(kwargs[name].tolist())]
        for name in ("cu_seq_lens_q", "cu_seq_lens_k")
    )
    outputs = [
        sdpa_attention_forward(
            module, query[:, :, q], key[:, :, k], value[:, :, k], attention_mask[:, :, q, k], **kwargs
        )[0]
        for q, k in zip(queries, keys, strict=True)
    ]
    return torch.cat(outputs, dim=1), None


def accelerate(model: nn.Module, dtype: torch.dtype) -> None:
    # Continuous batching accepts only the names that it knows, so this takes over "sdpa" for the process.
    AttentionInterface.register("sdpa", attend_by_request)
    if platform.machine() != "x86_64" or not torch._C._has_mkldnn:
        return
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return
    for name in [name for name, layer in model.named_modules() if type(layer) is nn.Linear]:
        model.set_submodule(name, PackedLinear(model.get_submodule(name)))
