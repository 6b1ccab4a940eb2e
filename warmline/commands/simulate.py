"""`warmline bench simulate`, `plan` and `calibrate`."""

from pathlib import Path
from typing import Annotated

import typer

from warmline.commands.common import AsJson, EngineArguments, reported

_FILE = "A Mooncake or WEKA trace, recorded conversations, a folder of either, or a gateway's data folder."
Policies = Annotated[
    list[str] | None,
    typer.Option(
        help="round-robin, least-load, session-hashing or warmline. Repeatable.", show_default="all"
    ),
]
Window = Annotated[float, typer.Option(min=0, help="Seconds within which the conversations start.")]
LongestPause = Annotated[float, typer.Option(min=0, help="Cut longer pauses to these seconds.")]
Hardware = Annotated[str, typer.Option(help="h100-8b, 4xh100-70b, or a file from `bench calibrate`.")]
KvTokens = Annotated[
    int | None, typer.Option(min=1024, help="A replica's KV memory.", show_default="the profile's")
]
CpuTokens = Annotated[
    int | None, typer.Option(min=0, help="A replica's RAM tier.", show_default="the profile's")
]
DiskTokens = Annotated[
    int | None, typer.Option(min=0, help="A disk tier that all replicas share.", show_default="the profile's")
]
ContextTokens = Annotated[int, typer.Option(min=1024, help="The model's context length.")]
Seed = Annotated[int, typer.Option(help="Picks the conversations and their starts.")]


def _say(line: str) -> None:
    typer.echo(f"Simulating {line}", err=True)


def simulate(
    file: Annotated[Path, typer.Argument(help=_FILE)],
    policy: Policies = None,
    replicas: Annotated[int, typer.Option(min=1, max=4096, help="Replicas in the fleet.")] = 4,
    conversations: Annotated[
        list[int] | None,
        typer.Option(
            min=1,
            max=1_000_000,
            help="The load, repeatable; or where --capacity starts its search.",
            show_default="as many as the file has",
        ),
    ] = None,
    window: Window = 3600,
    longest_pause: LongestPause = 300,
    profile: Hardware = "h100-8b",
    kv_tokens: KvTokens = None,
    cpu_tokens: CpuTokens = None,
    disk_tokens: DiskTokens = None,
    rollout: Annotated[
        float | None,
        typer.Option(min=0, help="From these seconds on, replace a replica each minute, until all are new."),
    ] = None,
    pressure: Annotated[
        float | None,
        typer.Option(min=0.001, help="Size KV memory so that the conversations end at this multiple of it."),
    ] = None,
    context_tokens: ContextTokens = 262_144,
    capacity: Annotated[
        float | None,
        typer.Option(
            min=0.001, help="Find the most conversations whose 95th-percentile turn takes these seconds."
        ),
    ] = None,
    seed: Seed = 0,
    json: AsJson = False,
) -> None:
    """Compare routing policies on a simulated fleet. It needs no engine and no GPU."""
    from bench.errors import BenchError
    from bench.simulate import report, request

    with reported("bench simulate", BenchError, OSError):
        asked = request.Request(
            file=file,
            policies=policy or [],
            replicas=replicas,
            conversations=conversations or [],
            window_s=window,
            longest_pause_s=longest_pause,
            profile=profile,
            kv_tokens=kv_tokens,
            cpu_tokens=cpu_tokens,
            disk_tokens=disk_tokens,
            rollout_s=rollout,
            pressure=pressure,
            context_tokens=context_tokens,
            turn_limit_s=capacity,
            seed=seed,
        )
        result = request.simulate(asked, _say)
    typer.echo(report.as_json(result) if json else report.as_text(result))


def plan(
    conversations: Annotated[
        int, typer.Option(min=1, max=1_000_000, help="How many start within --window, at the busiest time.")
    ],
    turn_limit: Annotated[float, typer.Option(min=0.001, help="Seconds within which 95% of turns must end.")],
    file: Annotated[
        Path | None, typer.Argument(help=_FILE, show_default="agent turns of the sizes below")
    ] = None,
    fixed_tokens: Annotated[int, typer.Option(min=1, max=10**6, help="An agent's first prompt.")] = 20_000,
    result_tokens: Annotated[int, typer.Option(min=1, max=10**6, help="Each of its tool results.")] = 5_000,
    rounds: Annotated[int, typer.Option(min=1, max=200, help="Its rounds.")] = 10,
    output_tokens: Annotated[int, typer.Option(min=1, max=10**5, help="Each of its answers.")] = 64,
    gpu_hour_price: Annotated[
        float | None, typer.Option(min=0, max=10**9, help="Gives a cost an hour.")
    ] = None,
    policy: Policies = None,
    window: Window = 3600,
    longest_pause: LongestPause = 300,
    profile: Hardware = "h100-8b",
    kv_tokens: KvTokens = None,
    cpu_tokens: CpuTokens = None,
    disk_tokens: DiskTokens = None,
    context_tokens: ContextTokens = 262_144,
    seed: Seed = 0,
    json: AsJson = False,
) -> None:
    """Find how many GPUs a workload needs under each routing policy, by simulation."""
    from dataclasses import replace

    from bench.errors import BenchError
    from bench.simulate import report, request
    from bench.workloads.sizes import GPU_SIZES

    agents = replace(
        GPU_SIZES,
        fixed_tokens=fixed_tokens,
        result_tokens=result_tokens,
        rounds=rounds,
        output_tokens=output_tokens,
    )
    with reported("bench plan", BenchError, OSError):
        if file and agents != GPU_SIZES:
            raise BenchError("a file has its own sizes; leave out the file, or the agents' sizes")
        asked = request.Request(
            file=file or agents,
            policies=policy or [],
            conversations=[conversations],
            window_s=window,
            longest_pause_s=longest_pause,
            profile=profile,
            kv_tokens=kv_tokens,
            cpu_tokens=cpu_tokens,
            disk_tokens=disk_tokens,
            context_tokens=context_tokens,
            turn_limit_s=turn_limit,
            seed=seed,
        )
        result = request.plan(asked, gpu_hour_price, _say)
    typer.echo(report.as_json(result) if json else str(result))


def calibrate(
    arguments: EngineArguments = None,
    cpu_seconds: Annotated[
        bool, typer.Option("--cpu-seconds", help="Time a CPU engine by its CPU seconds, on a busy machine.")
    ] = False,
    trial: Annotated[int, typer.Option(help="Picks the requests.")] = 0,
) -> None:
    """Print a simulator profile fitted to vLLM on this machine, and check the simulator against vLLM."""
    import msgspec

    from bench.errors import BenchError
    from bench.simulate.check import check
    from serving.errors import ServingError
    from serving.progress import Progress

    with reported("bench calibrate", BenchError, ServingError, OSError):
        result = check(arguments or [], cpu_seconds, trial, Progress())
    typer.echo(f"\n{result}\n", err=True)
    typer.echo(msgspec.json.format(msgspec.json.encode(result.profile)))
