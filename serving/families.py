"""vLLM's tool and reasoning parsers for a model's family."""

import re
from dataclasses import dataclass
from pathlib import PurePath


@dataclass(frozen=True)
class Parsers:
    tool: str
    reasoning: str | None = None


# vLLM refuses every request with tools unless it has some tool parser. This one needs no special tokens, and
# text without `<tool_call>` passes through it untouched.
FALLBACK = Parsers("hermes")

_BY_MODEL_TYPE = {
    "gpt_oss": Parsers("openai", "openai_gptoss"),
    "glm4_moe": Parsers("glm45", "glm45"),
    "gemma4": Parsers("gemma4", "gemma4"),
    "llama4": Parsers("llama4_pythonic"),
    "kimi_k2": Parsers("kimi_k2"),
}

# Fine-tunes keep the architecture and change the format, so for these the template decides.
_TOOL_PARSER_BY_MARKUP = {
    "<function=": "qwen3_coder",
    "<tool_call>": "hermes",
    "[TOOL_CALLS]": "mistral",
    "<|start_header_id|>": "llama3_json",
}

# The first match wins.
_BY_NAME = {
    r"r1-distill": Parsers("hermes", "deepseek_r1"),
    r"qwen3-coder": Parsers("qwen3_coder"),
    r"qwen3\.\d": Parsers("qwen3_coder", "qwen3"),
    r"qwen3-.*(instruct|base)": Parsers("hermes"),
    r"qwen3-": Parsers("hermes", "qwen3"),
    r"gpt-oss": _BY_MODEL_TYPE["gpt_oss"],
    r"glm-4\.[5-7]": _BY_MODEL_TYPE["glm4_moe"],
    r"gemma-4": _BY_MODEL_TYPE["gemma4"],
    r"llama-4": _BY_MODEL_TYPE["llama4"],
    r"kimi-k2": _BY_MODEL_TYPE["kimi_k2"],
    r"hermes": FALLBACK,
    r"llama-3": Parsers("llama3_json"),
    r"(mis|minis|devs)tral": Parsers("mistral"),
}


def parsers_for(model: str, model_type: str, template: str) -> Parsers:
    """`model_type` and `template` come from the model's files, and are empty where those cannot be read."""
    if model_type in _BY_MODEL_TYPE:
        return _BY_MODEL_TYPE[model_type]
    if template:
        tools = (parser for markup, parser in _TOOL_PARSER_BY_MARKUP.items() if markup in template)
        return Parsers(next(tools, FALLBACK.tool), _reasoning_parser(model_type, template))
    name = PurePath(model).name.lower()
    return next((parsers for pattern, parsers in _BY_NAME.items() if re.search(pattern, name)), FALLBACK)


def _reasoning_parser(model_type: str, template: str) -> str | None:
    """These parsers take all output up to `</think>` for reasoning, so a model that never thinks gets none.

    Only the opening of the reply tells: Qwen3's Instruct templates mention `<think>` for earlier turns.
    """
    _, found, opening = template.rpartition("add_generation_prompt")
    if not found or "<think>" not in opening:
        return None
    if model_type.startswith("qwen3"):
        return "qwen3"
    return None if "</think>" in opening else "deepseek_r1"
