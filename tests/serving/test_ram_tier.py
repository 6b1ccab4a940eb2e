"""What size of RAM tier a launch gets, on machines that the tests describe."""

import json
import random
from contextlib import closing

import pytest

from serving import leases, tiers
from serving.errors import ServingError
from serving.flags import ExtraFlags
from serving.host_memory import GIB, POD_REQUEST, HostMemory, cgroup_free_bytes, read_host_memory
from serving.kv_dir import KvDir
from serving.launch import plan_launches
from serving.leases import Lease
from serving.progress import Progress
from serving.ram_tier import Footprint, as_gib, room_for_tiers
from serving.weights import checkpoint_bytes, weights_bytes
from tests.serving import fake_nvml
from tests.serving.fake_nvml import FakeGpu
from tests.serving.fake_vllm import parser


def host(total, available=None, shm=None, cgroup=None, pod=None):
    sizes = (total, available or total, shm or total, cgroup, pod)
    return HostMemory(*(None if gib is None else int(gib * GIB) for gib in sizes))


def write_model(folder, size_gib, **config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16"} | config))
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(int(size_gib * GIB))
    return str(folder)


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Plans a model of 20 GiB on GPUs of 80, which leaves a cache of 60."""
    model = write_model(tmp_path / "model", 20)
    monkeypatch.setenv("FAKE_VLLM_TIERS", "1")
    monkeypatch.setenv("WARMLINE_VLLM", "true")
    offered = {flag: "" for action in parser()._actions for flag in action.option_strings}
    monkeypatch.setattr("serving.launch.offered_flags", lambda *_: offered)
    monkeypatch.setattr(leases, "SHM", tmp_path)

    def plan(memory, words="", replicas=1, gpus=1, visible=None, lease=None, kv_dir=None, **gpu):
        monkeypatch.setattr(tiers, "read_host_memory", lambda _: memory)
        fake_nvml.install(monkeypatch, *(FakeGpu(f"GPU-{index}", **gpu) for index in range(gpus)))
        if visible:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        return plan_launches([model, *words.split()], Progress(), replicas, lease=lease, kv_dir=kv_dir)

    plan.offered = offered
    return plan


def sizes(launches):
    return [ExtraFlags(launch.flags).value("--kv-offloading-size") for launch in launches]


@pytest.mark.parametrize(
    ("memory", "options", "expected", "said"),
    [
        (host(1000), {}, ["240"], "240 GiB, for a GPU cache of about 60 GiB"),
        (host(200), {}, ["172"], ""),
        (host(200, available=150), {}, ["122"], ""),
        (host(200, shm=100), {}, ["99.5"], ""),
        (host(1000, cgroup=100), {}, ["91"], ""),
        (host(1000, pod=128), {}, ["120"], ""),
        (host(64), {}, [None], "takes 75 GiB, and 49.6 GiB is spare on this machine"),
        (host(128, shm=64), {}, [None], "63.5 GiB is spare in /dev/shm. Enlarge it"),
        (host(1000, cgroup=32), {}, [None], "under the cgroup's memory limit"),
        (host(1000, pod=16), {}, [None], "8 GiB is spare in the memory that the pod requests"),
        (host(1000, pod=0), {}, [None], POD_REQUEST),
        (host(64), {"words": "--kv-cache-memory-bytes 4G"}, ["16"], ""),
        (host(64), {"words": "--gpu-memory-utilization 0.375"}, ["40"], ""),
        (host(64), {"used_gib": 50}, ["40"], ""),
        (host(1000), {"total_gib": None}, [None], "cannot be estimated"),
        (host(400), {"replicas": 2, "gpus": 2}, ["172", "172"], ""),
        (host(1000), {"replicas": 3, "gpus": 2}, ["64", "240", "64"], ""),
        (host(400), {"words": "-dp 2", "gpus": 2}, ["172"], "for each of its 2 ranks"),
        (host(1000), {"words": "-tp 2", "gpus": 2}, ["560"], ""),
        (host(1000), {"words": "-tp 2 --kv-cache-memory-bytes 4G", "gpus": 2}, ["32"], ""),
        (host(1000), {"gpus": 8, "visible": "3"}, ["104"], ""),
        (host(400), {"gpus": 8, "visible": "3"}, [None], "these GPUs' share"),
        (host(64), {"gpus": 0, "words": "--kv-cache-memory-bytes 256M"}, ["1"], ""),
        (host(64), {"words": "--kv_offloading_size=100"}, ["100.0"], "as asked, though only 49.6 GiB"),
        (host(1000), {"words": "--kv-offloading-size auto"}, ["240"], ""),
        (host(1000), {"words": "--kv-offloading-size 0"}, [None], "--kv-offloading-size is 0"),
        (host(1000), {"words": "--no-enable-prefix-caching"}, [None], "prefix caching is off"),
        (host(1000), {"words": "--kv-transfer-config {}"}, [None], "your --kv-transfer-config"),
        (host(1000), {"words": "--kv-transfer-config.kv_role kv_both"}, [None], "your --kv-transfer-config"),
        (host(1000), {"words": "--nnodes 2"}, [None], "spans machines"),
        (host(1000), {"words": "-dp 4 -dpl 1"}, [None], "spans machines"),
    ],
)
def test_the_tier(plan, memory, options, expected, said):
    launches = plan(memory, **options)
    assert sizes(launches) == expected
    assert said in launches[0].tier.summary


def test_an_operators_own_connector_keeps_its_size_and_gets_nothing_added(plan):
    [launch] = plan(host(1000), "--kv-transfer-config {} --kv-offloading-size 7")
    assert sizes([launch]) == ["7"]
    assert not launch.tier.is_managed and not launch.tier.is_default


@pytest.mark.parametrize(
    ("setting", "size"), [("kv-offloading-size: 0", "None"), ("kv_offloading_size: 5", "5.0")]
)
def test_a_size_in_vllms_config_file_counts(plan, tmp_path, setting, size):
    (tmp_path / "vllm.yaml").write_text(setting)
    assert sizes(plan(host(1000), f"--config {tmp_path}/vllm.yaml")) == [size]


def test_a_shared_folder_gets_a_tier_to_be_read_through(plan, tmp_path, monkeypatch):
    monkeypatch.setattr("serving.launch.identify", lambda *_: None)
    kv_dir = KvDir(tmp_path / "kv", GIB, 60)
    for memory, size in [(host(1000), "240"), (host(1000, pod=78), "60"), (host(1000, pod=16), "8")]:
        [launch] = plan(memory, kv_dir=kv_dir)
        assert sizes([launch]) == [size]
        assert launch.tier.is_managed and not launch.tier.is_default
    with pytest.raises(ServingError, match="at least 1 GiB, and 0 GiB is spare in the memory that the pod"):
        plan(host(1000, pod=8), kv_dir=kv_dir)
    for words in (
        "--kv-offloading-size 0",
        "--nnodes 2",
        "--kv-transfer-config {}",
        "--no-enable-prefix-caching",
    ):
        with pytest.raises(ServingError, match="--kv-dir cannot be used"):
            plan(host(1000), words, kv_dir=kv_dir)


def test_a_vllm_without_the_flag(plan):
    del plan.offered["--kv-offloading-size"]
    assert sizes(plan(host(1000))) == sizes(plan(host(1000), "--kv-offloading-size 0")) == [None]
    with pytest.raises(ServingError, match="this vLLM lacks --kv-offloading-size"):
        plan(host(1000), "--kv-offloading-size 1")


@pytest.mark.parametrize("size", ["-1", "8G", "nan", "²", ""])
def test_a_bad_size_is_refused(plan, size):
    with pytest.raises(ServingError, match="must be a number of GiB"):
        plan(host(1000), f"--kv-offloading-size={size}")


def test_what_a_starting_engine_will_take_is_not_given_to_another(plan):
    with closing(Lease()) as lease:
        assert sizes(plan(host(400), lease=lease)) == ["240"]
        assert sizes(plan(host(400))) == ["104"]
        lease.reserve(0)
        assert sizes(plan(host(400))) == ["240"]


def test_a_launch_removes_what_a_dead_launcher_left_and_nothing_else(plan, tmp_path):
    dead = "warmline-0123456789abcdef"
    with closing(Lease()) as live:
        (tmp_path / f"{dead}.lease").write_text(str(999 * GIB))
        for owner in (dead, live.name, "another-vllm"):
            (tmp_path / f"vllm_offload_{owner}_dp0.mmap.1").touch()
        assert sizes(plan(host(400))) == ["240"]
        assert [len(list(tmp_path.glob(f"*{each}*"))) for each in (dead, live.name, "another")] == [0, 2, 1]


def test_tiers_never_exceed_any_limit_and_are_larger_than_their_caches():
    rng, given = random.Random(0), 0
    for _ in range(2000):
        total = rng.uniform(8, 2000)
        limits = [rng.choice([None, rng.uniform(0, total)]) for _ in range(4)]
        memory, ranks, reserved = host(total, *limits), rng.choice([1, 2]), rng.choice([0, 9 * GIB])
        caches = [rng.randrange(2**20, 40 * GIB) for _ in range(rng.randint(1, 3))]
        engines = Footprint(8 * GIB * ranks * len(caches), GIB, rng.choice([0.5, 1]))
        chosen = tiers.choose_tiers(None, caches, ranks, room_for_tiers(memory, engines, reserved))
        if chosen[0].gib:
            given += 1
            each = [float(tier.gib) * GIB for tier in chosen]
            assert all(1.2 * cache < size <= 4.001 * cache for size, cache in zip(each, caches, strict=True))
            taken = ranks * sum(each) + reserved
            assert taken < memory.shm_free_bytes
            for limit in (memory.available_bytes, memory.cgroup_free_bytes, memory.pod_request_bytes):
                assert limit is None or taken + engines.own_bytes <= limit + 2**20
    assert 500 < given < 1500


@pytest.mark.parametrize(
    ("gib", "text"), [(0, "0"), (0.00390625, "0.0039"), (1, "1"), (99.99, "99.9"), (1200, "1200")]
)
def test_sizes_are_rounded_down(gib, text):
    assert as_gib(gib * GIB) == text


V1 = "memory/memory."


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("0::/", {"memory.max": "max", "memory.current": 5}, None),
        ("0::/", {"memory.max": 90, "memory.current": 50, "memory.stat": "shmem 9\ninactive_file 30"}, 70),
        ("0::/", {"memory.max": 90, "memory.high": 60, "memory.current": 50}, 10),
        (
            "0::/a/b",
            {"a/b/memory.max": 90, "a/b/memory.current": 0, "a/memory.max": 99, "a/memory.current": 80},
            19,
        ),
        (
            "4:memory:/docker/x\n1:cpu:/\n0::/",
            {f"{V1}limit_in_bytes": 90, f"{V1}usage_in_bytes": 50, f"{V1}stat": "total_active_file 5"},
            45,
        ),
    ],
)
def test_cgroup_limits(tmp_path, membership, files, free):
    for name, text in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroup_free_bytes(tmp_path / "membership", tmp_path) == free


def test_a_pod_is_known_by_its_variables():
    variables = [{}, {"KUBERNETES_SERVICE_HOST": "api"}, {POD_REQUEST: "5"}]
    assert [read_host_memory(each).pod_request_bytes for each in variables] == [None, 0, 5]
    with pytest.raises(ServingError, match=POD_REQUEST):
        read_host_memory({POD_REQUEST: "16Gi"})


@pytest.mark.parametrize(
    ("files", "size"),
    [
        ({"model-1.safetensors": 1, "model-2.safetensors": 2, "consolidated.safetensors": 3}, 3),
        ({"model.safetensors": 1, "model.fp32.safetensors": 2, "pytorch_model.bin": 4}, 1),
        ({"pytorch_model.bin": 4, "training_args.bin": 1}, 4),
        ({"config.json": 1}, 0),
    ],
)
def test_weights_count_once(files, size):
    assert checkpoint_bytes(files) == size


@pytest.mark.parametrize(
    ("config", "words", "gib"),
    [
        ({}, [], 8),
        ({"dtype": "float32"}, [], 4),
        ({}, ["-q", "fp8"], 2),
        ({"quantization_config": {}}, ["-q", "awq"], 8),
    ],
)
def test_weights_as_loaded(tmp_path, config, words, gib):
    assert weights_bytes(write_model(tmp_path, 8, **config), ExtraFlags(words)) == gib * GIB
