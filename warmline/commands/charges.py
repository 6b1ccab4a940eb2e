"""`warmline bench charges`."""

from typing import Annotated

import typer

from warmline.commands.common import AsJson, EngineArguments, reported


def charges(
    arguments: EngineArguments = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="The length of the long prompts.")] = 2000,
    answer_tokens: Annotated[int, typer.Option(min=1, help="The length of the long answers.")] = 200,
    calls: Annotated[int, typer.Option(min=1, help="How many calls each tenant makes.")] = 8,
    concurrency: Annotated[int, typer.Option(min=1, max=512, help="How many each has open at once.")] = 4,
    stream: Annotated[bool, typer.Option(help="Whether the answers are streamed.")] = True,
    database_url: Annotated[
        str | None,
        typer.Option(
            help="Use two gateways, in a schema of their own in this PostgreSQL database.",
            envvar="BENCH_DATABASE_URL",
        ),
    ] = None,
    json: AsJson = False,
) -> None:
    """Compare the GPU seconds that two tenants are charged with the time that a launched engine is busy."""
    import httpx
    import msgspec

    from bench.charges import Sizes, as_text, measure_charges
    from bench.errors import BenchError
    from serving.errors import ServingError
    from serving.progress import Progress

    sizes = Sizes(prompt_tokens, answer_tokens, calls, concurrency)
    with reported("bench charges", BenchError, ServingError, OSError, httpx.HTTPError):
        found = measure_charges(arguments or [], sizes, stream, database_url, Progress())
    typer.echo(msgspec.json.format(msgspec.json.encode(found)) if json else as_text(found))
