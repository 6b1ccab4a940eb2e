"""From the command's options to its report."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from bench.errors import BenchError
from bench.simulate.plan import Plan, need
from bench.simulate.profile import Profile, load_profile
from bench.simulate.report import Capacity, Report
from bench.simulate.routers import ROUTERS
from bench.simulate.script import Workload, removed_share
from bench.simulate.study import Figures, Study, capacity
from bench.simulate.workload import agent_scripts, hurried, read_workload, within
from bench.workloads.sizes import Sizes


@dataclass(frozen=True, kw_only=True)
class Request:
    # Or the sizes of made-up agents.
    file: Path | Sizes
    policies: Sequence[str]
    replicas: int = 1
    conversations: Sequence[int]
    window_s: float
    longest_pause_s: float
    profile: str
    kv_tokens: int | None
    cpu_tokens: int | None
    disk_tokens: int | None = None
    rollout_s: float | None = None
    pressure: float | None = None
    context_tokens: int
    turn_limit_s: float | None
    seed: int

    def __post_init__(self) -> None:
        if unknown := [policy for policy in self.policies if policy not in ROUTERS]:
            raise BenchError(f"policy {unknown[0]!r} is not one of {', '.join(ROUTERS)}")
        numbers = self.window_s, self.longest_pause_s, self.pressure, self.turn_limit_s, self.rollout_s
        if not all(math.isfinite(number or 0) for number in numbers):
            raise BenchError("every number must be finite")
        if self.pressure and (self.kv_tokens or self.turn_limit_s):
            raise BenchError(
                "--pressure sizes KV memory by itself, so it excludes --kv-tokens and --capacity"
            )

    def hardware(self) -> Profile:
        sizes = {"kv_tokens": self.kv_tokens, "cpu_tokens": self.cpu_tokens, "disk_tokens": self.disk_tokens}
        profile = replace(load_profile(self.profile), **{k: v for k, v in sizes.items() if v is not None})
        if profile.disk_tokens and not profile.cpu_tokens:
            raise BenchError("a disk tier is read through the RAM tier; give --cpu-tokens too")
        return profile


def _study(request: Request) -> tuple[Study, str, int]:
    """With the workload's name, and the number of its calls, too long or not."""
    profile, file = request.hardware(), request.file
    context_tokens = int(min(request.context_tokens, math.inf if request.pressure else profile.kv_tokens))
    if isinstance(file, Path):
        whole = read_workload(file, context_tokens, profile.block_tokens)
        name = f"{file.name} ({whole.kind})"
    else:
        name = f"agent turns of {file.fixed_tokens:,} fixed tokens and {file.rounds} rounds"
        name += f" with results of {file.result_tokens:,}"
        # Blocks are merged for speed, as far as their rounding stays a small part of a result.
        block_tokens = profile.block_tokens * max(1, file.result_tokens // (16 * profile.block_tokens))
        whole = Workload(name, block_tokens, agent_scripts(file, block_tokens))
    if not any(whole.scripts):
        raise BenchError(f"{name} holds no call: a conversation needs an answer, a trace a request")
    profile = replace(profile, block_tokens=whole.block_tokens)
    # A replica has only whole blocks.
    scripts = within(whole.scripts, context_tokens // whole.block_tokens * whole.block_tokens)
    if not scripts:
        raise BenchError(f"{name} has no call that fits {context_tokens:,} tokens")
    scripts = hurried(scripts, request.longest_pause_s)
    study = Study(
        scripts,
        profile,
        request.replicas,
        request.window_s,
        request.seed,
        request.pressure,
        request.rollout_s,
    )
    return study, name, sum(map(len, whole.scripts))


def plan(request: Request, gpu_hour_price: float | None, say: Callable[[str], None]) -> Plan:
    (study, name, calls), [conversations], limit_s = (
        _study(request),
        request.conversations,
        request.turn_limit_s,
    )
    assert limit_s
    left_out_share = 1 - sum(map(len, study.scripts)) / calls
    if left_out_share and not isinstance(request.file, Path):
        raise BenchError("an agent's later rounds outgrow --context-tokens or a replica's KV memory")
    return Plan(
        workload=name,
        left_out_share=left_out_share,
        removed_share=removed_share(study.scripts),
        conversations=conversations,
        window_s=request.window_s,
        turn_limit_s=limit_s,
        seed=request.seed,
        profile=study.profile,
        needs=[
            need(study, policy, conversations, limit_s, gpu_hour_price, say)
            for policy in request.policies or ROUTERS
        ],
    )


def simulate(request: Request, say: Callable[[str], None]) -> Report:
    (study, name, calls), policies = _study(request), request.policies or list(ROUTERS)
    report = Report(
        workload=name,
        calls_in_file=calls,
        calls_too_long=calls - sum(map(len, study.scripts)),
        removed_share=removed_share(study.scripts),
        replicas=request.replicas,
        window_s=request.window_s,
        longest_pause_s=request.longest_pause_s,
        seed=request.seed,
        rollout_s=request.rollout_s,
        profile=study.profile,
        turn_limit_s=request.turn_limit_s,
    )

    def run(policy: str, conversations: int) -> Figures:
        say(f"{policy}, {conversations:,} conversations")
        return study.run(policy, conversations)

    loads = request.conversations or [len(study.scripts)]
    if limit_s := request.turn_limit_s:
        report.searched_from = loads[0]
        report.capacities = [
            Capacity(name, capacity(partial(run, name), limit_s, loads[0])) for name in policies
        ]
    else:
        report.runs = [run(policy, conversations) for conversations in loads for policy in policies]
    return report
