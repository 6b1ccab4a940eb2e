"""`warmline up`."""

import json
import os
import shlex
from contextlib import suppress
from typing import Annotated

import typer

from warmline.commands.common import (
    Config,
    DataDir,
    EngineArguments,
    Host,
    NoAuth,
    Policy,
    Port,
    interrupt_on_signals,
    reported,
)


def up(
    arguments: EngineArguments = None,
    replicas: Annotated[int, typer.Option(min=1, max=64, help="How many engines to start.")] = 1,
    host: Host = None,
    port: Port = None,
    data_dir: DataDir = None,
    config: Config = None,
    policy: Policy = None,
    no_auth: NoAuth = False,
) -> None:
    """Run engines and the gateway on this machine, until Ctrl-C."""
    interrupt_on_signals()
    from gateway.config import SettingsError, load_settings
    from serving.errors import ServingError
    from serving.flags import as_words
    from serving.launch import plan_launches
    from serving.ports import LOOPBACK, check_port, local_url
    from serving.progress import Progress
    from serving.stack import GatewayPlan, Stack

    given = {"host": host, "port": port, "data_dir": data_dir, "policy": policy, "no_auth": no_auth or None}
    with reported("up", SettingsError, exit_code=2):
        # The replicas have no ports yet, and any address will do to check the rest.
        chosen = {name: value for name, value in given.items() if value is not None}
        settings = load_settings({"replicas": [local_url(LOOPBACK, 1)], **chosen}, config)
    passed_on = {"--data-dir": data_dir, "--config": config, "--policy": policy}
    flags = as_words({flag: str(value) for flag, value in passed_on.items() if value is not None})
    if no_auth:
        flags.append("--no-auth")
    gateway = GatewayPlan(settings.host, settings.port, os.environ, flags, drain_s=settings.drain_s)

    progress = Progress()
    with reported("up", ServingError, OSError):
        check_port(settings.host, settings.port)
        launches = plan_launches(arguments or [], progress, replicas)
        progress.say(f"Serving {launches[0].model} with {launches[0].engine.name}, replicas: {replicas}")
        if caveat := launches[0].engine.caveat:
            progress.say(caveat)
        with (
            suppress(KeyboardInterrupt),
            Stack(launches, gateway, settings.data_dir / "logs", progress) as stack,
        ):
            try:
                typer.echo(_welcome(stack.url, stack.served_model()))
                stack.watch()
            except KeyboardInterrupt:
                progress.say("Stopping. Calls in progress may finish; Ctrl-C again to cut them off.")


def _welcome(url: str, model: str) -> str:
    body = {"model": model, "max_tokens": 64, "messages": [{"role": "user", "content": "Hello!"}]}
    return (
        f"\nWarmline is ready. Base URL: {url}/v1\n\n"
        f"  curl {shlex.quote(f'{url}/v1/chat/completions')} \\\n"
        "    -H 'content-type: application/json' \\\n"
        f"    -d {shlex.quote(json.dumps(body))}\n\n"
        "Ctrl-C stops it."
    )
