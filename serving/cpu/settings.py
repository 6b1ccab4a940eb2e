"""The engine's flags, under vLLM's names, and the sizes that follow from them."""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil

DEFAULT_CONTEXT_CEILING_TOKENS = 8192
DEFAULT_CACHE_CONTEXTS = 4
MIN_BLOCK_TOKENS = 16


class SettingsError(Exception):
    """The engine cannot start as it was asked to."""


@dataclass(frozen=True)
class Settings:
    model: str
    host: str = "127.0.0.1"
    port: int = 8000
    max_model_len: int | None = None
    served_model_name: str | None = None
    block_size: int = 32
    enable_prefix_caching: bool = True
    kv_cache_memory_bytes: int | None = None
    runner: str = "generate"
    dtype: str = "auto"
    shutdown_timeout: float = 0

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    def context_tokens(self, model_limit_tokens: int) -> int:
        if self.max_model_len is None:
            return min(model_limit_tokens, DEFAULT_CONTEXT_CEILING_TOKENS)
        if self.max_model_len > model_limit_tokens:
            raise SettingsError(
                f"--max-model-len {self.max_model_len} is more than the model's {model_limit_tokens} tokens"
            )
        return self.max_model_len

    def cache_blocks(self, context_tokens: int, token_bytes: int, machine_bytes: int) -> int:
        block_bytes = token_bytes * self.block_size
        context_blocks = ceil(context_tokens / self.block_size)
        if self.kv_cache_memory_bytes is None:
            affordable_blocks = machine_bytes // 4 // block_bytes
            return max(context_blocks, min(DEFAULT_CACHE_CONTEXTS * context_blocks, affordable_blocks))
        if self.kv_cache_memory_bytes < context_blocks * block_bytes:
            raise SettingsError(
                f"a context of {context_tokens} tokens needs {context_blocks * block_bytes} bytes of cache: "
                "raise --kv-cache-memory-bytes or lower --max-model-len"
            )
        return self.kv_cache_memory_bytes // block_bytes


def _within(low: int, high: int = sys.maxsize, convert: type[float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= (value := convert(text)) <= high:
            raise argparse.ArgumentTypeError(
                f"must be at most {high}" if value > high else f"must be at least {low}"
            )
        return value

    return number


def parse_settings(arguments: list[str]) -> Settings:
    parser = argparse.ArgumentParser(
        prog="python -m serving.cpu",
        description="Warmline's CPU engine, for trying and testing. OMP_NUM_THREADS sets its threads.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    flag = parser.add_argument
    flag("model", help="a Hugging Face name or a folder")
    flag("--host", help=f"default: {Settings.host}")
    flag("--port", type=_within(1, 65535), help=f"default: {Settings.port}")
    flag(
        "--max-model-len",
        type=_within(2),
        help=f"context in tokens; default: the model's, up to {DEFAULT_CONTEXT_CEILING_TOKENS}",
    )
    flag("--served-model-name", help="the name that clients use; default: the model's")
    flag("--block-size", type=_within(MIN_BLOCK_TOKENS), help=f"in tokens; default: {Settings.block_size}")
    flag("--enable-prefix-caching", action=argparse.BooleanOptionalAction, help="default: on")
    flag(
        "--kv-cache-memory-bytes",
        type=_within(1),
        help=f"default: {DEFAULT_CACHE_CONTEXTS} full contexts, within a quarter of the machine's memory",
    )
    flag("--runner", choices=["generate", "pooling"], help="pooling for an embedder, reranker or classifier")
    flag("--dtype", choices=["auto", "float32", "bfloat16"], help="default: auto, which is float32")
    flag("--shutdown-timeout", type=_within(0, convert=float), help="seconds for calls to end after a signal")
    return Settings(**vars(parser.parse_args(arguments)))
