"""Finding out which weights a replica will load, so that it shares a folder only with their like."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from serving import kv_key
from serving.digests import Stamp, digest, stamps
from serving.engines import Engine
from serving.errors import ServingError
from serving.flags import ExtraFlags
from serving.hardware import cpu_name
from serving.kv_dir import KvDir
from serving.placement import Placement
from serving.progress import Progress
from serving.vllm_help import vllm_version

Stamps = Mapping[Path, tuple[Stamp, ...]]


@dataclass(frozen=True)
class SharedTier:
    kv_dir: KvDir
    sources: tuple[str, ...]
    # The files as they were when the sources were read from them.
    weights: Stamps
    adapters: Stamps

    def folder(self, placement: Placement, flags: ExtraFlags, environment: Mapping[str, str]) -> Path:
        hardware = (
            " ".join(gpu.architecture for gpu in placement.gpus[: flags.workers_per_rank]) or cpu_name()
        )
        return self.kv_dir.root / kv_key.kv_key(self.sources, hardware, flags, environment)

    def changed(self, is_loaded: bool) -> Path | None:
        """What is no longer as it was read. vLLM loads the weights once, and an adapter at any time."""
        for path, known in {**self.adapters, **({} if is_loaded else self.weights)}.items():
            try:
                if stamps(path) != known:
                    return path
            except OSError:
                return path
        return None


def pinned(model: str, flags: ExtraFlags) -> ExtraFlags:
    """The flags with a commit as the revision, since a branch could move before vLLM downloads it."""
    from huggingface_hub import resolve_revision

    if Path(model).exists():
        return flags
    revision = flags.value("--revision")
    try:
        commit = resolve_revision(model, revision=revision, token=flags.value("--hf-token") or None).resolved
    # The hub's client raises its own errors, its HTTP library's, OSError and ValueError.
    except Exception as error:
        raise ServingError(
            f"--kv-dir is keyed by the weights, and {model} is no folder and has no known commit: {error}"
        ) from error
    # vLLM would look for that commit in the tokenizer's repository too.
    if flags.value("--tokenizer") and flags.value("--tokenizer-revision") is None:
        flags = flags.replacing("--tokenizer-revision", revision or "main")
    return flags.replacing("--revision", commit)


def identify(kv_dir: KvDir, engine: Engine, model: str, flags: ExtraFlags, progress: Progress) -> SharedTier:
    """`flags` must be pinned."""
    kv_key.check_weights_are_seen(flags, os.environ)
    kv_key.check_hashes_repeat(flags, os.environ)
    kv_dir.make_private()
    # vLLM's own files go by the model's name, so two spellings of it share nothing.
    sources = [vllm_version(engine, progress), model]
    folders = [config] if (config := flags.value("--hf-config-path")) else []
    if Path(model).exists():
        folders.append(model)
    else:
        sources.append(str(flags.value("--revision")))
    weights = {Path(name): _stamps(name, kv_dir) for name in folders}
    adapters = {Path(name): _stamps(name, kv_dir) for name in kv_key.adapter_paths(flags)}
    for path, files in (weights | adapters).items():
        with progress.step(f"Identifying the weights in {path}"):
            sources.append(digest(path, files, kv_dir.root / "digests"))
    return SharedTier(kv_dir, tuple(sources), weights, adapters)


def _stamps(name: str, kv_dir: KvDir) -> tuple[Stamp, ...]:
    if not Path(name).exists():
        raise ServingError(f"--kv-dir is keyed by the weights, so {name} must be a folder. Download it first")
    if kv_dir.root.resolve().is_relative_to(Path(name).resolve()):
        raise ServingError(f"--kv-dir cannot be inside {name}")
    return stamps(Path(name))
