"""Stands in for the `vllm` executable: it has a help text, a worker process, and the fake engine's API."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

SWITCHES = [
    "--enable-prefix-caching",
    "--enable-prompt-tokens-details",
    "--enable-auto-tool-choice",
    "--enforce-eager",
]
OPTIONS = [
    "--host",
    "--shutdown-timeout",
    "--allowed-media-domains",
    "--disable-access-log-for-endpoints",
    "--reasoning-parser",
    "--gpu-memory-utilization",
    "--kv-cache-memory-bytes",
    "--dtype",
    "--block-size",
    "--max-num-seqs",
    "--prefix-cache-retention-interval",
    "--default-chat-template-kwargs",
]


def parser():
    parser = argparse.ArgumentParser("vllm serve")
    parser.add_argument("model")
    parser.add_argument("--port", type=int)
    parser.add_argument("--max-model-len", default="auto", help="A number, or 'auto' for what fits.")
    parser.add_argument("--tool-call-parser", metavar="{hermes,llama3_json,openai,qwen3_coder}")
    parser.add_argument("--fault", choices=["crash", "hang", "deaf", "tier", "drain"])
    # Only on request, so that other tests reserve none of the machine's memory.
    if os.environ.get("FAKE_VLLM_TIERS"):
        parser.add_argument("--lora-modules")
        parser.add_argument("--kv-offloading-size", type=float)
        parser.add_argument("--kv-transfer-config", type=json.loads)
    for flag in SWITCHES:
        parser.add_argument(flag, action=argparse.BooleanOptionalAction)
    for flag in OPTIONS:
        parser.add_argument(flag)
    return parser


def note(event, **details):
    with Path(os.environ["FAKE_VLLM_JOURNAL"]).open("a") as journal:
        print(json.dumps({"event": event, "pid": os.getpid(), **details}), file=journal)


def drain(*_):
    """It takes until the test says so."""
    note("draining")
    while not Path(os.environ["FAKE_VLLM_JOURNAL"]).with_name("drained").exists():
        time.sleep(0.02)
    os._exit(0)


def main(words):
    if words == ["--help=all"]:
        note("help")
        parser().print_help()
        return
    if "--structured-outputs-config" in words:
        raise KeyError("invalid reasoning parser: ? (chose from { deepseek_r1,qwen3,openai_gptoss })")
    options = parser().parse_args(words)
    if options.fault == "drain":
        signal.signal(signal.SIGTERM, drain)
    if config := getattr(options, "kv_transfer_config", None):
        # It stays, as the real one's does when that is killed.
        Path(f"/dev/shm/vllm_offload_{config['engine_id']}.mmap").touch()
    if options.fault == "deaf":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # In a session of its own, so that signalling a process group does not reach it.
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    note("start", words=words, gpus=os.environ.get("CUDA_VISIBLE_DEVICES"))
    print("fake vLLM on stdout", flush=True)
    if options.fault == "tier" and config:
        raise RuntimeError("Insufficient space in /dev/shm for CPU KV offload regions.")
    if options.fault == "crash" or Path(os.environ["FAKE_VLLM_JOURNAL"]).with_name("crash").exists():
        raise ValueError("No available memory for the cache blocks.")
    if options.fault != "hang":
        from tests.fakes.engine import FakeEngine

        context_tokens = 8192 if options.max_model_len == "auto" else int(options.max_model_len)
        engine = FakeEngine(context_tokens, caching=options.enable_prefix_caching)
        engine.port = options.port
        note("ready")
        engine.start()
    time.sleep(600)


if __name__ == "__main__":
    print("0.0.fake") if sys.argv[1:] == ["--version"] else main(sys.argv[2:])
