"""How each router is started. All listen on loopback only."""

import json
import sys
from pathlib import Path

from tests.fakes.background import free_port

SESSION_HEADER = "x-session-id"


def warmline(port, urls, data_dir):
    replicas = [word for url in urls for word in ("--replica", url)]
    command = Path(sys.executable).with_name("warmline")
    return [command, "gateway", "--port", port, "--data-dir", data_dir, *replicas]


def _peer_options(port, urls):
    own = ["--host", "127.0.0.1", "--port", port]
    return [*own, "--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), "--worker-urls", *urls]


def smg(path, port, urls):
    options = ["--backend", "vllm", "--disable-tokenizer-autoload", "--policy", "cache_aware"]
    return [path, "launch", *options, "--log-level", "warn", *_peer_options(port, urls)]


def session_hashing(path, port, urls):
    return [path, "--policy", "consistent_hash", "--log-level", "warning", *_peer_options(port, urls)]


def program_scheduling(path, port, urls, settings):
    options = ["--enable-program-scheduling", "--program-scheduling-config-json", json.dumps(settings)]
    return [*session_hashing(path, port, urls), *options]


def program_settings(profile, speed):
    """The engines' true capacity and costs, and vllm-router's timers at the run's speed."""
    return {
        "program_scheduling_enable_key": "auto",
        "token_capacity_per_dp_rank": profile.kv_tokens,
        "max_segment_rounds": 40,
        "cross_rank_headroom_ratio": 1.0,
        "binding_strategy": "program_round_robin",
        "global_queue": True,
        "stats_window_size": 20,
        "metrics_interval_seconds": 1 / speed,
        "prefill_cost_model": {
            "intercept_seconds": profile.step_s / speed,
            "linear_seconds_per_1k_tokens": profile.token_s * 1e3 / speed,
            "quadratic_seconds_per_1k_tokens_squared": profile.attention_s * 1e6 / 2 / speed,
            "decode_throughput_alpha": 0.15,
        },
        "decode_throughput_model": {
            "fixed_step_seconds": profile.step_s / speed,
            "batch_step_seconds_per_request": profile.token_s / speed,
            "context_step_seconds_per_token": profile.context_s / speed,
        },
    }
