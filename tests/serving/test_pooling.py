"""Which models are started as pooling models, and where they go beside a chat model."""

import json

import pytest

from serving.errors import ServingError
from serving.flags import ExtraFlags
from serving.hardware import Gpu
from serving.host_memory import GIB
from serving.kv_dir import KvDir
from serving.launch import plan_launches
from serving.placement import place, place_beside, pooling_fraction
from serving.progress import Progress
from serving.runner import is_pooling

GPUS = [Gpu(str(index), f"GPU-{index}", "Fake GPU", 24 * GIB, 24 * GIB) for index in range(3)]


def folder_of(parent, architecture, modules=None):
    (folder := parent / architecture).mkdir()
    (folder / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    if modules:
        (folder / "modules.json").write_text(modules)
    return str(folder)


@pytest.mark.parametrize(
    ("architecture", "modules", "words", "expected"),
    [
        ("BertModel", None, [], True),
        ("XLMRobertaForSequenceClassification", None, [], True),
        ("Qwen2ForRewardModel", None, [], True),
        ("ColQwen3", None, [], True),
        ("Qwen3ForCausalLM", '[{"type": "sentence_transformers.models.Pooling", "path": "1"}]', [], True),
        ("Qwen3ForCausalLM", "[7]", [], False),
        ("Qwen3ForCausalLM", None, ["--runner=pooling"], True),
        ("Qwen3ForCausalLM", None, ["--convert", "embed"], True),
        (
            "Qwen3ForCausalLM",
            None,
            ["--hf_overrides", '{"architectures": ["Qwen3ForSequenceClassification"]}'],
            True,
        ),
        ("GPT2LMHeadModel", None, [], False),
        ("InternVLChatModel", None, [], False),
        ("NewModel", None, ["--runner", "generate"], False),
    ],
)
def test_which_models_pool(tmp_path, architecture, modules, words, expected):
    assert is_pooling(folder_of(tmp_path, architecture, modules), ExtraFlags(words)) == expected


@pytest.mark.parametrize(
    ("replicas", "gpus", "width", "expected"),
    [
        (1, 1, 1, [("0", 0.6, 0), ("0", 0.1, 1), ("0", 0.2, 2)]),
        (2, 1, 1, [("0", 0.3, 0), ("0", 0.3, 1), ("0", 0.1, 2), ("0", 0.2, 3)]),
        (1, 2, 1, [("0", None, 0), ("1", 0.1, 0), ("1", 0.2, 1)]),
        (1, 3, 1, [("0", None, 0), ("1", None, 0), ("2", None, 0)]),
        (2, 2, 1, [("0", 0.7, 0), ("1", 0.8, 0), ("1", 0.1, 1), ("0", 0.2, 1)]),
        (1, 2, 2, [("01", 0.7, 0), ("1", 0.1, 1), ("0", 0.2, 1)]),
    ],
)
def test_they_take_spare_gpus_or_else_a_part_of_the_chat_models(replicas, gpus, width, expected):
    chat, pooling = place_beside(place(replicas, GPUS[:gpus], width), [0.1, 0.2], GPUS[:gpus])
    assert [
        ("".join(g.selector for g in p.gpus), p.memory_fraction, p.wave) for p in chat + pooling
    ] == expected


def test_their_share_follows_their_weights_and_must_leave_the_chat_model_some():
    assert [pooling_fraction(size, GPUS) for size in (0, GIB // 20, 8 * GIB)] == [0.15, 0.09, 0.5]
    with pytest.raises(ServingError, match="would take 85% of a GPU"):
        place_beside(place(1, GPUS[:1], 1), [0.5, 0.35], GPUS[:1])


def test_they_get_no_cache_tier_or_parser_and_none_of_the_chat_models_flags(sandbox, monkeypatch):
    sandbox.adopt(monkeypatch)
    chat, encoder = (folder_of(sandbox.folder, name) for name in ("Qwen3ForCausalLM", "BertModel"))
    first, beside = plan_launches(
        [chat, "--seed", "7"], Progress(), pooling=[[encoder, "--max-model-len", "64"]]
    )
    [alone] = plan_launches([encoder], Progress())
    assert "--enable-prefix-caching" in first.flags and "--runner" not in first.flags
    for flags in (ExtraFlags(beside.flags), ExtraFlags(alone.flags)):
        assert flags.value("--runner") == "pooling"
        absent = ("--enable-prefix-caching", "--tool-call-parser", "--kv-offloading-size", "--seed")
        assert not any(map(flags.last, absent))
    assert ExtraFlags(beside.flags).value("--max-model-len") == "64"
    for refused in (["--seed", "7"], [encoder, "-tp", "2"], [encoder, "--kv-offloading-size", "4"]):
        with pytest.raises(ServingError, match=r"pooling[- ]model"):
            plan_launches([chat], Progress(), pooling=[refused])
    with pytest.raises(ServingError, match="--kv-dir cannot be used: a pooling model"):
        plan_launches([encoder], Progress(), kv_dir=KvDir(sandbox.folder / "kv", GIB, 60))
