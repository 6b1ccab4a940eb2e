"""A model of random weights, small enough that a CPU can serve long recorded conversations."""

import json
import math
import random
import shutil
from array import array
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

from bench.errors import BenchError
from serving.engines import CPU_MODEL

HEAD_WIDTH = 64
_CONTEXT_TOKENS, _FLOAT_BYTES = 131_072, 4
# Weights this large make each answer depend on every token of its prompt.
_GAIN = 1.6
_VALUES = 4096
# SmolLM2's own template leaves out tools and tool calls.
_TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_model(folder: Path, layers: int, width: int, seed: int) -> int:
    """With SmolLM2's tokenizer and proportions. It gives the bytes of KV that a token takes in float32."""
    if width % HEAD_WIDTH:
        raise BenchError(f"--width must be a multiple of {HEAD_WIDTH}, not {width}")
    if folder.exists() and any(folder.iterdir()):
        raise BenchError(f"{folder} is not empty; name a new folder")
    tokenizer, tokenizer_config = _fetched("tokenizer.json"), _json("tokenizer_config.json")
    heads = width // HEAD_WIDTH
    config: dict[str, Any] = _json("config.json") | {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": width * 8 // 3 // HEAD_WIDTH * HEAD_WIDTH,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // math.gcd(heads, 3),
        "max_position_embeddings": _CONTEXT_TOKENS,
        "torch_dtype": "float32",
    }
    tokenizer_config |= {"chat_template": _TEMPLATE, "model_max_length": _CONTEXT_TOKENS}
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(tokenizer, folder / "tokenizer.json")
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config, indent=2))
    (folder / "chat_template.jinja").write_text(_TEMPLATE)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    _write_weights(folder / "model.safetensors", _shapes(config), seed)
    return int(2 * layers * config["num_key_value_heads"] * HEAD_WIDTH * _FLOAT_BYTES)


def _fetched(name: str) -> Path:
    try:
        return Path(hf_hub_download(CPU_MODEL, name))
    except OSError as error:
        raise BenchError(f"cannot download {name} of {CPU_MODEL}: {error}") from None


def _json(name: str) -> dict[str, Any]:
    return dict(json.loads(_fetched(name).read_bytes()))


def _shapes(config: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    """Llama's, with the output layer tied to the embeddings."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    kv_width = config["num_key_value_heads"] * HEAD_WIDTH
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "self_attn.o_proj": (width, width),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"layers.{number}.{name}": shape for name, shape in layer.items()}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()}


def _write_weights(path: Path, shapes: Mapping[str, tuple[int, ...]], seed: int) -> None:
    """As safetensors: a header's length, the header, then the tensors. Only the extras have its library."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * _FLOAT_BYTES
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text, rng = json.dumps(header).encode(), random.Random(seed)
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            # Picking among a few values is many times faster than drawing each. A norm's are all 1.
            values = (
                [rng.gauss(0, _GAIN / math.sqrt(shape[-1])) for _ in range(_VALUES)] if shape[1:] else [1.0]
            )
            for _ in range(math.prod(shape[:-1])):
                array("f", rng.choices(values, k=shape[-1])).tofile(file)
