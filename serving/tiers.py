"""Which KV tiers each replica gets below its GPU, and what the operator is told of them."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from serving import ram_tier
from serving.engines import Engine
from serving.errors import ServingError
from serving.flags import ExtraFlags
from serving.footprint import cache_bytes, footprint
from serving.host_memory import GIB, read_host_memory
from serving.leases import Lease, reservations
from serving.placement import Placement
from serving.ram_tier import Room, as_gib
from serving.vllm_flags import Offered

SIZE_FLAG = "--kv-offloading-size"
CONNECTOR_FLAG = "--kv-transfer-config"

# The shared folder is read through the RAM tier, so it needs one even where the GPU's cache is larger.
_LEAST_STAGING_BYTES = GIB
_UNKNOWN_CACHE_BYTES = 16 * GIB

POOLING_OBSTACLE = "a pooling model keeps no conversations"

_OR_SET = f"or set {SIZE_FLAG} GIB"


@dataclass(frozen=True)
class RamTier:
    gib: str | None  # For each data-parallel rank.
    summary: str  # Completes "Replica 1 has ...".
    is_default: bool = False
    is_managed: bool = False  # Whether the connector's settings are Warmline's to give.


def asked_gib(flags: ExtraFlags) -> float | None:
    """None leaves the size to Warmline."""
    value = flags.value(SIZE_FLAG)
    if value in (None, "auto"):
        return None
    if value == "None":
        return 0
    if not (value.isascii() and value.replace(".", "", 1).isdecimal()):
        raise ServingError(f"{SIZE_FLAG} must be a number of GiB, 0 for no tier, or auto, not {value!r}")
    return float(value)


def obstacle(engine: Engine, offered: Offered, flags: ExtraFlags) -> str | None:
    """Why Warmline sets up no tier for such an engine."""
    if not engine.is_vllm:
        return "only vLLM has KV tiers"
    if SIZE_FLAG not in offered or CONNECTOR_FLAG not in offered:
        return f"this vLLM lacks {SIZE_FLAG}; upgrade it"
    if asked_gib(flags) == 0:
        return f"{SIZE_FLAG} is 0"
    if not flags.is_on("--enable-prefix-caching"):
        return "prefix caching is off"
    for flag in (CONNECTOR_FLAG, "--kv-offloading-backend"):
        if flags.value(flag) not in (None, "native"):
            return f"your {flag} decides its tiers"
    if flags.spans_machines:
        return f"it spans machines, where a RAM tier needs {SIZE_FLAG} GIB on each and vLLM shares no folder"
    return None


def left_alone(flags: ExtraFlags, reason: str) -> RamTier:
    if gib := asked_gib(flags):
        return RamTier(flags.value(SIZE_FLAG), f"a RAM tier of {gib:g} GiB, as asked")
    return RamTier(None, f"no RAM tier from Warmline: {reason}")


def size_ram_tiers(
    placements: Sequence[Placement],
    flags: Sequence[ExtraFlags],
    weights_bytes: int,
    has_kv_dir: bool,
    lease: Lease | None,
    beside_bytes: int = 0,
) -> list[RamTier]:
    """One for each placement and its flags. What they will take is reserved on `lease`.

    `beside_bytes` is for other engines that start with them.
    """
    engines = footprint(placements, flags[0], weights_bytes)
    engines = replace(engines, own_bytes=engines.own_bytes + beside_bytes)
    caches = [cache_bytes(*pair, weights_bytes) for pair in zip(placements, flags, strict=True)]
    with reservations() as reserved_bytes:
        room = ram_tier.room_for_tiers(read_host_memory(os.environ), engines, reserved_bytes)
        tiers = choose_tiers(asked_gib(flags[0]), caches, flags[0].ranks, room)
        if has_kv_dir:
            # Starting without the tier would be starting without the folder, which was asked for.
            tiers = [replace(tier, is_default=False) for tier in tiers]
            if not tiers[0].gib:
                tiers = staging_tiers(caches, flags[0].ranks, room)
        if lease and (total_gib := flags[0].ranks * sum(float(tier.gib or 0) for tier in tiers)):
            lease.reserve(int(total_gib * GIB) + engines.own_bytes)
    return tiers


def choose_tiers(gib: float | None, caches: Sequence[int | None], ranks: int, room: Room) -> list[RamTier]:
    """`caches` has the bytes of each replica's GPU cache, for one rank."""
    each_rank = f" for each of its {ranks} ranks" if ranks > 1 else ""
    spare = f"{as_gib(room.size_bytes)} GiB is spare {room.source}"
    if gib:
        summary = f"a RAM tier of {gib:g} GiB{each_rank}, as asked"
        if gib * GIB * ranks * len(caches) > room.size_bytes:
            summary += f", though only {spare}"
        return [RamTier(str(gib), summary, is_managed=True)] * len(caches)
    known = [size for size in caches if size]
    if len(known) < len(caches):
        reason = f"the size of its GPU's cache cannot be estimated. Set --kv-cache-memory-bytes, {_OR_SET}"
        return [RamTier(None, f"no RAM tier: {reason}")] * len(caches)
    if room.size_bytes < (least_bytes := ram_tier.least_bytes(known, ranks)):
        reason = (
            f"one that is larger than the GPU's cache takes {as_gib(least_bytes)} GiB"
            f"{' for all replicas' if len(caches) > 1 else ''}, and {spare}. {room.remedy}, {_OR_SET}"
        )
        return [RamTier(None, f"no RAM tier: {reason}")] * len(caches)
    return [
        RamTier(
            as_gib(size),
            f"a RAM tier of {as_gib(size)} GiB{each_rank}, for a GPU cache of about {as_gib(cache)} GiB",
            is_default=True,
            is_managed=True,
        )
        for size, cache in zip(ram_tier.tier_bytes(known, ranks, room.size_bytes), known, strict=True)
    ]


def staging_tiers(caches: Sequence[int | None], ranks: int, room: Room) -> list[RamTier]:
    spare = f"{as_gib(room.size_bytes)} GiB is spare {room.source}. {room.remedy}, {_OR_SET}"
    wanted = [size or _UNKNOWN_CACHE_BYTES for size in caches]
    sizes = list(map(min, wanted, ram_tier.tier_bytes(wanted, ranks, room.size_bytes)))
    if any(size < min(most, _LEAST_STAGING_BYTES) for size, most in zip(sizes, wanted, strict=True)):
        raise ServingError(f"--kv-dir is read through a RAM tier of at least 1 GiB, and {spare}")
    return [
        RamTier(
            as_gib(size),
            f"a RAM tier of {as_gib(size)} GiB, only to read the shared folder through. "
            f"A prompt whose cache is larger may be prefilled again. For a larger tier: {spare}",
            is_managed=True,
        )
        for size in sizes
    ]


def connector_flags(engine_id: str, folder: Path | None = None) -> list[str]:
    """vLLM names the tier's files in /dev/shm after `engine_id`, and fills in the size from SIZE_FLAG."""
    config: dict[str, object] = {
        "kv_connector": "OffloadingConnector",
        "kv_role": "kv_both",
        "engine_id": engine_id,
        # By default a block that cannot be loaded fails the call.
        "kv_load_failure_policy": "recompute",
    }
    if folder:
        config["kv_connector_extra_config"] = {
            "spec_name": "TieringOffloadingSpec",
            "secondary_tiers": [{"type": "fs", "root_dir": str(folder)}],
        }
    return [CONNECTOR_FLAG, json.dumps(config)]
