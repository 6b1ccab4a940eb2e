"""Whether a replica can keep more conversations than its GPU's cache holds."""

from gateway.schedule.tiers import Tiers
from serving.doctor.findings import Finding

_FIX = "Give vLLM --kv-offloading-size GIB. Warmline's launcher does if memory is spare, or says why not."


def judge_tiers(tiers: Tiers | None) -> Finding:
    if tiers is None:
        message = "It reports no RAM tier, so a conversation that leaves the GPU's cache is prefilled again."
        return Finding("tiers", "warning", message, _FIX)
    disk = ", and a disk tier" if tiers.has_disk else ""
    if not (tiers.ram_tokens and tiers.gpu_tokens):
        return Finding("tiers", "ok", f"It has a RAM tier of a size that it does not give{disk}.")
    message = (
        f"It has a RAM tier of {tiers.ram_tokens:,} tokens beside {tiers.gpu_tokens:,} on the GPU{disk}."
    )
    if tiers.ram_tokens > tiers.gpu_tokens or tiers.has_disk:
        return Finding("tiers", "ok", message)
    fix = "Raise --kv-offloading-size above the GPU's cache, or set it to 0 to free the memory."
    return Finding("tiers", "warning", f"{message} It only holds a copy of what the GPU has.", fix)
