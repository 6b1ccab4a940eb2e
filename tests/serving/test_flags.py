import pytest

from serving.errors import ServingError
from serving.families import Parsers
from serving.flags import ExtraFlags, split_model, without_secrets
from serving.vllm_flags import parse_help, vllm_flags
from tests.serving.fake_vllm import parser

OURS = {"--enable-prefix-caching": None, "--gpu-memory-utilization": "0.45", "--reasoning-parser": "qwen3"}
HELP = parser().format_help()


@pytest.mark.parametrize(
    ("given", "dropped"),
    [
        ("--no-enable-prefix-caching", "--enable-prefix-caching"),
        ("--disable-prefix-caching", "--enable-prefix-caching"),
        ("--no_enable_prefix_caching", "--enable-prefix-caching"),
        ("--gpu-memory-utilization 0.3", "--gpu-memory-utilization"),
        ("--gpu_memory_utilization=0.3", "--gpu-memory-utilization"),
        ("--gpu-memory-util 0.3", "--gpu-memory-utilization"),
        ("--device-memory-utilization 0.3", "--gpu-memory-utilization"),
        ("--reasoning-parser-plugin mine.py", None),
        ("--served-model-name reasoning-parser --max-model-len -1", None),
    ],
)
def test_the_operators_flags_replace_ours_in_any_spelling(given, dropped):
    words = ExtraFlags(given.split()).over(OURS)
    count = len(given.split())
    assert words[-count:] == given.split()
    assert [word for word in words[:-count] if word in OURS] == [flag for flag in OURS if flag != dropped]


def test_a_vllm_config_file_counts_as_the_operators_flags(tmp_path):
    config = tmp_path / "vllm.yaml"
    config.write_text("gpu_memory_utilization: 0.3\ntensor-parallel-size: 4\n")
    extra = ExtraFlags(["--config", str(config), "-pp", "2"])
    assert "--gpu-memory-utilization" not in extra.over(OURS)
    assert extra.gpus_per_replica == 8


@pytest.mark.parametrize(
    ("given", "gpus"),
    [
        ("", 1),
        ("-tp 2", 2),
        ("--tensor_parallel_size=4", 4),
        ("--tensor-parallel 2 --pipeline-parallel-size 3", 6),
        ("-tp 2 -dp=2 --data-parallel-size-local 7", 4),
        ("-tp 2 --tensor-parallel-size 8", 8),
    ],
)
def test_gpus_per_replica(given, gpus):
    assert ExtraFlags(given.split()).gpus_per_replica == gpus


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("-tp two", "--tensor-parallel-size must be a whole number"),
        ("-pp 0", "--pipeline-parallel-size must be a whole number"),
        ("second-model", "unexpected argument 'second-model'"),
        ("--config missing.yaml", "cannot read vLLM's --config file missing.yaml"),
    ],
)
def test_bad_flags_are_named(given, message):
    with pytest.raises(ServingError, match=message):
        _ = ExtraFlags(given.split()).gpus_per_replica


def test_a_flags_value_is_not_taken_for_the_model():
    assert split_model(["--max-model-len", "2048"]) == (None, ["--max-model-len", "2048"])
    assert split_model(["org/model", "-tp", "2"]) == ("org/model", ["-tp", "2"])


def test_flags_on_a_gpu():
    assert vllm_flags(parse_help(HELP), Parsers("hermes", "qwen3"), True, None) == {
        "--enable-prefix-caching": None,
        "--enable-prompt-tokens-details": None,
        "--shutdown-timeout": "30",
        "--allowed-media-domains": "NONE.invalid",
        "--disable-access-log-for-endpoints": "/health,/metrics,/v1/models,/tokenize",
        "--prefix-cache-retention-interval": "None",
        "--max-model-len": "auto",
        "--enable-auto-tool-choice": None,
        "--tool-call-parser": "hermes",
        "--reasoning-parser": "qwen3",
    }


def test_an_older_vllm_gets_only_what_it_has():
    old_help = (
        "options:\n"
        "  --enable-prefix-caching, --no-enable-prefix-caching\n"
        "                        Not to be confused with\n"
        "                        --shutdown-timeout, --allowed-media-domains.\n"
        "  --max-model-len N     A number, --dtype aside.\n"
    )
    assert vllm_flags(parse_help(old_help), Parsers("hermes", "qwen3"), False, 0.45) == {
        "--enable-prefix-caching": None
    }


@pytest.mark.parametrize(("mode", "passed"), [("inkling", True), ("ink", False)])
def test_a_familys_other_flags_are_passed_where_the_help_has_their_values(mode, passed):
    offered = parse_help(f"{HELP}  --tokenizer-mode ['auto', 'inkling']\n")
    parsers = Parsers("hermes", flags={"--tokenizer-mode": mode, "--tool-strict-level": "function"})
    flags = vllm_flags(offered, parsers, True, None)
    assert ("--tokenizer-mode" in flags, "--tool-strict-level" in flags) == (passed, False)


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("serve m --api-key one two --port 1", "serve m --api-key HIDDEN HIDDEN --port 1"),
        ("--api_key=one --hf-token=two", "--api_key=HIDDEN --hf-token=HIDDEN"),
        ("--hf-token --tokenizer t", "--hf-token --tokenizer t"),
    ],
)
def test_a_command_is_shown_without_its_secrets(given, shown):
    assert without_secrets(given.split()) == shown.split()
