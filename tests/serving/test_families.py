import json

import pytest

from serving import model_files
from serving.families import Parsers, parsers_for


def template(body, opening=""):
    return f"{body}{{% if add_generation_prompt %}}assistant\n{opening}{{% endif %}}"


SWITCHABLE = "{% if enable_thinking is false %}<think></think>{% endif %}"


@pytest.mark.parametrize(
    ("model_type", "text", "expected"),
    [
        ("qwen3", template("<tool_call> <think>", SWITCHABLE), Parsers("hermes", "qwen3")),
        ("qwen3_moe", template("<tool_call>", "<think>"), Parsers("hermes", "qwen3")),
        pytest.param("qwen3", template("<tool_call> <think></think>"), Parsers("hermes"), id="never thinks"),
        ("qwen3_moe", template("<tool_call><function=f>"), Parsers("qwen3_coder")),
        ("qwen3_5", template("<tool_call><function=f>", "<think>"), Parsers("qwen3_coder", "qwen3")),
        ("qwen2", template("", "<think>"), Parsers("hermes", "deepseek_r1")),
        ("smollm3", template("<tool_call>", SWITCHABLE), Parsers("hermes")),
        ("llama", template("<|start_header_id|>"), Parsers("llama3_json")),
        pytest.param("llama", template("<|im_start|>"), Parsers("hermes"), id="llama in shape only"),
        ("mistral", "[INST] [TOOL_CALLS]", Parsers("mistral")),
        ("gpt_oss", "", Parsers("openai", "openai_gptoss")),
        ("glm4_moe", template("<tool_call>"), Parsers("glm45", "glm45")),
    ],
)
def test_the_models_files_decide(model_type, text, expected):
    assert parsers_for("org/Qwen3-Coder-misnamed", model_type, text) == expected


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("Qwen/Qwen3-4B-Instruct-2507", Parsers("hermes")),
        ("Qwen/Qwen3-4B-Thinking-2507", Parsers("hermes", "qwen3")),
        ("Qwen/Qwen3-8B", Parsers("hermes", "qwen3")),
        ("Qwen/Qwen3-Coder-30B-A3B-Instruct", Parsers("qwen3_coder")),
        ("Qwen/Qwen2.5-7B-Instruct", Parsers("hermes")),
        ("meta-llama/Llama-3.1-8B-Instruct", Parsers("llama3_json")),
        ("NousResearch/Hermes-3-Llama-3.1-8B", Parsers("hermes")),
        ("deepseek-ai/DeepSeek-R1-Distill-Llama-8B", Parsers("hermes", "deepseek_r1")),
        ("openai/gpt-oss-20b", Parsers("openai", "openai_gptoss")),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", Parsers("hermes")),
        ("/qwen3-models/unheard-of", Parsers("hermes")),
    ],
)
def test_the_name_decides_when_the_files_cannot_be_read(model, expected):
    assert parsers_for(model, "", "") == expected


def test_a_folders_template_is_found_in_either_place(tmp_path):
    folder = str(tmp_path)
    (tmp_path / "config.json").write_text("not JSON")
    assert (model_files.model_type(folder, None), model_files.chat_template(folder, None)) == ("", "")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "older"}))
    assert model_files.chat_template(folder, None) == "older"
    (tmp_path / "chat_template.jinja").write_text("newer")
    assert model_files.chat_template(folder, None) == "newer"
