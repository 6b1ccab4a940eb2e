"""Model folders without weights: real chat templates, over a small tokenizer that is given their markup."""

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download
from tokenizers import AddedToken, Tokenizer

from tests.fakes.template import tokenizer

CONTEXT_TOKENS = 4096
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"

_ARGUMENTS = '{"query": "Lisbon"}'
_JSON = f'<tool_call>\n{{"name": "look_up", "arguments": {_ARGUMENTS}}}\n</tool_call>'
_XML = "<tool_call>\n<function=look_up>\n<parameter=query>\nLisbon\n</parameter>\n</function>\n</tool_call>"
_GLM = "<tool_call>look_up<arg_key>query</arg_key><arg_value>Lisbon</arg_value></tool_call>"
_LLAMA = f'{{"name": "look_up", "parameters": {_ARGUMENTS}}}'
_LISTED = f'[TOOL_CALLS][{{"name": "look_up", "arguments": {_ARGUMENTS}}}]'
_NAMED = f"[TOOL_CALLS]look_up[ARGS]{_ARGUMENTS}"
_HARMONY = f"<|channel|>commentary to=functions.look_up <|constrain|>json<|message|>{_ARGUMENTS}<|call|>"
_DSML = (
    '\n\n<｜DSML｜ calls>\n<｜DSML｜ invoke name="look_up">\n<｜DSML｜ parameter name="query" string="true">'
    "Lisbon</｜DSML｜ parameter>\n</｜DSML｜ invoke>\n</｜DSML｜ calls>"
)
_OLDER_DSML = _DSML.replace("｜ calls", "｜function_calls").replace("｜ ", "｜")


class Model(NamedTuple):
    architecture: str
    # The name of one of trl's templates.
    template: str
    # How the model calls `look_up`. None if it has no tools.
    call: str | None
    # The version of Mistral's own tokenizer, which then renders in the template's place.
    tekken: str | None = None
    # Where vLLM renders with code of its own, which it would pick by the real architecture.
    mode: str = "auto"


MODELS = {
    "qwen3": Model("Qwen3ForCausalLM", "qwen3", _JSON),
    "qwen3_8": Model("Qwen3_5ForConditionalGeneration", "qwen3_8", _XML),
    "glm-5_1": Model("GlmMoeDsaForCausalLM", "glm5_1", _GLM),
    "glm-5_3": Model("GlmMoeDsaForCausalLM", "glm5_3", f"Easy.</think>{_GLM}"),
    "gemma-4": Model(
        "Gemma4ForCausalLM", "gemma4_v10", '<|tool_call>call:look_up{query:<|"|>Lisbon<|"|>}<tool_call|>'
    ),
    "gemma-2": Model("Gemma2ForCausalLM", "gemma", None),
    "nemotron-3": Model("NemotronHForCausalLM", "nemotron_3_nano", _XML),
    "deepseek-v4_1": Model("DeepseekV41ForCausalLM", "deepseekv4_1_flash", _DSML, mode="deepseek_v41"),
    "deepseek-v3_2": Model("DeepseekV32ForCausalLM", "deepseekv3_v6", _OLDER_DSML, mode="deepseek_v32"),
    "r1-distill": Model("Qwen2ForCausalLM", "deepseek_r1_distill", None),
    "gpt-oss": Model("GptOssForCausalLM", "gptoss", _HARMONY),
    "llama-3_1": Model("LlamaForCausalLM", "llama3_1", _LLAMA),
    "llama-3_2": Model("LlamaForCausalLM", "llama3_2", _LLAMA),
    "lfm2_5": Model(
        "Lfm2ForCausalLM", "lfm2_2_5", "<|tool_call_start|>[look_up(query='Lisbon')]<|tool_call_end|>"
    ),
    "mistral-nemo-jinja": Model("MistralForCausalLM", "mistral_nemo", _LISTED),
    "mistral-medium-jinja": Model("Mistral3ForConditionalGeneration", "mistral_medium_3_5_v2", _NAMED),
    "mistral-nemo": Model("MistralForCausalLM", "mistral_nemo", _LISTED, "v3"),
    "mistral-medium": Model("Mistral3ForConditionalGeneration", "mistral_medium_3_5_v2", _NAMED, "v15"),
}

# The frontend reads no weights, so one small architecture stands for all.
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "float32",
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_hidden_layers": 1,
    "vocab_size": 210_000,
    "max_position_embeddings": 131_072,
}
_MARKUP = re.compile(
    r"<[|｜][^\s<>]+?>|<\w+\|>|</?(?:think|tool_call|tool_response|arg_key|arg_value)>|\[/?[A-Z_]{4,}\]|｜DSML｜"
)
_CONTROL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] "
    "[TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] "
    "[/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID] [THINK] [/THINK] [MODEL_SETTINGS] [/MODEL_SETTINGS]"
)


def write_model(folder: Path, model: Model, template: str, tekken_file: Path) -> None:
    folder.mkdir()
    kind = {"model_type": "gpt_oss"} if model.architecture.startswith("GptOss") else {}
    (folder / "config.json").write_text(json.dumps(_CONFIG | kind))
    if model.tekken:
        (folder / "tekken.json").write_text(json.dumps(_tekken(tekken_file, model.tekken)))
        # By this name vLLM knows a model in Mistral's own format.
        (folder / "consolidated.safetensors").touch()
        return
    marked = Tokenizer.from_str(tokenizer().to_str())
    marks = sorted(set(_MARKUP.findall(f"{template} {model.call} <think></think>")))
    marked.add_tokens([AddedToken(mark, normalized=False) for mark in marks])
    marked.save(str(folder / "tokenizer.json"))
    ends = {"bos_token": "<|endoftext|>", "eos_token": "<|im_end|>"}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **ends}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text(template)


def write_vision_model(folder: Path) -> None:
    shutil.copytree(snapshot_download(VISION_MODEL, allow_patterns="*.json"), folder)


def _tekken(file: Path, version: str) -> dict:
    """mistral-common ships a v3 tokenizer. A later one differs in its control tokens and its settings."""
    tekken = json.loads(file.read_text())
    tekken["config"] |= {"version": version, "default_vocab_size": 21_000}
    tekken["vocab"] = tekken["vocab"][:20_000]
    if version != "v3":
        tekken["special_tokens"] = [
            {"rank": rank, "token_str": text, "is_control": True}
            for rank, text in enumerate(_CONTROL_TOKENS.split())
        ]
        efforts = {"type": "enum", "accepts_none": True, "default": "none", "values": ["none", "high"]}
        tekken["model_settings_builder"] = {"reasoning_effort": efforts}
    return tekken
