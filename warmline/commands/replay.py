"""`warmline bench replay`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from warmline.commands.common import FAULT_HELP, AsJson, GatewayConfig, panel_option, reported

_WORK, _ENGINES, _GATEWAYS = "What is played", "Engines", "Gateways"
_option = partial(panel_option, show_default=False)


def replay(
    file: Annotated[
        Path,
        typer.Argument(help="Recorded conversations: a file, a folder of them, or a gateway's data folder."),
    ],
    policy: Annotated[
        list[str] | None,
        _option(
            _WORK,
            "A policy's name, or one in YAML, such as '{base: agent, result_cap: 0.15}'. With --url, "
            "one that the gateway knows. Repeatable.",
            show_default="default",
        ),
    ] = None,
    gateway_config: GatewayConfig = None,
    fault: Annotated[list[str] | None, _option(_WORK, FAULT_HELP)] = None,
    conversations: Annotated[
        int | None, _option(_WORK, "Play only the first so many.", min=1, show_default="all")
    ] = None,
    warm_up: Annotated[int, _option(_WORK, "Play the first so many without counting them.", min=0)] = 0,
    concurrency: Annotated[
        int, _option(_WORK, "Conversations at a time.", min=1, max=4096, show_default=True)
    ] = 1,
    check_causes: Annotated[
        bool,
        _option(_WORK, "Inject misses, and see whether the ledger names their causes.", "--check-causes"),
    ] = False,
    replicas: Annotated[
        int | None, _option(_ENGINES, "Stand-in engines to start.", min=1, max=64, show_default="1")
    ] = None,
    tokenizer: Annotated[
        str, _option(_ENGINES, "The stand-ins' tokenizer: a hub name or a folder.", show_default=True)
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    context_tokens: Annotated[
        int | None,
        _option(_ENGINES, "The context length.", min=1024, show_default="the engines', or 131,072"),
    ] = None,
    replica: Annotated[
        list[str] | None, _option(_ENGINES, "A running vLLM engine, in place of the stand-ins. Repeatable.")
    ] = None,
    gateways: Annotated[
        int | None, _option(_GATEWAYS, "Gateways to start.", min=1, max=16, show_default="1")
    ] = None,
    database_url: Annotated[
        str | None,
        _option(
            _GATEWAYS,
            "A PostgreSQL for them to share, in a schema of their own.",
            envvar="BENCH_DATABASE_URL",
        ),
    ] = None,
    url: Annotated[
        list[str] | None,
        _option(_GATEWAYS, "A running gateway in front of the --replica engines. Repeatable."),
    ] = None,
    api_key: Annotated[
        str | None, _option(_GATEWAYS, "The key for --url and --replica.", envvar="BENCH_API_KEY")
    ] = None,
    json: AsJson = False,
) -> None:
    """Count what the engines prefill and what a policy removes on recorded conversations. It needs no GPU."""
    from bench.errors import BenchError
    from bench.policies import own_policies
    from bench.replay import figures, run
    from bench.replay.options import Options
    from gateway.upstream.tokenizer import NoTokenizer

    with reported("bench replay", BenchError, NoTokenizer, OSError):
        usual, own = own_policies(gateway_config)
        options = Options(
            policies=policy or ([usual] if usual else []),
            own_policies=own,
            faults=fault or [],
            conversations=conversations,
            warm_up=warm_up,
            concurrency=concurrency,
            checks_causes=check_causes,
            replicas=replicas,
            tokenizer=tokenizer,
            context_tokens=context_tokens,
            replica_urls=replica or [],
            gateways=gateways,
            database_url=database_url,
            gateway_urls=url or [],
            api_key=api_key,
        )
        kept = list[figures.Replay]()
        try:
            kept.append(run.replay(file, options, partial(typer.echo, err=True), kept.append))
        finally:
            if kept:
                typer.echo(figures.as_json(kept[-1]) if json else figures.as_text(kept[-1]))
