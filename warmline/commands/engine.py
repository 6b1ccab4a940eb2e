"""`warmline engine`."""

import os
import shlex
from typing import Annotated

import typer

from warmline.commands.common import EngineArguments, reported


def engine(
    arguments: EngineArguments = None,
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="Port to listen on.")] = 8001,
) -> None:
    """Run one replica: vLLM on a GPU, the CPU engine without."""
    from serving.errors import ServingError
    from serving.launch import plan_launches
    from serving.ports import check_port
    from serving.progress import Progress

    progress = Progress()
    with reported("engine", ServingError, OSError):
        check_port(host, port)
        [launch] = plan_launches(arguments or [], progress, host=host)
        argv = launch.argv(host, port)
        if launch.engine.caveat:
            progress.say(launch.engine.caveat)
        progress.say(f"Running {shlex.join(argv)}")
        # The engine takes this process's place, so signals and the exit code are its own.
        os.execve(argv[0], argv, launch.environment)
