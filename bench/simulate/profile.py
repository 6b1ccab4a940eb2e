"""How long an engine's step takes on some hardware, and how much that engine holds."""

from pathlib import Path
from typing import Annotated

import msgspec

from bench.errors import BenchError
from gateway.schedule.tiers import Tiers

Seconds = Annotated[float, msgspec.Meta(ge=0)]
Count = Annotated[int, msgspec.Meta(ge=1)]


class Profile(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A step costs the sum of the first five figures, each times its count."""

    # Once a step: reading the weights.
    step_s: Annotated[float, msgspec.Meta(gt=0)]
    # For each token computed, in prefill or decode.
    token_s: Seconds
    # For each pair of a prefilled token and a token before it.
    attention_s: Seconds = 0.0
    # For each token of context behind a decoded token.
    context_s: Seconds = 0.0
    # For each token brought back from the CPU tier.
    load_s: Seconds = 0.0
    # And before that from the disk, outside any step.
    disk_load_s: Seconds = 0.0
    kv_tokens: Count
    cpu_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    # One folder for the whole fleet.
    disk_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0
    block_tokens: Count = 64
    # vLLM's --max-num-batched-tokens and --max-num-seqs.
    batch_tokens: Count = 8192
    batch_calls: Count = 1024
    # Of one replica.
    gpus: Annotated[int, msgspec.Meta(ge=0)] = 1
    # Where the figures came from. It is printed under every result.
    source: str = ""

    @property
    def tiers(self) -> Tiers | None:
        """As the gateway would read them."""
        loads_s = self.load_s, self.load_s + self.disk_load_s
        return (
            Tiers(self.kv_tokens, self.cpu_tokens, bool(self.disk_tokens), *loads_s)
            if self.cpu_tokens
            else None
        )


def _on_h100s(model: str, gpus: int, parameters: float, layers: int, width: int) -> Profile:
    """A dense bfloat16 model with 1,024 values a layer in a token's keys, from the GPU's data sheet."""
    flops, bytes_per_s = gpus * 989e12 * 0.55, gpus * 3.35e12 * 0.8
    weight_bytes, token_bytes = 2 * parameters, layers * 2 * 1024 * 2
    return Profile(
        step_s=weight_bytes / bytes_per_s,
        token_s=2 * parameters / flops,
        attention_s=4 * layers * width / flops,
        context_s=token_bytes / bytes_per_s,
        load_s=token_bytes / (gpus * 25e9),
        # An NVMe drive.
        disk_load_s=token_bytes / 5e9,
        kv_tokens=int(round((gpus * 69e9 - weight_bytes) / token_bytes, -4)),
        gpus=gpus,
        source=f"{model} on {gpus} H100, derived from the data sheet at 55% of peak compute and 80% of peak "
        "bandwidth; not measured on a GPU",
    )


PROFILES = {
    "h100-8b": _on_h100s("Llama 3.1 8B", 1, 8.03e9, 32, 4096),
    "4xh100-70b": _on_h100s("Llama 3.3 70B", 4, 70.6e9, 80, 8192),
}


def load_profile(name_or_path: str) -> Profile:
    if name_or_path in PROFILES:
        return PROFILES[name_or_path]
    try:
        return msgspec.json.decode(Path(name_or_path).read_text("utf-8-sig"), type=Profile)
    except FileNotFoundError:
        raise BenchError(f"profile {name_or_path!r} is no file, nor one of {', '.join(PROFILES)}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BenchError(f"{name_or_path} is not a profile: {error}") from None
