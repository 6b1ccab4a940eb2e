"""vLLM's tool and reasoning parsers for a model's family, and what else those need."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath


@dataclass(frozen=True)
class Parsers:
    tool: str | None = None
    reasoning: str | None = None
    flags: Mapping[str, str] = field(default_factory=dict)
    # Flags that tool calls need, and that name a file which only the operator can fetch.
    wanted: Mapping[str, str] = field(default_factory=dict)


# vLLM refuses every request with tools unless it has some tool parser. This one needs no special tokens, and
# text without `<tool_call>` passes through it untouched.
FALLBACK_TOOL_PARSER = "hermes"


def _both(name: str, flags: Mapping[str, str] | None = None) -> Parsers:
    return Parsers(name, name, flags or {})


def _mode(name: str) -> dict[str, str]:
    return {"--tokenizer-mode": name}


def _example(name: str) -> dict[str, str]:
    return {"--chat-template": f"examples/tool_chat_template_{name}.jinja from vLLM's source"}


_QWEN3_5 = Parsers("qwen3_coder", "qwen3")
_NEMOTRON_3 = Parsers("qwen3_coder", "nemotron_v3")
_NEMOTRON_2 = Parsers(
    wanted={
        "--tool-parser-plugin": "nemotron_toolcall_parser_no_streaming.py from the model's repository",
        "--tool-call-parser": "nemotron_json",
    }
)
# These three models' own templates leave the tools out.
_DEEPSEEK_R1 = Parsers("deepseek_v3", "deepseek_r1", wanted=_example("deepseekr1"))
_DEEPSEEK_V3 = Parsers("deepseek_v3", "deepseek_v3", wanted=_example("deepseekv3"))
_DEEPSEEK_V3_1 = Parsers("deepseek_v31", "deepseek_v3", wanted=_example("deepseekv31"))

# Patterns for the architecture in config.json, and for the model's name. The first match wins. An
# architecture is given only where it means one format: elsewhere fine-tunes and siblings differ.
_FAMILIES: list[tuple[str | None, str, Parsers]] = [
    (None, r"r1-distill|r1-0528-qwen", Parsers(reasoning="deepseek_r1")),
    # vLLM picks this one's tokenizer mode by itself, as it does Qwen4's, Kimi K3's and Mistral's.
    ("DeepseekV41", r"deepseek-v4\.1", _both("deepseek_v41")),
    ("DeepseekV4", r"deepseek-v4", _both("deepseek_v4", _mode("deepseek_v4"))),
    ("DeepseekV32", r"deepseek-v3\.2", Parsers("deepseek_v32", "deepseek_v3", _mode("deepseek_v32"))),
    (None, r"deepseek-v3\.1", _DEEPSEEK_V3_1),
    (None, r"deepseek-v3", _DEEPSEEK_V3),
    (None, r"deepseek-r1", _DEEPSEEK_R1),
    ("Qwen4Moe", r"qwen4-", _both("qwen4")),
    (None, r"qwen3-coder", Parsers("qwen3_coder")),
    (None, r"qwen3\.\d", _QWEN3_5),
    (None, r"qwen3-.*(instruct|base)|qwen2\.5", Parsers("hermes")),
    (None, r"qwen3-", Parsers("hermes", "qwen3")),
    (None, r"qwq", Parsers("hermes", "deepseek_r1")),
    ("GptOss", r"gpt-oss", Parsers("openai", "openai_gptoss")),
    ("Glm4MoeLite|GlmMoeDsa|Glm5|Flint", r"glm-(4\.7|5)|^flint|macaron", _both("glm47")),
    ("Glm4v?Moe", r"glm-4\.[56]", _both("glm45")),
    (None, r"^glyph|glm-ga", Parsers(reasoning="glm45")),
    ("Gemma4|DiffusionGemma", r"gemma-4|diffusiongemma", _both("gemma4")),
    ("KimiK3", r"kimi-k3", _both("kimi_k3")),
    ("KimiK25", r"kimi-k2(\.\d|-thinking)", _both("kimi_k2")),
    (None, r"kimi-k2", Parsers("kimi_k2")),
    ("MiniMaxM3", r"minimax-m3", _both("minimax_m3")),
    ("MiniMaxM2", r"minimax-m2", _both("minimax_m2")),
    (r"NemotronH_\w*Omni", r"nemotron-3", _NEMOTRON_3),
    (None, r"nemotron-nano-9b-v2", _NEMOTRON_2),
    (
        "MistralLarge4",
        r"magistral|ministral.*reasoning|mistral-(medium-3\.5|(small|large)-4)",
        _both("mistral"),
    ),
    ("MistralLarge3", r"^(?!.*hermes).*(mis|minis|devs)tral", Parsers("mistral")),
    ("Llama4", r"llama-4", Parsers("llama4_pythonic")),
    (None, r"hermes", Parsers("hermes")),
    (None, r"llama-3", Parsers("llama3_json")),
    ("MuseGlimmer", r"muse-glimmer", _both("muse_glimmer")),
    ("MuseSpark", r"muse-spark", _both("muse")),
    ("MiMoV2Flash", r"mimo-v2-flash", Parsers("mimo", "qwen3")),
    ("MiMoV2", r"mimo-v2\.", _both("mimo")),
    ("HYV4", r"^hy4", _both("hy_v4")),
    ("HYV3", r"^hy3", _both("hy_v3")),
    ("Step5", r"step-5", _both("step5")),
    ("Step3p[57]", r"step-3\.[57]", _both("step3p5")),
    ("InternS2", r"intern-s2", _QWEN3_5),
    ("InternS1For", r"intern-s1", Parsers("internlm", "deepseek_r1")),
    ("Inkling", r"inkling", _both("inkling", _mode("inkling"))),
    ("K2Horizon", r"k2-horizon|jais-3-", _both("k2_horizon", {"--chat-template-content-format": "string"})),
    ("Ergo", r"^ergo\b", _both("ergo", {"--tool-strict-level": "function"})),
    ("BailingMoeV3", r"^ling-3", _both("ling3")),
    ("Laguna", r"laguna", _both("poolside_v1")),
    ("Beam", r"^beam-\d", _both("beam")),
    ("Ricursive", r"^ripple-\d", _both("ripple")),
    ("Zaya", r"^zaya1", _both("zaya")),
    ("SeedOss", r"seed-oss", Parsers("seed_oss")),
    ("Dots3", r"^dots3", Parsers("dots", "qwen3")),
    ("Param2", r"(param2|mellum2).*thinking", Parsers("hermes", "qwen3")),
    (None, r"mellum2", Parsers("hermes")),
    (None, r"lfm2\.5-(8b-a1b|.*thinking)", Parsers("lfm2", "qwen3")),
    (None, r"lfm2", Parsers("lfm2")),
    (None, r"trinity-large-thinking", Parsers("qwen3_coder", "deepseek_r1")),
    ("MiniCPMV4_6", r"minicpm-v-4[._]6", Parsers("qwen3_coder")),
    ("MiniCPM5", r"minicpm5", Parsers("minicpm5")),
]

# What a template, or a model's answer, has where a tool is called. The first row that is all there wins.
_BY_MARKUP: list[tuple[tuple[str, ...], Parsers]] = [
    (("<|tool_call>", "<tool_call|>"), _both("gemma4")),
    (("<arg_key>", "</assistant>"), _both("poolside_v1")),
    (("<arg_key>", "<|observation|>"), _both("glm47")),
    (("<arg_key>",), Parsers("glm47")),
    (("<minimax:tool_call>",), _both("minimax_m2")),
    (("<|tool_calls_section_begin|>", "<think>"), _both("kimi_k2")),
    (("<|tool_calls_section_begin|>",), Parsers("kimi_k2")),
    (("<seed:tool_call>",), Parsers("seed_oss")),
    (("<TOOLCALL>",), _NEMOTRON_2),
    (("<|tool_call_start|>",), Parsers("lfm2")),
    (("<|tool_list_start|>",), Parsers("lfm2")),
    (("<function name=", "<param name="), Parsers("minicpm5")),
    (("<function_calls>", "<functions>"), Parsers("olmo3")),
    (("<function=", "<parameter="), Parsers("qwen3_coder")),
    (("<tool_call>",), Parsers("hermes")),
    (("[TOOL_CALLS]", "[THINK]"), _both("mistral")),
    (("[TOOL_CALLS]",), Parsers("mistral")),
    (("<|start_header_id|>",), Parsers("llama3_json")),
]


def parsers_for(model: str, architecture: str, template: str) -> Parsers:
    """`architecture` and `template` come from the model's files, and are empty where those cannot be read."""
    for pattern, _, parsers in _FAMILIES:
        if pattern and re.match(pattern, architecture):
            return parsers
    name = PurePath(model).name.lower()
    named = next((parsers for _, pattern, parsers in _FAMILIES if re.search(pattern, name)), Parsers())
    if not template:
        return named
    found = _deepseek(template) if architecture.startswith("DeepseekV3") else None
    found = found or parsers_for_markup(template)
    reasoning = found.reasoning or _reasoning_parser(architecture, template)
    # Some models think unprompted, which only the name tells. Qwen3's templates always show it.
    if not reasoning and named.tool == found.tool and not architecture.startswith("Qwen3"):
        reasoning = named.reasoning
    return replace(found, reasoning=reasoning)


def parsers_for_markup(text: str) -> Parsers:
    return next((parsers for marks, parsers in _BY_MARKUP if all(mark in text for mark in marks)), Parsers())


def _deepseek(template: str) -> Parsers | None:
    """Its distilled models have this markup too, but not the tokens. Kimi K2 has only the architecture."""
    if "<｜tool▁calls▁begin｜>" not in template:
        return None
    if re.search(r"\bthinking is\b", template):
        return _DEEPSEEK_V3_1
    return _DEEPSEEK_R1 if "</think>" in template else _DEEPSEEK_V3


def _reasoning_parser(architecture: str, template: str) -> str | None:
    """These parsers take all output up to `</think>` for reasoning, so a model that never thinks gets none.

    Only the opening of the reply tells: Qwen3's Instruct templates mention `<think>` for earlier turns.
    """
    _, found, opening = template.rpartition("add_generation_prompt")
    if not found or "<think>" not in opening:
        return None
    if architecture.startswith("NemotronH"):
        return "nemotron_v3"
    # Its tokenizer has no single token for `<think>`, which the other parsers need.
    if architecture.startswith("Olmo"):
        return "olmo3"
    if re.match("Qwen[34]|Mellum|Lfm", architecture):
        return "qwen3"
    return None if "</think>" in opening else "deepseek_r1"
