"""`warmline bench overhead`."""

from typing import Annotated

import typer

from warmline.commands.common import reported

Peer = Annotated[str | None, typer.Option(help="This router's executable, to measure it in the same run.")]


def overhead(
    smg: Peer = None,
    vllm_router: Peer = None,
    litellm: Peer = None,
    tokenizer: Annotated[
        str, typer.Option(help="The model whose tokenizer the gateway counts with: a hub name or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    repeats: Annotated[int, typer.Option(min=1, max=100, help="Runs of each kind of work.")] = 3,
    check: Annotated[
        list[str] | None,
        typer.Option(
            help="Run this instead: scaling, stall, streams, memory, apis, embeddings, gateways or ledger. "
            "Repeatable."
        ),
    ] = None,
    calls: Annotated[
        int, typer.Option(min=100, max=10**8, help="The calls of the memory and ledger checks.")
    ] = 1_000_000,
    gateways: Annotated[
        int, typer.Option(min=2, max=32, help="How many gateways the gateways check compares with one.")
    ] = 4,
    database_url: Annotated[
        str | None,
        typer.Option(
            help="Run the checks on this PostgreSQL, in a schema that they create and then drop.",
            envvar="BENCH_DATABASE_URL",
            show_default="SQLite",
        ),
    ] = None,
) -> None:
    """Measure the gateway's own CPU time and added latency, in front of a stub engine."""
    from bench.errors import BenchError
    from bench.overhead import run
    from gateway.store.errors import StoreError
    from gateway.upstream.tokenizer import NoTokenizer, load_tokenizer
    from serving.progress import Progress

    given = {"smg": smg, "vllm-router": vllm_router, "litellm": litellm}
    peers = {name: path for name, path in given.items() if path}
    with reported("bench overhead", BenchError, NoTokenizer, StoreError, OSError):
        if check and peers:
            raise BenchError("--check measures Warmline alone; leave the other routers out")
        if database_url and not check:
            raise BenchError(
                "--database-url goes with --check; routers are compared with a gateway on SQLite"
            )
        # Without it the gateway would only estimate, which is cheaper.
        load_tokenizer(tokenizer)
        if check:
            options = run.CheckOptions(calls, repeats, gateways, database_url)
            run.run_checks(tokenizer, check, options, typer.echo, Progress())
        else:
            typer.echo(run.compare_costs(tokenizer, peers, repeats, Progress()))
