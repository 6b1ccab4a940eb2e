"""What would stop vLLM on this GPU host, found before it has spent minutes to download and load. No I/O."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from serving.errors import ServingError
from serving.flags import ExtraFlags
from serving.footprint import usable_gpu_bytes
from serving.gpu_software import GpuSoftware
from serving.placement import Placement
from serving.ram_tier import as_gib

# The first driver for each major version of CUDA. Within a major version, any driver will do.
_FIRST_DRIVER = {12: 525, 13: 580}
# vLLM may leave part of a checkpoint off the GPU, such as its layers for speculative decoding.
_SURELY_LOADED_SHARE = 0.75
# With any of these, far less of it may be loaded here.
_LOADING_LESS = (
    *("--cpu-offload-gb", "--offload-group-size", "--offload-backend", "--engram-config", "--load-format"),
    *("--hf-overrides", "--hf-config-path", "--quantization-config", "--language-model-only"),
    *("--limit-mm-per-prompt", "--mm-encoder-only"),
)
_USUAL_GPU_SHARE = 0.9


class Finding(NamedTuple):
    text: str
    is_fatal: bool


def report(findings: Iterable[Finding], say: Callable[[str], None]) -> None:
    """Raises with all that are fatal, so that one round of repairs is enough."""
    distinct = dict.fromkeys(findings)
    if fatal := [finding.text for finding in distinct if finding.is_fatal]:
        raise ServingError("\n".join(fatal))
    for finding in distinct:
        say(f"Warning: {finding.text}")


def check_software(software: GpuSoftware) -> Iterator[Finding]:
    has, needs = software.driver_cuda_major, software.torch_cuda_major
    if has and needs and has < needs and not software.has_compatibility_mode:
        driver = f"driver {_FIRST_DRIVER[needs]} or newer" if needs in _FIRST_DRIVER else "a newer driver"
        yield Finding(
            f"this vLLM is built for CUDA {needs}, and NVIDIA's driver {software.driver} runs CUDA {has}. "
            f"Install {driver}. On a datacenter GPU, you can instead set VLLM_ENABLE_CUDA_COMPATIBILITY=1, "
            "in the engine's image or with NVIDIA's cuda-compat package installed",
            is_fatal=True,
        )
    if software.lacks_compiler or software.lacks_python_header:
        lack = "a C compiler (gcc, clang or $CC)" if software.lacks_compiler else "Python.h"
        yield Finding(
            f"vLLM's Triton kernels need {lack}, and there is none. "
            f"On Debian or Ubuntu, run: apt-get install gcc python{software.python}-dev",
            # What Triton has compiled before may be all that it needs.
            is_fatal=not software.has_compiled_before,
        )


def check_memory(
    placements: Sequence[Placement], flags: Sequence[ExtraFlags], weights_bytes: int
) -> Iterator[Finding]:
    for placement, own in zip(placements, flags, strict=True):
        usable_bytes = usable_gpu_bytes(placement, own)
        if usable_bytes is None or own.spans_machines:
            continue
        gpu = min(placement.gpus, key=lambda gpu: gpu.free_bytes or 0)
        free_bytes, total_bytes = gpu.free_bytes or 0, gpu.total_bytes or 0
        sharers = sum(placement.shares_a_gpu_with(other) for other in placements)
        # With a size for its cache, vLLM takes what it needs and not a share.
        cache_bytes = own.number("--kv-cache-memory-bytes") or 0
        gets_bytes = min(free_bytes if cache_bytes else usable_bytes, free_bytes // sharers)
        is_busy = free_bytes < _USUAL_GPU_SHARE * total_bytes
        free = f"GPU {gpu.selector} has {as_gib(free_bytes)} of its {as_gib(total_bytes)} GiB free"
        if weights_bytes / own.workers_per_rank + cache_bytes > gets_bytes:
            remedies = {
                "stop what else uses it (see nvidia-smi)": is_busy,
                "run fewer --replicas": sharers > 1,
                "raise --gpu-memory-utilization": gets_bytes < free_bytes // sharers and sharers == 1,
                "lower --kv-cache-memory-bytes": bool(cache_bytes),
                "use more GPUs with --tensor-parallel-size": True,
            }
            # The ranks of a mixture of experts divide its experts among them.
            least_bytes = _SURELY_LOADED_SHARE * weights_bytes / own.gpus_per_replica
            if any(own.value(flag) is not None for flag in _LOADING_LESS):
                least_bytes = 0
            yield Finding(
                f"{free}, of which a replica gets {as_gib(gets_bytes)}, and the weights take about "
                f"{as_gib(weights_bytes / own.workers_per_rank)} GiB there"
                f"{f' and the cache {as_gib(cache_bytes)}' if cache_bytes else ''}. You can "
                f"{', '.join(text for text, applies in remedies.items() if applies)}, "
                "or serve a smaller or quantized model",
                is_fatal=least_bytes + cache_bytes > gets_bytes,
            )
        elif (
            free_bytes < sharers * (own.number("--gpu-memory-utilization") or _USUAL_GPU_SHARE) * total_bytes
        ):
            share = int(100 * free_bytes / sharers / total_bytes - 1) / 100
            yield Finding(
                f"{free}. If vLLM refuses to start for that, pass --gpu-memory-utilization {share}", False
            )
