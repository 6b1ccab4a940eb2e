"""`warmline bench replay`."""

from pathlib import Path
from typing import Annotated

import typer

from warmline.commands.common import AsJson, interrupt_on_signals, reported


def replay(
    file: Annotated[
        Path, typer.Argument(help="Conversations in OpenAI's or ShareGPT's format, or a folder of them.")
    ],
    context_tokens: Annotated[int, typer.Option(min=1024, help="The model's context length.")] = 131_072,
    policy: Annotated[
        list[str] | None,
        typer.Option(
            help="A built-in policy, or one in YAML, such as '{base: agent, result_cap: 0.15}'. Repeatable.",
            show_default="default",
        ),
    ] = None,
    tokenizer: Annotated[
        str, typer.Option(help="The model whose tokenizer counts: a hub name or a folder.")
    ] = "HuggingFaceTB/SmolLM2-135M-Instruct",
    conversations: Annotated[
        int | None, typer.Option(min=1, help="Play only the first so many.", show_default="all")
    ] = None,
    json: AsJson = False,
) -> None:
    """Find what a policy costs and removes on recorded conversations. It needs no engine and no GPU."""
    interrupt_on_signals()
    from functools import partial

    from bench.errors import BenchError
    from bench.replay import figures, run
    from gateway.upstream.tokenizer import NoTokenizer

    say = partial(typer.echo, err=True)
    with reported("bench replay", BenchError, NoTokenizer, OSError):
        result = run.replay(file, policy or ["default"], context_tokens, tokenizer, conversations, say)
    typer.echo(figures.as_json(result) if json else figures.as_text(result))
