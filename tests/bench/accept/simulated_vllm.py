"""Stands in for the `vllm` executable: the simulator's engine in real time, with the cache of its flags.

SIMULATED_VLLM holds a `Card` as JSON. The start and end of each step go to its `steps_file`, for NVML.
"""

import json
import os
import sys
import time
from pathlib import Path

import msgspec
from aiohttp import web

from bench.simulate.engine import Engine
from bench.simulate.profile import Profile
from tests.fakes.engine import FakeEngine
from tests.serving.fake_vllm import note, parser
from tests.support.timed_engine import Pacer, TimedEngine


class Card(msgspec.Struct):
    profile: Profile
    token_bytes: int
    steps_file: str
    # By the number of an engine's start, from 1: "crash" at once, "tier" if it has one, or "die" or "hang"
    # at the first call with a clock.
    faults: dict[int, str] = msgspec.field(default_factory=dict)


class WatchedEngine(Engine):
    def __init__(self, profile, steps_file):
        super().__init__(profile)
        self.reloaded_tokens, self._steps_file, self._end_s = 0, steps_file, 0.0

    def step(self):
        step, start_s = super().step(), max(self._end_s, time.monotonic())
        self._end_s = start_s + step.duration_s
        with Path(self._steps_file).open("a") as steps:
            print(start_s, self._end_s, file=steps)
        return step

    def _next_start(self):
        if found := super()._next_start():
            self.reloaded_tokens += (found[1] - found[0]) * self.profile.block_tokens
        return found


class SimulatedVllm(TimedEngine):
    def __init__(self, profile, steps_file, fault):
        # Endless, as under `ignore_eos`.
        super().__init__(profile, generate=lambda _: [1000] * 4096)
        self.engine, self.ram_tokens, self._fault = (
            WatchedEngine(profile, steps_file),
            profile.cpu_tokens,
            fault,
        )
        self._pacer = Pacer(self.engine)
        self.metrics.running.set_function(lambda: self.engine.running_calls)

    async def _metrics(self, request):
        page = (await FakeEngine._metrics(self, request)).text
        reloaded = 'vllm:prompt_tokens_by_source_total{source="external_kv_transfer"}'
        return web.Response(text=f"{page}{reloaded} {self.engine.reloaded_tokens}\n")

    async def _answer(self, request, call):
        if "Current time" in call.body["messages"][0]["content"]:
            if self._fault == "die":
                print("torch.AcceleratorError: CUDA error: an illegal memory access", flush=True)
                os._exit(1)
            if self._fault == "hang":
                self._fault = None
                await self._stopping.wait()
        return await super()._answer(request, call)


def main(words):
    if words == ["--help=all"]:
        parser().print_help()
        return
    known = parser()
    known.add_argument("--load-format")
    options, card = known.parse_args(words), msgspec.json.decode(os.environ["SIMULATED_VLLM"], type=Card)
    note("start", words=words, gpus=os.environ.get("CUDA_VISIBLE_DEVICES"))
    journal = map(json.loads, Path(os.environ["FAKE_VLLM_JOURNAL"]).read_text().splitlines())
    fault = card.faults.get(sum(entry["event"] == "start" for entry in journal))
    if fault == "crash" or (fault == "tier" and options.kv_offloading_size):
        raise ValueError("No available memory for the cache blocks.")
    profile = msgspec.structs.replace(
        card.profile,
        kv_tokens=int(options.kv_cache_memory_bytes or 0) // card.token_bytes or card.profile.kv_tokens,
        cpu_tokens=int((options.kv_offloading_size or 0) * 2**30) // card.token_bytes,
    )
    engine = SimulatedVllm(profile, card.steps_file, fault)
    engine.port = options.port
    engine.start()
    time.sleep(3600)


if __name__ == "__main__":
    print("0.0.fake") if sys.argv[1:] == ["--version"] else main(sys.argv[2:])
