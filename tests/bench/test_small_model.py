import pytest
from typer.testing import CliRunner

from bench.workloads.model import TOOLS
from warmline.commands.bench import bench


def write(folder, *options):
    return CliRunner().invoke(bench, ["model", str(folder), "--width", "64", *options])


def test_the_model_has_every_weight_of_a_llama_and_a_template_that_shows_tools(tmp_path):
    transformers = pytest.importorskip("transformers")
    assert "1,024 bytes" in write(tmp_path).output
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(loading.values())
    assert model.lm_head.weight.std().item() == pytest.approx(0.2, rel=0.1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], [TOOLS[0]], tokenize=False)
    assert "Read one page of the records." in prompt


@pytest.mark.parametrize(("options", "said"), [([], "is not empty"), (["--width", "100"], "multiple of 64")])
def test_a_wrong_choice_is_refused_and_overwrites_nothing(tmp_path, options, said):
    (tmp_path / "config.json").write_text("mine")
    result = write(tmp_path, *options)
    assert (result.exit_code, said in " ".join(result.output.split())) == (1, True)
    assert (tmp_path / "config.json").read_text() == "mine"
