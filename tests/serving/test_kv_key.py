"""Which replicas share files in the folder."""

import os
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest

from serving import digests, shared_tier
from serving.errors import ServingError
from serving.flags import ExtraFlags
from serving.hardware import Gpu
from serving.kv_dir import KvDir
from serving.placement import Placement
from serving.progress import Progress
from serving.shared_tier import identify, pinned


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    with (tmp_path / "model" / "model.safetensors").open("wb") as file:
        file.truncate(9 * 2**20)
    return tmp_path / "model"


@pytest.fixture
def key(tmp_path, model, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_S", -1)

    def key(words="", model=model, version="0.36.0", architecture="9.0", **environment):
        monkeypatch.setattr(shared_tier, "vllm_version", lambda *_: version)
        flags = pinned(str(model), ExtraFlags(words.split()))
        shared = identify(KvDir(tmp_path / "kv", 1, 1), None, str(model), flags, Progress())
        placement = Placement((Gpu("0", os.urandom(4).hex(), "", architecture=architecture),))
        return shared.folder(placement, flags, environment)

    return key


@pytest.mark.parametrize(
    "change",
    [
        {"words": "--load-format dummy"},
        {"words": "-q fp8"},
        {"words": "--kv-cache-dtype fp8"},
        {"words": '--hf-overrides {"rope_theta":1}'},
        {"words": "--hf-overrides.rope_theta 1"},
        {"words": "--disable-sliding-window"},
        {"words": "--max-model-len 4096"},
        {"words": "--a-flag-of-next-year"},
        {"version": "0.36.1"},
        {"architecture": "10.0"},
        {"VLLM_KV_CACHE_LAYOUT": "HND"},
    ],
    ids=str,
)
def test_what_could_change_a_value_changes_the_key(key, change):
    assert key(**change) != key()


def test_a_flags_every_word_counts_and_its_spelling_does_not(key):
    assert key("--kv-cache-dtype-skip-layers 1 2") != key("--kv-cache-dtype-skip-layers 1 3")
    assert key("--disable-sliding-window") != key("--no-disable-sliding-window")
    assert key("-tp 1 --dtype half") == key("--dtype=half --tensor_parallel_size=1")


def test_what_differs_between_hosts_does_not(key, model, tmp_path):
    before = key()
    shutil.copytree(model.rename(tmp_path / "original"), model, copy_function=shutil.copy)
    (model / ".cache").mkdir()
    (model / ".cache" / "download.lock").touch()
    words = "--port 1 --gpu-memory-utilization 0.4 --kv-offloading-size 9 --enable-log-requests"
    assert key(words, VLLM_HOST_IP="10.0.0.1", VLLM_API_KEY="k", HOME="/x") == before


def test_replicas_that_vllm_would_not_let_share_are_not_told_that_they_do(key, model, monkeypatch):
    assert key(model=f"{model}/.") != key()
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with pytest.raises(ServingError, match="PYTHONHASHSEED"):
        key("--prefix-caching-hash-algo xxhash")


def test_one_byte_changed_in_place_changes_the_key_though_size_and_times_are_kept(key, model):
    before, info = key(), (model / "model.safetensors").stat()
    while (model / "model.safetensors").stat().st_ctime_ns == info.st_ctime_ns:
        with (model / "model.safetensors").open("r+b") as file:
            file.seek(123_456)
            file.write(b"x")
        os.utime(model / "model.safetensors", ns=(info.st_atime_ns, info.st_mtime_ns))
    assert key() != before


def test_a_large_file_is_read_whole_only_once(key, monkeypatch):
    before = key()
    # Reading it again would now give another digest.
    monkeypatch.setattr(digests, "_CHUNK_BYTES", 0)
    assert key() == before


@pytest.mark.parametrize(
    "words",
    [
        "--lora-modules a=PATH",
        '--lora-modules {"name":"a","path":"PATH"}',
        '--default-mm-loras {"audio":"PATH"}',
    ],
)
def test_an_adapter_that_is_replaced_changes_the_key(key, tmp_path, words):
    (adapter := tmp_path / "adapter").mkdir()
    words = words.replace("PATH", str(adapter))
    before = key(words)
    (adapter / "adapter_model.safetensors").write_text("new")
    assert key(words) != before


def test_a_branch_is_pinned_to_the_commit_that_keys_it(key, monkeypatch):
    head = SimpleNamespace(resolved="a" * 40)
    monkeypatch.setattr(huggingface_hub, "resolve_revision", lambda *_, **__: head)
    flags = pinned("org/model", ExtraFlags(["--revision", "v2", "--tokenizer", "org/other"]))
    assert [flags.value(flag) for flag in ("--revision", "--tokenizer-revision")] == ["a" * 40, "v2"]
    before = key(model="org/model")
    assert key("--revision v2", "org/model") == before
    head.resolved = "b" * 40
    assert key(model="org/model") != before


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"model": "s3://bucket/model"}, "has no known commit"),
        ({"words": "--load-format tensorizer"}, "--load-format tensorizer"),
        ({"words": "--weight-transfer-config {}"}, "--weight-transfer-config"),
        ({"words": "--lora-modules a=org/adapter"}, "org/adapter must be a folder"),
        ({"words": "--lora-modules a"}, "names no adapter"),
    ],
)
def test_weights_that_cannot_be_seen_are_refused(key, options, complaint):
    with pytest.raises(ServingError, match=complaint):
        key(**options)


def test_adapters_that_arrive_later_are_refused(key, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True")
    with pytest.raises(ServingError, match="VLLM_ALLOW_RUNTIME_LORA_UPDATING"):
        key()
