import pytest

from serving.cpu.settings import Settings, SettingsError, parse_settings


def test_flags_have_the_names_that_vllm_uses():
    words = "m --port 9 --max-model-len 64 --served-model-name s "
    words += "--no-enable-prefix-caching --shutdown-timeout 1.5"
    assert parse_settings(words.split()) == Settings(
        "m",
        port=9,
        max_model_len=64,
        served_model_name="s",
        enable_prefix_caching=False,
        shutdown_timeout=1.5,
    )


@pytest.mark.parametrize(
    "flag", ["--tensor-parallel-size=2", "--block-size=4", "--dtype=half", "--port=70000"]
)
def test_a_wrong_flag_is_refused_by_name(flag, capsys):
    with pytest.raises(SystemExit):
        parse_settings(["m", flag])
    assert flag.partition("=")[0] in capsys.readouterr().err.splitlines()[-1]


def test_the_context_is_the_models_own_up_to_a_ceiling():
    assert [Settings("m").context_tokens(limit) for limit in (1024, 131_072)] == [1024, 8192]
    assert Settings("m", max_model_len=16_384).context_tokens(131_072) == 16_384
    with pytest.raises(SettingsError, match="--max-model-len"):
        Settings("m", max_model_len=2048).context_tokens(1024)


@pytest.mark.parametrize(("machine_bytes", "blocks"), [(10**9, 40), (4 * 32 * 25, 25), (1, 10)])
def test_the_default_cache_holds_four_contexts_if_memory_allows_and_always_one(machine_bytes, blocks):
    assert Settings("m").cache_blocks(320, token_bytes=1, machine_bytes=machine_bytes) == blocks


def test_a_cache_smaller_than_one_context_is_refused():
    assert Settings("m", kv_cache_memory_bytes=320).cache_blocks(320, 1, 10**9) == 10
    with pytest.raises(SettingsError, match="--kv-cache-memory-bytes"):
        Settings("m", kv_cache_memory_bytes=319).cache_blocks(320, 1, 10**9)
