"""`warmline engine`."""

from contextlib import closing
from typing import Annotated

import typer

from warmline.commands.common import (
    KV_DIR_GIB,
    KV_DIR_HOURS,
    EngineArguments,
    KvDirGib,
    KvDirHours,
    KvDirPath,
    exit_as,
    exit_on_signals,
    kv_dir_from,
    reported,
)


def engine(
    arguments: EngineArguments = None,
    host: Annotated[str, typer.Option(help="Address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="Port to listen on.")] = 8001,
    kv_dir: KvDirPath = "",
    kv_dir_gib: KvDirGib = KV_DIR_GIB,
    kv_dir_hours: KvDirHours = KV_DIR_HOURS,
) -> None:
    """Run one replica: vLLM on a GPU, the CPU engine without."""
    folder = kv_dir_from(kv_dir, kv_dir_gib, kv_dir_hours)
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
        [launch] = plan_launches(arguments or [], progress, host=host, lease=lease, kv_dir=folder)
        if launch.engine.caveat:
            progress.say(launch.engine.caveat)
        exit_code = run_in_foreground(launch, host, port, lease, progress)
    exit_as(exit_code)
