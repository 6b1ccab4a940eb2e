"""Fit a profile to real vLLM, then check the simulator against it on requests that the fit has not seen."""

import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import httpx
from msgspec.structs import replace

from bench.errors import BenchError
from bench.measure.client import CALL_LIMIT_S
from bench.simulate.fit import (
    Client,
    Result,
    Trial,
    fit,
    fitting_trials,
    predict,
    pressure_trial,
    sent_tokens,
)
from bench.simulate.profile import Profile
from bench.threads import thread_pool
from gateway.upstream.replicas.metrics import read_figures
from serving.flags import ExtraFlags, split_model
from serving.launch import Launch, plan_launches
from serving.meters import CpuMeter
from serving.ports import LOOPBACK, free_ports
from serving.process import Process
from serving.progress import Progress

_START_LIMIT_S = 1800
# vLLM does not report these, so they are always given.
_BATCH_FLAGS = {"--max-num-batched-tokens": "2048", "--max-num-seqs": "128"}


class Check(NamedTuple):
    profile: Profile
    calls: int
    measured: Result
    simulated: Result

    @property
    def points_off(self) -> float:
        return 100 * (self.simulated.cached_share - self.measured.cached_share)

    @property
    def share_off(self) -> float:
        return self.simulated.seconds / self.measured.seconds - 1

    def __str__(self) -> str:
        rows = [("Measured", self.measured), ("Simulated", self.simulated)]
        return "\n".join(
            [
                f"{f'{self.calls} calls':<10}{'Cached':>12}{'Seconds':>10}",
                *(f"{name:<10}{each.cached_share:>12.1%}{each.seconds:>10.1f}" for name, each in rows),
                f"{'Off by':<10}{self.points_off:>+5.1f} points{self.share_off:>+10.1%}",
            ]
        )


def check(arguments: Sequence[str], cpu_seconds: bool, seed: int, progress: Progress) -> Check:
    """`arguments` is the operator's `[MODEL] [ENGINE FLAGS]...`."""
    given = ExtraFlags(split_model(arguments)[1])
    added = [word for flag in _BATCH_FLAGS.items() if given.value(flag[0]) is None for word in flag]
    [launch] = plan_launches([*arguments, *added], progress)
    if not launch.engine.is_vllm:
        raise BenchError("the simulator models vLLM, and this machine would run another engine")
    rng, flags = random.Random(seed), ExtraFlags(launch.flags)
    with _engine(launch, progress) as (http, pid):
        card, figures = http.get("/v1/models").json()["data"][0], read_figures(http.get("/metrics").text)
        if not (figures.gpu_tokens and figures.block_tokens):
            raise BenchError("the engine's metrics do not give the size of its cache")
        shape = Profile(
            step_s=1,
            token_s=0,
            # vLLM keeps one block for itself.
            kv_tokens=figures.gpu_tokens - figures.block_tokens,
            block_tokens=figures.block_tokens,
            batch_tokens=flags.count("--max-num-batched-tokens"),
            batch_calls=flags.count("--max-num-seqs"),
            gpus=len(launch.placement.gpus),
            source=f"fitted to {launch.model} on vLLM, in {'CPU' if cpu_seconds else 'wall'} seconds",
        )
        longest_tokens = min(card["max_model_len"] - 64, shape.kv_tokens // 3)
        measure = partial(
            _measure, partial(_play, http, card["id"]), CpuMeter(lambda: [pid]) if cpu_seconds else None
        )
        trials, held_out = (
            fitting_trials(longest_tokens, rng),
            pressure_trial(shape.kv_tokens, longest_tokens, rng),
        )
        with progress.step("Timing prefill and decode"):
            # The first calls are slow.
            measure(fitting_trials(longest_tokens, rng)[-1])
            profile = fit(shape, trials, [measure(trial).seconds for trial in trials])
        with progress.step(f"Running {len(held_out)} agents that outgrow the cache"):
            measured = measure(held_out)
        if tiers := read_figures(http.get("/metrics").text).tiers:
            profile = replace(profile, cpu_tokens=tiers.ram_tokens or 0, load_s=tiers.ram_load_s or 0.0)
    return Check(
        profile, sum(len(each.prompts_tokens) for each in held_out), measured, predict(profile, held_out)
    )


def _measure(play: Callable[[Client], int], meter: CpuMeter | None, trial: Trial) -> Result:
    if meter:
        meter.start()
    started_s = time.monotonic()
    with thread_pool(len(trial)) as pool:
        cached_tokens = sum(pool.map(play, trial))
    busy_s = meter.stop().busy_s if meter else None
    return Result(busy_s or time.monotonic() - started_s, cached_tokens / sent_tokens(trial))


def _play(http: httpx.Client, model: str, client: Client) -> int:
    cached_tokens = 0
    for tokens in client.prompts_tokens:
        body = {"model": model, "prompt": client.text[:tokens], "max_tokens": client.output_tokens}
        response = http.post("/v1/completions", json=body | {"ignore_eos": True, "temperature": 0})
        usage = response.raise_for_status().json()["usage"]
        cached_tokens += (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    return cached_tokens


@contextmanager
def _engine(launch: Launch, progress: Progress) -> Iterator[tuple[httpx.Client, int]]:
    [port] = free_ports(1)
    limits = httpx.Limits(max_connections=None, keepalive_expiry=1)
    with (
        tempfile.TemporaryDirectory(prefix="warmline-fit-") as folder,
        Process(launch.argv(LOOPBACK, port), launch.environment, log := Path(folder, "log"), 10) as process,
        httpx.Client(
            base_url=f"http://{LOOPBACK}:{port}", trust_env=False, timeout=CALL_LIMIT_S, limits=limits
        ) as http,
    ):
        with progress.step("Starting vLLM"):
            deadline_s = time.monotonic() + _START_LIMIT_S
            while not _is_up(http):
                if process.exit_code is not None or time.monotonic() > deadline_s:
                    raise BenchError(f"vLLM did not start:\n{log.read_text(errors='replace')[-2000:]}")
                time.sleep(1)
        try:
            yield http, process.pid
        except httpx.HTTPError as error:
            raise BenchError(f"a call to vLLM failed: {error}") from error


def _is_up(http: httpx.Client) -> bool:
    with suppress(httpx.TransportError):
        return http.get("/health").is_success
    return False
