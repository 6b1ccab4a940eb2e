"""`warmline bench recall`."""

from typing import Annotated

import typer

from warmline.commands.common import AsJson, reported


def recall(
    url: Annotated[str, typer.Option(help="A server that speaks OpenAI's Chat Completions, such as vLLM.")],
    model: Annotated[
        str | None, typer.Option(help="The model to ask.", show_default="the only one that the server lists")
    ] = None,
    api_key: Annotated[str | None, typer.Option(help="Sent to the server.", envvar="BENCH_API_KEY")] = None,
    edit: Annotated[
        list[str] | None,
        typer.Option(
            help="Test only this: closing-note, system-end, question, question-line, block or "
            "cleared-result. Repeatable.",
            show_default="all",
        ),
    ] = None,
    questions: Annotated[int, typer.Option(min=1, max=1000, help="Questions for each edit.")] = 63,
    seed: Annotated[int, typer.Option(help="Another seed gives other questions.")] = 7,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 32,
    extra_body: Annotated[
        str, typer.Option(metavar="JSON", help="Fields to add to each request. A null leaves one out.")
    ] = "{}",
    concurrency: Annotated[int, typer.Option(min=1, max=64, help="Calls at a time.")] = 8,
    json: AsJson = False,
) -> None:
    """Test whether your model still finds a value that was moved, or a name that a cut has kept."""
    from bench.errors import BenchError
    from bench.recall import figures, run
    from serving.progress import Progress

    options = run.Options(
        url, model, api_key, edit or [], questions, seed, max_tokens, extra_body, concurrency
    )
    with reported("bench recall", BenchError, OSError):
        result = run.recall(options, Progress())
    typer.echo(figures.as_json(result) if json else figures.as_text(result))
