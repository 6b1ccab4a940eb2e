import json

import pytest

from serving import model_files
from serving.families import Parsers, parsers_for
from serving.flags import ExtraFlags
from serving.launch import plan_launches
from serving.progress import Progress


def template(body, opening=""):
    return f"{body}{{% if add_generation_prompt %}}assistant\n{opening}{{% endif %}}"


SWITCHABLE = "{% if enable_thinking is false %}<think></think>{% endif %}"


@pytest.mark.parametrize(
    ("architecture", "text", "expected"),
    [
        ("Qwen3ForCausalLM", template("<tool_call> <think>", SWITCHABLE), Parsers("hermes", "qwen3")),
        ("Qwen3MoeForCausalLM", template("<tool_call>", "<think>"), Parsers("hermes", "qwen3")),
        pytest.param(
            "Qwen3ForCausalLM", template("<tool_call> <think></think>"), Parsers("hermes"), id="never thinks"
        ),
        ("Qwen3MoeForCausalLM", template("<tool_call><function=f><parameter=p>"), Parsers("qwen3_coder")),
        (
            "Qwen3_5ForCausalLM",
            template("<tool_call><function=f><parameter=p>", "<think>"),
            Parsers("qwen3_coder", "qwen3"),
        ),
        ("Qwen2ForCausalLM", template("", "<think>"), Parsers(None, "deepseek_r1")),
        ("SmolLM3ForCausalLM", template("<tool_call>", SWITCHABLE), Parsers("hermes")),
        ("LlamaForCausalLM", template("<|start_header_id|>"), Parsers("llama3_json")),
        pytest.param("LlamaForCausalLM", template("<|im_start|>"), Parsers(), id="llama in shape only"),
        ("MistralForCausalLM", "[INST] [TOOL_CALLS]", Parsers("mistral")),
        ("GptOssForCausalLM", "", Parsers("openai", "openai_gptoss")),
        ("Glm4MoeForCausalLM", template("<tool_call>"), Parsers("glm45", "glm45")),
        ("LlamaForCausalLM", template("<tool_call><arg_key><|observation|>"), Parsers("glm47", "glm47")),
        (
            "NemotronHForCausalLM",
            template("<function=f><parameter=p>", "<think>"),
            Parsers("qwen3_coder", "nemotron_v3"),
        ),
        ("DeepseekV3ForCausalLM", template("<|tool_calls_section_begin|>"), Parsers("kimi_k2")),
        ("Mistral3ForConditionalGeneration", "[TOOL_CALLS] [THINK]", Parsers("mistral", "mistral")),
        ("Olmo3ForCausalLM", template("", "<think>"), Parsers(None, "olmo3")),
    ],
)
def test_the_models_files_decide(architecture, text, expected):
    assert parsers_for("org/Qwen3-Coder-misnamed", architecture, text) == expected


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
        ("deepseek-ai/DeepSeek-R1-Distill-Llama-8B", Parsers(None, "deepseek_r1")),
        ("openai/gpt-oss-20b", Parsers("openai", "openai_gptoss")),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", Parsers()),
        ("/qwen3-models/unheard-of", Parsers()),
    ],
)
def test_the_name_decides_when_the_files_cannot_be_read(model, expected):
    assert parsers_for(model, "", "") == expected


def test_a_folders_template_is_found_in_either_place(tmp_path):
    folder = str(tmp_path)
    (tmp_path / "config.json").write_text("not JSON")
    assert (model_files.architecture(folder, None), model_files.chat_template(folder, None)) == ("", "")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": "older"}))
    assert model_files.chat_template(folder, None) == "older"
    (tmp_path / "chat_template.jinja").write_text("newer")
    assert model_files.chat_template(folder, None) == "newer"


def test_the_name_adds_a_reasoning_parser_that_the_template_does_not_show():
    for name, reasoning in [("LFM2.5-1.2B-Thinking", "qwen3"), ("LFM2.5-1.2B-Instruct", None)]:
        assert parsers_for(name, "Lfm2ForCausalLM", "<|tool_call_start|>") == Parsers("lfm2", reasoning)


NEMOTRON = ("NemotronHForCausalLM", template("<function=f><parameter=p>", "<think>"))
NOVEL, DEEPSEEK = ("NovelForCausalLM", "{{ tools }}"), ("DeepseekV3ForCausalLM", "<｜tool▁calls▁begin｜>")
GEMMA = ("Gemma4ForCausalLM", "")


@pytest.mark.parametrize(
    ("files", "given", "parsers", "said"),
    [
        (("GptOssForCausalLM", ""), "", ("openai", "openai_gptoss"), []),
        (NOVEL, "", ("hermes", None), ["is not recognised", "Pass `--tool-call-parser NAME`"]),
        (NOVEL, "--tool-call-parser own", ("own", None), []),
        (NOVEL, "--chat-template <|start_header_id|>", ("llama3_json", None), []),
        (NOVEL, "--reasoning-parser hf --tool-call-parser hf", ("hf", "hf"), []),
        (("NovelForCausalLM", "{{ messages }}"), "", ("hermes", None), ["no place for tools"]),
        (GEMMA, "", ("hermes", None), ["`--tool-call-parser gemma4`, which", "`--reasoning-parser gemma4`"]),
        (GEMMA, "--tool-call-parser own --reasoning-parser own", ("own", "own"), []),
        (NEMOTRON, "", ("qwen3_coder", None), ["`--reasoning-parser nemotron_v3`, which this vLLM lacks"]),
        (DEEPSEEK, "", ("hermes", None), ["`--chat-template` examples/tool_chat_template_deepseekv3.jinja"]),
    ],
)
def test_a_launch_says_what_tool_calls_need(sandbox, monkeypatch, capsys, files, given, parsers, said):
    sandbox.adopt(monkeypatch)
    (sandbox.folder / "config.json").write_text(json.dumps({"architectures": files[:1]}))
    (sandbox.folder / "chat_template.jinja").write_text(files[1])
    [launch] = plan_launches([str(sandbox.folder), *given.split()], Progress())
    flags, stderr = ExtraFlags(launch.flags), capsys.readouterr().err
    assert (flags.value("--tool-call-parser"), flags.value("--reasoning-parser")) == parsers
    assert [words for words in said if words not in stderr] == [] and ("`--" in stderr) == bool(said)
