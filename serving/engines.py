"""Which engine serves: vLLM, or the CPU engine."""

import importlib.metadata
import importlib.util
import os
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from serving.errors import ServingError
from serving.hardware import Gpu

GPU_MODEL = "Qwen/Qwen3-4B-Instruct-2507"
CPU_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Engine:
    command: tuple[str, ...]  # The model and flags follow.
    is_vllm: bool
    gpus: tuple[Gpu, ...] = ()
    fingerprint: str = ""  # Changes when the installation does.
    caveat: str = ""

    @property
    def name(self) -> str:
        return "vLLM" if self.is_vllm else "the CPU engine"

    @property
    def default_model(self) -> str:
        return GPU_MODEL if self.gpus else CPU_MODEL


def choose_engine(gpus: list[Gpu]) -> Engine:
    if named := os.environ.get("WARMLINE_VLLM"):
        executable = shutil.which(Path(named).expanduser())
        if not executable:
            raise ServingError(f"WARMLINE_VLLM names {named}, which is not an executable file")
        path = Path(executable).absolute()
        return Engine((str(path), "serve"), True, tuple(gpus), str(path.stat().st_mtime_ns))
    if gpus and _installed("vllm"):
        command = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
        return Engine(command, True, tuple(gpus), _vllm_version())
    if _installed("torch") and _installed("transformers"):
        caveat = "The CPU engine is for trying and testing, not for traffic."
        if gpus:
            caveat = "This machine has a GPU but vLLM is not installed. To use it, install the `gpu` extra."
        return Engine((sys.executable, "-m", "serving.cpu"), False, caveat=caveat)
    missing = (
        "vLLM is not installed" if gpus else "there is no NVIDIA GPU and the CPU engine is not installed"
    )
    extra = "gpu" if gpus else "cpu"
    raise ServingError(f"{missing}. Install warmline[{extra}], or in a clone run: uv sync --extra {extra}")


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _vllm_version() -> str:
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:  # A source tree on the path.
        return ""
