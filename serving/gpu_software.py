"""What vLLM finds on a GPU host: the driver, its own build of torch, and a compiler for Triton."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pynvml

from serving.engines import Engine
from serving.hardware import nvml

_LIMIT_S = 30
# Run by vLLM's Python. Importing torch would take seconds, so only its version file is read.
# The empty path is the working folder, and Python 3.10 has no flag that leaves it out.
_QUESTIONS = """
import sys
sys.path[:] = filter(None, sys.path)
import importlib.util, json, os, runpy, sysconfig
torch, scheme = importlib.util.find_spec("torch"), sysconfig.get_default_scheme()
print(json.dumps([
    torch and runpy.run_path(os.path.join(os.path.dirname(torch.origin), "version.py")).get("cuda"),
    bool(importlib.util.find_spec("triton")),
    sysconfig.get_paths("posix_prefix" if scheme == "posix_local" else scheme)["include"],
    sysconfig.get_python_version(),
]))
"""


@dataclass(frozen=True)
class GpuSoftware:
    """None is what could not be learned, as behind a wrapper script."""

    driver: str | None = None
    driver_cuda_major: int | None = None
    torch_cuda_major: int | None = None
    has_compatibility_mode: bool = False
    python: str | None = None
    lacks_compiler: bool | None = None
    lacks_python_header: bool | None = None
    has_compiled_before: bool = False


def read_gpu_software(engine: Engine) -> GpuSoftware:
    driver = driver_cuda_major = None
    with suppress(pynvml.NVMLError), nvml():
        driver = pynvml.nvmlSystemGetDriverVersion()
        driver_cuda_major = pynvml.nvmlSystemGetCudaDriverVersion() // 1000
    cuda, has_triton, include, python = _ask_python(engine) or (None, False, "", None)
    # Triton's own order.
    compiler = (
        shutil.which(os.environ["CC"]) if "CC" in os.environ else shutil.which("gcc") or shutil.which("clang")
    )
    triton_home = Path(os.environ.get("TRITON_HOME") or Path.home())
    triton_cache = Path(os.environ.get("TRITON_CACHE_DIR") or triton_home / ".triton" / "cache")
    return GpuSoftware(
        driver,
        driver_cuda_major,
        int(cuda.partition(".")[0]) if cuda else None,
        os.environ.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "").strip().lower() in ("1", "true")
        or "compat" in os.environ.get("LD_LIBRARY_PATH", ""),
        python,
        not compiler if has_triton else None,
        _lacks_python_header(compiler, include) if has_triton and compiler else None,
        any(triton_cache.glob("*/cuda_utils*.so")),
    )


def _ask_python(engine: Engine) -> tuple[str | None, bool, str, str] | None:
    with suppress(OSError, ValueError, IndexError, subprocess.SubprocessError):
        python = [sys.executable] if engine.command[0] == sys.executable else _interpreter(engine.command[0])
        if python:
            answer = subprocess.run([*python, "-c", _QUESTIONS], capture_output=True, timeout=_LIMIT_S)
            cuda, has_triton, include, version = json.loads(answer.stdout.splitlines()[-1])
            return cuda, has_triton, include, version
    return None


def _interpreter(script: str) -> list[str] | None:
    with Path(script).open("rb") as file:
        line = os.fsdecode(file.readline(4096))
    words = line.removeprefix("#!").split() if line.startswith("#!") else []
    return words if any(Path(word).name.startswith("python") for word in words) else None


def _lacks_python_header(compiler: str, include: str) -> bool | None:
    """The compiler is asked, since it may have other folders to look in."""
    with suppress(OSError, subprocess.SubprocessError):
        argv = [compiler, "-E", f"-I{include}", "-"]
        answer = subprocess.run(argv, input=b"#include <Python.h>\n", capture_output=True, timeout=_LIMIT_S)
        return answer.returncode != 0 and b"Python.h" in answer.stderr
    return None
