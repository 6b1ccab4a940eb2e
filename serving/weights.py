"""How large a model's weights are, learned without downloading them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from serving.flags import ExtraFlags

_HUB_LIMIT_S = 10
_SIXTEEN_BITS = ("float16", "bfloat16", "half")


def weights_bytes(model: str, flags: ExtraFlags) -> int:
    """As loaded on a GPU, or 0 if that is not known. It is on the low side."""
    size_bytes = 0
    # The hub's client raises its own errors, its HTTP library's, OSError and ValueError.
    with suppress(Exception):
        if Path(model).is_file():
            return Path(model).stat().st_size
        folder = Path(model) if Path(model).exists() else _snapshot(model, flags.value("--revision"))
        sizes = {path.name: path.stat().st_size for path in folder.iterdir() if path.is_file()}
        if not Path(model).exists():
            with suppress(Exception):
                sizes |= _sizes_on_the_hub(model, flags.value("--revision"))
        size_bytes = checkpoint_bytes(sizes)
        config = json.loads((folder / "config.json").read_bytes())
        # vLLM narrows such a checkpoint to 16 bits.
        if config.get("dtype", config.get("torch_dtype")) not in _SIXTEEN_BITS:
            size_bytes //= 1 if "quantization_config" in config else 2
        if flags.value("--quantization") and "quantization_config" not in config:
            size_bytes //= 4  # It quantizes while it loads, to four bits at the least.
    return size_bytes


def checkpoint_bytes(sizes: Mapping[str, int]) -> int:
    """A repository may hold the same weights in several formats, of which vLLM loads one."""
    for start, end in (("model", ".safetensors"), ("", ".safetensors"), ("pytorch_model", ".bin")):
        # "model.fp16.safetensors" is a variant of "model.safetensors".
        names = [name for name in sizes if name.startswith(start) and name.endswith(end)]
        if chosen := [name for name in names if name.count(".") == 1] or names:
            return sum(sizes[name] for name in chosen)
    return 0


def _snapshot(model: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model, "config.json", revision=revision)).parent


def _sizes_on_the_hub(model: str, revision: str | None) -> dict[str, int]:
    from huggingface_hub import model_info

    info = model_info(model, revision=revision, files_metadata=True, timeout=_HUB_LIMIT_S)
    return {
        file.rfilename: file.size for file in info.siblings or () if file.size and "/" not in file.rfilename
    }
