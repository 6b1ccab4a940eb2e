"""`warmline bench model`."""

from pathlib import Path
from typing import Annotated

import typer

from warmline.commands.common import reported


def model(
    folder: Annotated[Path, typer.Argument(help="A new folder, which you then name as the model.")],
    layers: Annotated[int, typer.Option(min=1, max=64, help="SmolLM2-135M has 30.")] = 2,
    width: Annotated[
        int, typer.Option(min=64, max=2048, help="SmolLM2-135M has 576. To count tokens only, 64 will do.")
    ] = 576,
    seed: Annotated[int, typer.Option(min=0, help="Picks the weights.")] = 0,
) -> None:
    """Write a small model of random weights, to bench long conversations without a GPU."""
    from bench.errors import BenchError
    from bench.small_model import write_model

    with reported("bench model", BenchError, OSError):
        token_bytes = write_model(folder, layers, width, seed)
    typer.echo(f"Wrote {folder}. A token takes {token_bytes:,} bytes of its KV cache in float32.")
