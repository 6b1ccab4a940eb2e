"""The name of a replica's part of the shared folder. No I/O.

vLLM names its files after the model's name and the prompt's tokens. Two replicas may share them only if they
would compute the same values, so all else that could change a value goes into this key. A flag or a variable
that is not known here counts, since a needless miss is better than a wrong answer.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence

from serving.errors import ServingError
from serving.flags import ExtraFlags

# Both are without `enable-`, as `Given.setting` has them.
_NEUTRAL_FLAG = re.compile(
    r"""host|port|uds|api-key|hf-token|config|root-path|ssl-.*|served-model-name|shutdown-timeout
    |api-server-count|download-dir|revision|tokenizer-revision|allowed-.*|(.*-)?log(-.*)?|otlp-.*|.*-metrics
    |prompt-tokens-details|(override-)?generation-config|auto-tool-choice|tool-call-parser|reasoning-.*
    |(default-)?chat-template.*|trust-request-chat-template|gpu-memory-utilization|kv-cache-memory(-bytes)?
    |num-gpu-blocks-override|kv-offloading-size|kv-events-config|max-num-.*|scheduling-policy
    |data-parallel-size""",
    re.VERBOSE,
)
_NEUTRAL_VARIABLE = re.compile(
    r"""VLLM_(API_KEY|HOST_IP|PORT.*|.*SERVICE_(HOST|PORT).*|.*LOG(GING)?_.*|.*_(ROOT|DIR)|.*TIMEOUT.*|RPC_.*
    |.*USAGE.*|DO_NOT_TRACK|MEDIA_.*|SYSTEM_START_DATE|CPU_(OMP_.*|KVCACHE_SPACE)|.*MULTIPROC.*|.*CUDA_COMPAT.*)""",
    re.VERBOSE,
)

# With any of these, vLLM can load weights that the launcher has not seen.
_UNSEEN_FLAGS = ("--model", "--model-weights", "--weight-transfer-config")
_UNSEEN_VARIABLES = (
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    "VLLM_MODEL_REDIRECT_PATH",
    "VLLM_USE_MODELSCOPE",
)
_FILE_FORMATS = (
    *("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "pt", "mistral", "gguf"),
    *("bitsandbytes", "sharded_state", "runai_streamer", "runai_streamer_sharded", "dummy"),
)


def kv_key(sources: Sequence[str], hardware: str, flags: ExtraFlags, environment: Mapping[str, str]) -> str:
    """`sources` has vLLM's version and the weights' digests. Kernels lay a block out to suit the hardware."""
    settings = [
        (given.setting, given.is_off, given.values)
        for given in sorted(flags.given, key=lambda given: given.setting)
        if not _NEUTRAL_FLAG.fullmatch(given.setting.partition(".")[0])
    ]
    variables = sorted(
        (name, value)
        for name, value in environment.items()
        if name.startswith("VLLM_") and not _NEUTRAL_VARIABLE.fullmatch(name)
    )
    return hashlib.sha256(json.dumps([sources, hardware, settings, variables]).encode()).hexdigest()[:32]


def check_weights_are_seen(flags: ExtraFlags, environment: Mapping[str, str]) -> None:
    causes = [flag for flag in _UNSEEN_FLAGS if flags.value(flag) is not None]
    causes += [
        name for name in _UNSEEN_VARIABLES if environment.get(name, "").lower() not in ("", "0", "false")
    ]
    if (load_format := flags.value("--load-format") or "auto").lower() not in _FILE_FORMATS:
        causes.append(f"--load-format {load_format}")
    if causes:
        raise ServingError(
            f"--kv-dir cannot be used with {causes[0]}: the folder is keyed by the weights, "
            "and vLLM could then load others"
        )


def check_hashes_repeat(flags: ExtraFlags, environment: Mapping[str, str]) -> None:
    algorithm = flags.value("--prefix-caching-hash-algo") or ""
    if algorithm.startswith("xxhash") and not environment.get("PYTHONHASHSEED", "").isdecimal():
        raise ServingError(
            f"--kv-dir cannot be used with --prefix-caching-hash-algo {algorithm}, which vLLM seeds anew at "
            "each start. Leave it out, or give every replica the same PYTHONHASHSEED"
        )


def adapter_paths(flags: ExtraFlags) -> list[str]:
    """`NAME=PATH` or JSON for --lora-modules, and JSON or its keys for --default-mm-loras."""
    paths = []
    for given in flags.given:
        for value in given.values:
            try:
                if given.sets("--lora-modules"):
                    paths.append(json.loads(value)["path"] if value[0] == "{" else value.split("=")[1])
                elif given.sets("--default-mm-loras"):
                    paths += [value] if "." in given.setting else json.loads(value).values()
            except (ValueError, LookupError, AttributeError):
                raise ServingError(f"--{given.setting}: {value!r} names no adapter") from None
    return [str(path) for path in paths]
