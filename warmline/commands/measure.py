"""`warmline bench run`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from warmline.commands.common import (
    FAULT_HELP,
    KV_DIR_GIB,
    KV_DIR_HOURS,
    EngineArguments,
    GatewayConfig,
    KvDirGib,
    KvDirHours,
    KvDirPath,
    kv_dir_from,
    panel_option,
    reported,
)
from warmline.commands.reports import ByRound

_SERVERS, _WORK, _SIZES, _LOAD, _OUTPUT = "Running servers", "Work", "Sizes", "Load", "Output"
_MOST_TOKENS = 2_000_000


def _size(text: str, on_gpu: str, on_cpu: str, least: float = 1, most: int = _MOST_TOKENS) -> Any:
    default = on_gpu if on_gpu == on_cpu else f"{on_gpu}; on a CPU {on_cpu}"
    return panel_option(_SIZES, text, min=least, max=most, show_default=default)


def _peer(program: str) -> Any:
    return typer.Option(metavar="PATH", help=f"The {program} to compare with.", show_default="found on PATH")


def run(
    arguments: EngineArguments = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, max=64, help="Engines to launch.", show_default="2; with one GPU 1")
    ] = None,
    kv_dir: KvDirPath = "",
    kv_dir_gib: KvDirGib = KV_DIR_GIB,
    kv_dir_hours: KvDirHours = KV_DIR_HOURS,
    vllm_router: Annotated[str | None, _peer("vllm-router")] = None,
    smg: Annotated[str | None, _peer("smg")] = None,
    url: Annotated[
        list[str] | None,
        panel_option(_SERVERS, "Measure this OpenAI-compatible URL, or NAME=URL. Repeatable."),
    ] = None,
    replica: Annotated[list[str] | None, panel_option(_SERVERS, "The URL of each engine behind it.")] = None,
    api_key: Annotated[
        str | None, panel_option(_SERVERS, "Sent to each of those.", envvar="BENCH_API_KEY")
    ] = None,
    context_tokens: Annotated[
        int | None,
        panel_option(_SERVERS, "The context length.", min=256, show_default="the model's, or 131,072"),
    ] = None,
    gpu: Annotated[
        list[str] | None, panel_option(_SERVERS, "Meter this GPU, by index or UUID. Repeatable.")
    ] = None,
    dcgm: Annotated[
        list[str] | None, panel_option(_SERVERS, "Meter through this DCGM exporter. Repeatable.")
    ] = None,
    workload: Annotated[
        list[str] | None,
        panel_option(
            _WORK,
            "agent, lookups, big-result, chat, fleet, outgrowing, or a file of conversations or a trace. "
            "Repeatable.",
            show_default="the first four; on a CPU agent and chat",
        ),
    ] = None,
    mixed_day: Annotated[
        bool,
        panel_option(
            _WORK,
            "Deal the conversations to tidy clients and to clients with a clock, an id or shuffled tools, "
            "outgrow the cache, and replace a replica.",
            "--mixed-day",
        ),
    ] = False,
    replies: Annotated[
        list[str] | None,
        panel_option(_WORK, "The answers' lengths: short, or recorded. Repeatable.", show_default="short"),
    ] = None,
    replace_replica: Annotated[
        bool | None,
        panel_option(_WORK, "Restart one engine in the middle of each run.", show_default="on a mixed day"),
    ] = None,
    fault: Annotated[list[str] | None, panel_option(_WORK, FAULT_HELP)] = None,
    arm: Annotated[
        list[str] | None,
        panel_option(
            _WORK,
            "cache-off, round-robin, sticky, sliding-window, warmline, vllm-router, smg, "
            "one policy of those two, or a URL's name. Repeatable.",
            show_default="all; on a mixed day, the routers",
        ),
    ] = None,
    policy: Annotated[
        str | None,
        panel_option(
            _WORK,
            "The gateway's policy: a name, or one in YAML, such as '{base: agent, result_cap: 0.15}'. With "
            "--url, one that the gateway knows.",
            show_default="chat for chats, else default",
        ),
    ] = None,
    gateway_config: GatewayConfig = None,
    repeats: Annotated[
        int | None, panel_option(_WORK, "Runs of each.", min=1, max=100, show_default="3; on a CPU 1")
    ] = None,
    seed: Annotated[int, panel_option(_WORK, "Picks the text, the conversations and their times.")] = 0,
    small: Annotated[
        bool | None,
        panel_option(_SIZES, "Take the sizes for a CPU, or for a GPU.", "--small/--full", show_default=False),
    ] = None,
    fixed_tokens: Annotated[int | None, _size("F: an agent's first prompt.", "20,000", "800")] = None,
    result_tokens: Annotated[int | None, _size("D: each tool result.", "5,000", "200")] = None,
    rounds: Annotated[int | None, _size("R: an agent's rounds.", "10", "10", most=1000)] = None,
    big_result_tokens: Annotated[int | None, _size("The big result.", "50,000", "2,000")] = None,
    turns: Annotated[
        list[int] | None, _size("A chat's turns. Repeatable.", "20, 60, 200", "20, 60", most=5000)
    ] = None,
    window: Annotated[
        int | None, _size("The turns in a chat's window.", "20", "20", least=2, most=5000)
    ] = None,
    output_tokens: Annotated[int | None, _size("Each answer.", "64", "4")] = None,
    trace_scale: Annotated[
        float | None, _size("Of a trace's tokens.", "1", "0.04", least=0.002, most=4)
    ] = None,
    concurrency: Annotated[
        list[int] | None,
        panel_option(
            _LOAD,
            "Conversations at once, in a closed loop. Repeat it for a sweep.",
            min=1,
            max=4096,
            show_default="1 for a file; 16 for the fleet, on a CPU 4",
        ),
    ] = None,
    open_conversations: Annotated[
        int | None,
        panel_option(
            _LOAD,
            "Conversations that take turns with one call in flight, so that prefill seconds add up.",
            "--open",
            min=2,
            max=4096,
            show_default="all of a mixed day's",
        ),
    ] = None,
    pauses: Annotated[
        bool,
        panel_option(
            _LOAD, "Also play each conversation alone with its pauses, in which cuts are warmed.", "--pauses"
        ),
    ] = False,
    rate: Annotated[
        list[float] | None,
        panel_option(_LOAD, "New conversations a second. Repeat it for a sweep.", min=0.001, max=1000),
    ] = None,
    conversations: Annotated[
        int | None,
        panel_option(_LOAD, "How many to play in a run.", min=1, max=100_000, show_default="by the load"),
    ] = None,
    tool_time: Annotated[
        float | None, panel_option(_LOAD, "Mean seconds.", min=0, max=3600, show_default="0.5")
    ] = None,
    think_time: Annotated[
        float | None, panel_option(_LOAD, "Mean seconds.", min=0, max=3600, show_default="5")
    ] = None,
    capacity: Annotated[
        float | None,
        panel_option(
            _LOAD, "Find the highest load whose 95th-percentile turn takes these seconds.", min=0.001
        ),
    ] = None,
    gpu_hour_price: Annotated[float | None, panel_option(_OUTPUT, "Gives each turn a cost.", min=0)] = None,
    out: Annotated[
        Path | None, panel_option(_OUTPUT, "The report's folder.", show_default="bench-results/TIME")
    ] = None,
    by_round: ByRound = False,
) -> None:
    """Measure prefill time saved against GPU seconds per turn, on a new stack or on running servers."""
    from bench.errors import BenchError
    from bench.measure.options import Options
    from bench.measure.session import Session
    from bench.policies import own_policies
    from bench.report import tables
    from bench.report.folder import Folder, write_page
    from serving.errors import ServingError
    from serving.progress import Progress

    progress = Progress()
    with reported("bench", BenchError, ServingError, OSError):
        usual, own = own_policies(gateway_config)
        options = Options(
            arguments=arguments or [],
            replicas=replicas,
            kv_dir=kv_dir_from(kv_dir, kv_dir_gib, kv_dir_hours),
            peer_paths={name: path for name, path in (("vllm-router", vllm_router), ("smg", smg)) if path},
            urls=url or [],
            replica_urls=replica or [],
            api_key=api_key,
            context_tokens=context_tokens,
            gpus=gpu or [],
            dcgm_urls=dcgm or [],
            workloads=workload or [],
            mixed_day=mixed_day,
            faults=fault or [],
            replies=replies or [],
            replace_replica=replace_replica,
            arms=arm or [],
            policy=policy or usual,
            own_policies=own,
            small=small,
            sizes={
                "fixed_tokens": fixed_tokens,
                "result_tokens": result_tokens,
                "rounds": rounds,
                "big_result_tokens": big_result_tokens,
                "chat_turns": tuple(sorted(set(turns))) if turns else None,
                "chat_window": window,
                "output_tokens": output_tokens,
                "trace_scale": trace_scale,
                "tool_time_s": tool_time,
                "think_time_s": think_time,
                "repeats": repeats,
            },
            concurrencies=concurrency or [],
            rates=rate or [],
            open_conversations=open_conversations,
            pauses=pauses,
            conversations=conversations,
            turn_limit_s=capacity,
            gpu_hour_price=gpu_hour_price,
            seed=seed,
        )
        session = Session(options, progress)
        folder = Folder(out)
        try:
            session.run(folder.save)
        finally:
            # What was finished is shown, however the run ended.
            if session.report:
                write_page(session.report, folder.html)
                progress.say("")
                typer.echo(tables.render(session.report, by_round))
                progress.say(f"\nThe report is {folder.html}, with report.json beside it.")
            folder.remove_if_empty()
        assert session.report
        if unanswered := session.report.unanswered_arms():
            raise BenchError(f"no call was answered for {', '.join(unanswered)}")
