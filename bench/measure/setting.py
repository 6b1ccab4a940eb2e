"""What a report says of how it was made."""

import platform
from collections.abc import Iterable
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version

from msgspec.structs import replace

from bench.measure.options import Options
from bench.measure.probe import Served
from bench.measure.target import Target
from bench.report.model import Setting
from bench.workloads.sizes import Sizes
from bench.workloads.source import Source
from gateway.upstream.replicas.metrics import Figures


def new_setting(model: str, engine: str, hardware: str, sizes: Sizes) -> Setting:
    """What is known before any engine has answered."""
    return Setting(
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        model=model,
        engine=engine,
        versions={"warmline": version("warmline"), "python": platform.python_version()},
        hardware=hardware,
        context_tokens=0,
        sizes=asdict(sizes),
        seed=0,
    )


def setting_of(options: Options, target: Target, served: Served, source: Source) -> Setting:
    meter = target.instruments.meter
    return replace(
        new_setting(served.model, target.engine, target.hardware, source.sizes),
        replicas=target.replicas,
        gpus=target.gpus,
        device=meter.device if meter else None,
        context_tokens=source.context_tokens,
        seed=options.seed,
        gpu_hour_price=options.gpu_hour_price,
        turn_limit_s=options.turn_limit_s,
        interleaved=True,
    )


def caches_of(replicas: Iterable[Figures]) -> list[str]:
    """One for each kind of replica. Their sizes differ a little by chance, so the first stands for all."""
    kinds: dict[tuple[bool, bool], Figures] = {}
    for figures in replicas:
        if figures.gpu_tokens:
            kinds.setdefault((bool(figures.tiers), bool(figures.tiers and figures.tiers.has_disk)), figures)
    return [_cache(figures) for figures in kinds.values()]


def _cache(figures: Figures) -> str:
    cache = f"a cache of {figures.gpu_tokens:,} tokens"
    if not (tiers := figures.tiers):
        return f"{cache} and no RAM tier"
    ram = f"a RAM tier of {tiers.ram_tokens:,}" if tiers.ram_tokens else "a RAM tier"
    return f"{cache}, {ram} and a disk tier" if tiers.has_disk else f"{cache} and {ram}"


def notes_on(options: Options, target: Target, served: Served) -> list[str]:
    meter = target.instruments.meter
    notes = [*target.notes, *([meter.method] if meter else [])]
    if options.gpu_hour_price and target.on_cpu:
        notes.append("Cost is left out, as no GPU was used.")
    if target.replicas == 1 and not (options.arms or options.mixed_day):
        notes.append("With one replica round robin is sticky already, so it was not run.")
    if not served.is_vllm:
        notes.append(
            "A server refused `ignore_eos` or `cache_salt`, so none got them, and answers vary in length."
        )
    if options.mixed_day and options.is_remote:
        notes.append("No replica was replaced, since the bench stops no engine that it did not start.")
    if (options.mixed_day or "shuffled-tools" in options.faults) and not served.renders_tools:
        notes.append("This model's template leaves tools out of the prompt, so their order costs nothing.")
    return notes
