"""The flags and environment that Warmline gives vLLM."""

import re

from serving.families import FALLBACK_TOOL_PARSER, Parsers
from serving.flags import Flags

DRAIN_S = 30

# To vLLM an empty list allows every domain. It lowercases a URL's host before looking, so this matches none.
# `data:` URLs skip the list.
NO_MEDIA_DOMAIN = "NONE.invalid"

ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    # A redirect would lead from an allowed domain to any other.
    "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
}

_ON_CPU: Flags = {
    # Few CPUs have fast half-precision arithmetic, and compiling for one takes minutes.
    "--dtype": "float32",
    "--enforce-eager": None,
    "--block-size": "32",
    "--max-num-seqs": "8",
    "--kv-cache-memory-bytes": str(2**30),
    # Here it is the share of RAM that must be free at start, and the default is nearly all of it.
    "--gpu-memory-utilization": "0.1",
}

# Each flag of an installed vLLM, with its entry in the help.
Offered = dict[str, str]


def parse_help(text: str) -> Offered:
    offered = {}
    for entry in re.split(r"^(?=  --?[A-Za-z])", text, flags=re.MULTILINE)[1:]:
        # The description follows on the next line, or on this one after a gap.
        spellings = re.split(r"\n|  ", entry.strip())[0]
        for flag in re.findall(r"(?:^|, )(--[\w-]+)", spellings):
            offered[flag] = entry
    return offered


def vllm_flags(
    offered: Offered, parsers: Parsers | None, on_gpu: bool, memory_fraction: float | None
) -> Flags:
    """`parsers` is None for a pooling model. vLLM knows which of those can have a prefix cache."""
    flags: Flags = {
        "--shutdown-timeout": str(DRAIN_S),
        "--allowed-media-domains": NO_MEDIA_DOMAIN,
        "--disable-access-log-for-endpoints": "/health,/metrics,/v1/models,/tokenize",
    }
    # Without it vLLM refuses to start when the model's whole context does not fit in the cache.
    if "'auto'" in offered.get("--max-model-len", ""):
        flags["--max-model-len"] = "auto"
    if parsers:
        flags |= _generation_flags(offered, parsers)
    if not on_gpu:
        flags |= _ON_CPU
    if memory_fraction is not None:
        flags["--gpu-memory-utilization"] = str(memory_fraction)
    return {flag: value for flag, value in flags.items() if flag in offered}


def _generation_flags(offered: Offered, parsers: Parsers) -> Flags:
    flags: Flags = {
        "--enable-prefix-caching": None,
        "--enable-prompt-tokens-details": None,
        # By default a sliding-window or Mamba model can resume only where a prompt ended, and after a closing
        # note or an edit that place is gone. Other models refuse a number here, and ignore this value.
        "--prefix-cache-retention-interval": "None",
    }
    for name in filter(None, (FALLBACK_TOOL_PARSER, parsers.tool)):
        if takes(offered, "--tool-call-parser", name):
            flags |= {"--enable-auto-tool-choice": None, "--tool-call-parser": name}
    if parsers.reasoning:
        flags["--reasoning-parser"] = parsers.reasoning
    return flags | {flag: value for flag, value in parsers.flags.items() if takes(offered, flag, value)}


def takes(offered: Offered, flag: str, value: str) -> bool:
    """False if the help lists the flag's values, and this is not among them."""
    listed = re.match(rf"\s*{flag} [{{\[](.*?)[}}\]]", offered.get(flag, ""))
    return not listed or value in re.findall(r"[\w.-]+", listed[1])
