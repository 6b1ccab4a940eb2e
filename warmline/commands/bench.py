"""`warmline bench`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from warmline.commands.common import PASS_THROUGH, EngineArguments, interrupt_on_signals, reported


class RunByDefault(TyperGroup):
    """Reads `bench [MODEL]` as `bench run [MODEL]`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        named = args and (args[0] in self.commands or args[0] == "--help")
        return super().parse_args(ctx, args if named else ["run", *args])


bench = typer.Typer(
    cls=RunByDefault,
    help="Measure what the prefix cache saves on this machine. `bench MODEL` is short for `bench run MODEL`.",
)


@bench.command(context_settings=PASS_THROUGH)
def run(arguments: EngineArguments = None) -> None:
    """Replay an agent turn and a long chat with the cache on and off. This is the default."""
    interrupt_on_signals()
    from bench import tables
    from bench.errors import BenchError
    from bench.run import run as measure
    from serving.errors import ServingError
    from serving.progress import Progress

    progress = Progress()
    with reported("bench", BenchError, ServingError, OSError):
        result = measure(arguments or [], progress)
    progress.say("")
    typer.echo(tables.render(result))


@bench.command()
def simulate(
    file: Annotated[
        Path,
        typer.Argument(
            help="A Mooncake or WEKA trace, conversations in OpenAI's format, or a folder of either."
        ),
    ],
    policy: Annotated[
        list[str] | None,
        typer.Option(
            help="round-robin, least-load, session-hashing or warmline. Repeatable.", show_default="all"
        ),
    ] = None,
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
    window: Annotated[
        float, typer.Option(min=0, help="Seconds within which the conversations start.")
    ] = 3600,
    longest_pause: Annotated[float, typer.Option(min=0, help="Cut longer pauses to these seconds.")] = 300,
    profile: Annotated[
        str, typer.Option(help="h100-8b, 4xh100-70b, or a file from `bench fit`.")
    ] = "h100-8b",
    kv_tokens: Annotated[
        int | None, typer.Option(min=1024, help="A replica's KV memory.", show_default="the profile's")
    ] = None,
    cpu_tokens: Annotated[
        int | None, typer.Option(min=0, help="A replica's CPU tier.", show_default="the profile's")
    ] = None,
    pressure: Annotated[
        float | None,
        typer.Option(min=0.001, help="Size KV memory so that the conversations end at this multiple of it."),
    ] = None,
    context_tokens: Annotated[int, typer.Option(min=1024, help="The model's context length.")] = 262_144,
    capacity: Annotated[
        float | None,
        typer.Option(
            min=0.001, help="Find the most conversations whose 95th-percentile turn takes these seconds."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Picks the conversations and their starts.")] = 0,
    json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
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
            pressure=pressure,
            context_tokens=context_tokens,
            turn_limit_s=capacity,
            seed=seed,
        )
        result = request.simulate(asked, lambda line: typer.echo(f"Simulating {line}", err=True))
    typer.echo(report.as_json(result) if json else report.as_text(result))


@bench.command(context_settings=PASS_THROUGH)
def fit(
    arguments: EngineArguments = None,
    cpu_seconds: Annotated[
        bool, typer.Option("--cpu-seconds", help="Time a CPU engine by its CPU seconds, on a busy machine.")
    ] = False,
    trial: Annotated[int, typer.Option(help="Picks the requests.")] = 0,
) -> None:
    """Print a simulator profile fitted to vLLM on this machine, and check the simulator against vLLM."""
    interrupt_on_signals()
    import msgspec

    from bench.errors import BenchError
    from bench.simulate.check import check
    from serving.errors import ServingError
    from serving.progress import Progress

    with reported("bench fit", BenchError, ServingError, OSError):
        result = check(arguments or [], cpu_seconds, trial, Progress())
    typer.echo(f"\n{result}\n", err=True)
    typer.echo(msgspec.json.format(msgspec.json.encode(result.profile)))
