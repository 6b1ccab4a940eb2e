"""What is said of a GPU host before vLLM starts."""

import shutil
import sys
from dataclasses import replace

import pynvml
import pytest

from serving import gpu_software, hardware
from serving.engines import Engine
from serving.errors import ServingError
from serving.flags import ExtraFlags
from serving.gpu_software import GpuSoftware, read_gpu_software
from serving.hardware import Gpu, find_gpus, has_nvidia_card
from serving.host_memory import GIB
from serving.launch import plan_launches
from serving.placement import place
from serving.preflight import check_memory, check_software
from serving.progress import Progress
from tests.serving import fake_nvml
from tests.serving.fake_nvml import FakeGpu

GOOD = GpuSoftware("580.65", 13, 13, False, "3.12", False, False)


def only(findings):
    [(text, is_fatal)] = set(findings) or [("", None)]
    return text, is_fatal


@pytest.mark.parametrize(
    ("change", "said", "is_fatal"),
    [
        ({}, "", None),
        ({"torch_cuda_major": 12}, "", None),
        ({"driver_cuda_major": 12}, "Install driver 580 or newer", True),
        ({"driver_cuda_major": 12, "has_compatibility_mode": True}, "", None),
        ({"driver_cuda_major": 12, "torch_cuda_major": None}, "", None),
        ({"lacks_compiler": True}, "need a C compiler", True),
        ({"lacks_python_header": True}, "apt-get install gcc python3.12-dev", True),
        ({"lacks_compiler": True, "has_compiled_before": True}, "need a C compiler", False),
    ],
)
def test_software(change, said, is_fatal):
    text, found_fatal = only(check_software(replace(GOOD, **change)))
    assert said in text and found_fatal == is_fatal


@pytest.mark.parametrize(
    ("weights", "free", "replicas", "words", "said", "is_fatal"),
    [
        (60, 79, 1, "", "", None),
        (130, 79, 1, "", "a replica gets 79, and the weights take about 130 GiB", True),
        (85, 79, 1, "", "--tensor-parallel-size", False),
        (130, 79, 1, "-tp 2", "", None),
        (130, 79, 1, "-dp 2", "130 GiB", False),
        (130, 79, 1, "--cpu-offload-gb 60", "130 GiB", False),
        (130, 79, 1, "--nnodes 2", "", None),
        (60, 20, 1, "", "stop what else uses it", True),
        (60, 79, 2, "--gpu-memory-utilization 0.45", "run fewer --replicas", True),
        (60, 79, 1, "--gpu-memory-utilization 0.3", "raise --gpu-memory-utilization", True),
        (60, 79, 1, "--gpu-memory-utilization 0.3 --kv-cache-memory-bytes 4G", "", None),
        (60, 79, 1, "--kv-cache-memory-bytes 60G", "lower --kv-cache-memory-bytes", True),
        (8, 40, 1, "", "pass --gpu-memory-utilization 0.49", False),
        (8, 40, 1, "--gpu-memory-utilization 0.49", "", None),
        (0, 79, 1, "", "", None),
    ],
)
def test_memory(weights, free, replicas, words, said, is_fatal):
    flags = ExtraFlags(words.split())
    gpus = [Gpu(str(index), "", "", 80 * GIB, free * GIB) for index in range(flags.gpus_per_replica)]
    text, found_fatal = only(
        check_memory(place(replicas, gpus, len(gpus)), [flags] * replicas, weights * GIB)
    )
    assert said in text and found_fatal == is_fatal


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    """A `vllm` as pip installs it, beside a torch for CUDA 13 and Triton."""
    for name, text in {
        "torch/__init__.py": "1/0",
        "torch/version.py": "cuda = '13.0'",
        "triton.py": "",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    (script := tmp_path / "vllm").write_text(f"#!{sys.executable}\n")
    script.chmod(0o755)
    for name, value in {
        "PYTHONPATH": tmp_path,
        "WARMLINE_VLLM": script,
        "TRITON_CACHE_DIR": tmp_path,
    }.items():
        monkeypatch.setenv(name, str(value))
    for name in ("LD_LIBRARY_PATH", "VLLM_ENABLE_CUDA_COMPATIBILITY"):
        monkeypatch.delenv(name, raising=False)
    return script


def test_all_that_a_host_lacks_is_told_at_once(vllm, monkeypatch):
    fake_nvml.install(monkeypatch, FakeGpu("GPU-a"), cuda=12040, driver="550.54")
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(ServingError, match=r"for CUDA 13, .* 550.54 runs CUDA 12.*\n.*need a C compiler"):
        plan_launches([str(vllm.parent)], Progress())


def test_nothing_is_assumed_of_what_a_wrapper_script_runs(vllm, monkeypatch):
    fake_nvml.install(monkeypatch, FakeGpu("GPU-a"), cuda=12040)
    monkeypatch.setenv("CC", "no-such-compiler")
    vllm.write_text("#!/bin/sh\n")
    assert list(check_software(read_gpu_software(Engine((str(vllm), "serve"), True)))) == []


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
def test_the_compiler_is_asked_for_python_h(tmp_path):
    assert gpu_software._lacks_python_header("gcc", str(tmp_path))
    (tmp_path / "Python.h").touch()
    assert gpu_software._lacks_python_header("gcc", str(tmp_path)) is False


def test_a_model_that_cannot_fit_is_refused(sandbox, monkeypatch):
    sandbox.adopt(monkeypatch)
    fake_nvml.install(monkeypatch, FakeGpu("GPU-a", total_gib=1))
    with (sandbox.folder / "model.safetensors").open("wb") as file:
        file.truncate(2 * GIB)
    (sandbox.folder / "config.json").write_text('{"dtype": "bfloat16"}')
    with pytest.raises(ServingError, match="the weights take about 2 GiB"):
        plan_launches([str(sandbox.folder)], Progress())


@pytest.mark.parametrize(
    ("code", "has_card", "visible", "said"),
    [
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, False, None, None),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, False, None, None),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, True, None, "Install NVIDIA's driver"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, False, None, "version mismatch.*reboot"),
        (pynvml.NVML_ERROR_NO_PERMISSION, True, "0", "/dev/nvidia"),
        (pynvml.NVML_ERROR_UNKNOWN, False, None, "Unknown Error.*CUDA_VISIBLE_DEVICES=-1"),
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, True, "-1", None),
    ],
)
def test_an_nvml_error_is_shown_unless_there_is_plainly_no_gpu(monkeypatch, code, has_card, visible, said):
    def fail():
        raise pynvml.NVMLError(code)

    fake_nvml.install(monkeypatch)
    monkeypatch.setattr(pynvml, "nvmlInit", fail)
    monkeypatch.setattr(hardware, "has_nvidia_card", lambda: has_card)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if said:
        with pytest.raises(ServingError, match=said):
            plan_launches([], Progress())
    else:
        assert find_gpus() == []


@pytest.mark.parametrize("visible", [None, "1", "0,1", "GPU-b", "0"])
def test_a_lost_gpu_matters_unless_others_are_named(monkeypatch, visible):
    fake_nvml.install(monkeypatch, FakeGpu("GPU-a"), FakeGpu("GPU-b", fault=pynvml.NVML_ERROR_GPU_IS_LOST))
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    if visible == "0":
        assert [gpu.uuid for gpu in find_gpus()] == ["GPU-a"]
    else:
        with pytest.raises(ServingError, match="cannot read GPU 1: GPU is lost"):
            find_gpus()


@pytest.mark.parametrize(
    ("vendor", "kind", "is_card"),
    [("0x10de", "0x030200", True), ("0x10de", "0x060400", False), ("0x8086", "0x030000", False)],
)
def test_a_card_is_found_on_the_bus(tmp_path, vendor, kind, is_card):
    (device := tmp_path / "0000:01:00.0").mkdir()
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")
    assert has_nvidia_card(tmp_path) == is_card
