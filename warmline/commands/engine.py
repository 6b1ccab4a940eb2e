"""`warmline engine`."""

from contextlib import closing
from typing import Annotated

import typer

from warmline.commands.common import EngineArguments, exit_as, exit_on_signals, reported


def engine(
    arguments: EngineArguments = None,
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="Port to listen on.")] = 8001,
) -> None:
    """Run one replica: vLLM on a GPU, the CPU engine without."""
    exit_on_signals()
    from serving.errors import ServingError
    from serving.foreground import run_in_foreground
    from serving.launch import plan_launches
    from serving.leases import Lease
    from serving.ports import check_port
    from serving.progress import Progress

    progress = Progress()
    with reported("engine", ServingError, OSError), closing(Lease()) as lease:
        check_port(host, port)
        [launch] = plan_launches(arguments or [], progress, host=host, lease=lease)
        if launch.engine.caveat:
            progress.say(launch.engine.caveat)
        exit_code = run_in_foreground(launch, host, port, lease, progress)
    exit_as(exit_code)
