import json
import os
import sys
from pathlib import Path

import pytest

from serving import engines, launch
from serving.engines import choose_engine
from serving.errors import ServingError
from serving.flags import ExtraFlags
from serving.hardware import Gpu, visible
from serving.launch import plan_launches
from serving.placement import gpus_held, place
from serving.progress import Progress
from tests.serving import fake_nvml
from tests.serving.fake_nvml import FakeGpu

GPUS = [Gpu(str(index), f"GPU-{name}", "Fake GPU") for index, name in enumerate(["aa", "ab", "cc", "dd"])]


@pytest.fixture
def model(sandbox, monkeypatch):
    """A thinking Qwen3 in a folder whose name gives nothing away."""
    sandbox.adopt(monkeypatch)
    folder = sandbox.folder / "weights"
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps({"architectures": ["Qwen3ForCausalLM"]}))
    (folder / "chat_template.jinja").write_text("<tool_call>{% if add_generation_prompt %}<think>{% endif %}")
    return str(folder)


@pytest.mark.parametrize(
    ("variable", "selectors"),
    [
        (None, "0 1 2 3"),
        ("", ""),
        ("-1", ""),
        ("2, 0", "2 0"),
        ("1,9,2", "1"),
        ("GPU-cc,GPU-d", "2 3"),
        ("GPU-a", ""),
        ("MIG-12", "MIG-12"),
    ],
)
def test_cuda_visible_devices(variable, selectors):
    assert [gpu.selector for gpu in visible(GPUS, variable)] == selectors.split()


@pytest.mark.parametrize(
    ("replicas", "gpus", "width", "expected"),
    [
        (2, 4, 1, [("0", None, 0), ("1", None, 0)]),
        (2, 4, 2, [("01", None, 0), ("23", None, 0)]),
        (3, 1, 1, [("0", 0.3, 0), ("0", 0.3, 1), ("0", 0.3, 2)]),
        (3, 2, 1, [("0", 0.45, 0), ("1", None, 0), ("0", 0.45, 1)]),
        (2, 3, 2, [("01", 0.45, 0), ("01", 0.45, 1)]),
    ],
)
def test_placement(replicas, gpus, width, expected):
    placements = place(replicas, GPUS[:gpus], width)
    assert [("".join(g.selector for g in p.gpus), p.memory_fraction, p.wave) for p in placements] == expected


def test_too_few_gpus():
    with pytest.raises(ServingError, match="need 8 GPUs a replica; this machine shows 4"):
        place(1, GPUS, 8)


def have(monkeypatch, modules):
    monkeypatch.delenv("WARMLINE_VLLM", raising=False)
    monkeypatch.setattr(engines, "_installed", lambda module: module in modules.split())


@pytest.mark.parametrize(
    ("gpus", "modules", "module", "default_model", "caveat"),
    [
        (GPUS, "vllm torch transformers", "vllm.entrypoints.cli.main", engines.GPU_MODEL, ""),
        (GPUS, "torch transformers", "serving.cpu", engines.CPU_MODEL, "`gpu` extra"),
        ([], "vllm torch transformers", "serving.cpu", engines.CPU_MODEL, "trying and testing"),
    ],
)
def test_engine_choice(monkeypatch, gpus, modules, module, default_model, caveat):
    have(monkeypatch, modules)
    engine = choose_engine(gpus)
    assert engine.command[:3] == (sys.executable, "-m", module)
    assert engine.default_model == default_model
    assert caveat in engine.caveat


@pytest.mark.parametrize(("gpus", "extra"), [(GPUS, "gpu"), ([], "cpu")])
def test_a_missing_extra_gives_the_command(monkeypatch, gpus, extra):
    have(monkeypatch, "")
    with pytest.raises(ServingError, match=f"uv sync --extra {extra}"):
        choose_engine(gpus)


def test_replicas_that_share_gpus(monkeypatch, model):
    fake_nvml.install(monkeypatch, *(FakeGpu(gpu.uuid) for gpu in GPUS))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    launches = plan_launches([model, "-tp", "2"], Progress(), replicas=2)
    assert len(launches) == 2
    for each in launches:
        flags = ExtraFlags(each.flags)
        assert each.environment["CUDA_VISIBLE_DEVICES"] == "3,1"
        assert each.environment["VLLM_NO_USAGE_STATS"] == "1"
        assert flags.value("--gpu-memory-utilization") == "0.45"
        assert flags.value("--reasoning-parser") == "qwen3"
        assert flags.value("--enforce-eager") is None


@pytest.mark.parametrize(
    ("replicas", "given", "threads"), [(1, None, "8"), (3, None, "2"), (9, None, "1"), (2, "7", "7")]
)
def test_cpu_threads_are_divided(monkeypatch, model, replicas, given, threads):
    monkeypatch.setattr(launch, "usable_cores", lambda: 8)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if given:
        monkeypatch.setenv("OMP_NUM_THREADS", given)
    launches = plan_launches([model], Progress(), replicas)
    assert [each.environment["OMP_NUM_THREADS"] for each in launches] == [threads] * replicas
    assert "--enforce-eager" in launches[0].flags


def test_a_template_keeps_its_date(monkeypatch, model):
    monkeypatch.delenv("VLLM_SYSTEM_START_DATE", raising=False)
    dated = "{% if not date_string is defined %}{% set date_string = strftime_now('%F') %}{% endif %}"
    Path(model, "chat_template.jinja").write_text(dated)
    [planned] = plan_launches([model], Progress())
    assert ExtraFlags(planned.flags).value("--default-chat-template-kwargs") is None
    assert "VLLM_SYSTEM_START_DATE" not in planned.environment


def test_vllm_is_asked_for_its_flags_once_until_it_changes(sandbox, model):
    for _ in range(2):
        plan_launches([model], Progress())
    assert len(sandbox.journal("help")) == 1
    os.utime(sandbox.environment["WARMLINE_VLLM"], (1, 1))
    plan_launches([model], Progress())
    assert len(sandbox.journal("help")) == 2


def test_a_broken_vllm_gives_its_error(sandbox, model):
    (sandbox.folder / "vllm").write_text("#!/bin/sh\necho 'ImportError: libcudart.so.13' >&2; exit 1\n")
    with pytest.raises(ServingError, match=r"did not list vLLM's flags:\nImportError: libcudart"):
        plan_launches([model], Progress())


@pytest.mark.parametrize(
    ("replicas", "gpus", "each", "held"), [(2, 4, 2, [2, 2]), (3, 2, 1, [0.5, 1, 0.5]), (2, 2, 2, [1, 1])]
)
def test_replicas_that_share_a_gpu_each_hold_a_part(replicas, gpus, each, held):
    placements = place(replicas, [f"GPU {number}" for number in range(gpus)], each)
    assert [gpus_held(placement, placements) for placement in placements] == held
