"""The tiers of a replica's KV cache, and what it costs to reload tokens from those behind the GPU's."""

from typing import NamedTuple

# Until the engine has timed a reload, as shares of a prefill.
_GUESSED_RAM_SHARE, _GUESSED_DISK_SHARE = 0.1, 0.5


class Tiers(NamedTuple):
    """Of a replica that offloads. A size is None while it is not known."""

    gpu_tokens: int | None
    ram_tokens: int | None = None
    has_disk: bool = False
    # For each token, all the way to the GPU. None until the engine has done it.
    ram_load_s: float | None = None
    disk_load_s: float | None = None
    # vLLM describes its tiers only from its first call on.
    is_unused: bool = False

    def load_s(self, prefill_s: float) -> tuple[float, float]:
        """From RAM and from disk, for a token whose prefill takes `prefill_s`."""
        return (
            _GUESSED_RAM_SHARE * prefill_s if self.ram_load_s is None else self.ram_load_s,
            _GUESSED_DISK_SHARE * prefill_s if self.disk_load_s is None else self.disk_load_s,
        )


class Reload(NamedTuple):
    ram_tokens: int = 0
    disk_tokens: int = 0
    seconds: float = 0.0


class Reach(NamedTuple):
    """How far into a prompt each tier is thought to reach, if the engine has that much of it at all."""

    prompt_tokens: int = 0
    gpu_tokens: int = 0
    ram_tokens: int = 0
    disk_tokens: int = 0
    ram_load_s: float = 0.0
    disk_load_s: float = 0.0

    def reload(self, input_tokens: int, cached_tokens: int) -> Reload:
        """An engine says how much of a prompt was cached, and not where. Counts are in its own tokens."""
        if self.disk_tokens <= self.gpu_tokens:
            return Reload()
        gpu, ram, disk = (
            min(cached_tokens, tokens * input_tokens // self.prompt_tokens)
            for tokens in (self.gpu_tokens, self.ram_tokens, self.disk_tokens)
        )
        return Reload(ram - gpu, disk - ram, (ram - gpu) * self.ram_load_s + (disk - ram) * self.disk_load_s)


NO_REACH = Reach()
