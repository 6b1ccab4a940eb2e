"""`warmline up`."""

import json
import os
import shlex
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warmline.commands.common import (
    KV_DIR_GIB,
    KV_DIR_HOURS,
    Config,
    DataDir,
    EngineArguments,
    Host,
    KvDirGib,
    KvDirHours,
    KvDirPath,
    NoAuth,
    Policy,
    Port,
    interrupt_on_signals,
    kv_dir_from,
    reported,
)
from warmline.commands.hangup import reload_on_hangup

if TYPE_CHECKING:
    from gateway.config.settings import Settings


def up(
    arguments: EngineArguments = None,
    replicas: Annotated[int, typer.Option(min=1, max=64, help="How many engines to start.")] = 1,
    pooling_model: Annotated[
        list[str] | None,
        typer.Option(
            metavar='"MODEL FLAGS"',
            help="Also start one replica of this model, which embeds, reranks or classifies. Repeatable.",
        ),
    ] = None,
    host: Host = None,
    port: Port = None,
    data_dir: DataDir = None,
    config: Config = None,
    policy: Policy = None,
    no_auth: NoAuth = False,
    kv_dir: KvDirPath = "",
    kv_dir_gib: KvDirGib = KV_DIR_GIB,
    kv_dir_hours: KvDirHours = KV_DIR_HOURS,
) -> None:
    """Run engines and the gateway on this machine, until Ctrl-C."""
    interrupt_on_signals(hangup=False)
    stack = None
    reload_on_hangup(lambda: stack.reload() if stack else None)
    from gateway.config.settings import SettingsError
    from gateway.config.sources import load_settings
    from serving.errors import ServingError
    from serving.flags import as_words
    from serving.launch import plan_launches
    from serving.leases import Lease
    from serving.ports import check_port
    from serving.progress import Progress
    from serving.stack import GatewayPlan, Stack

    given = {"host": host, "port": port, "data_dir": data_dir, "policy": policy, "no_auth": no_auth or None}
    with reported("up", SettingsError, exit_code=2):
        chosen = {name: value for name, value in given.items() if value is not None}
        settings = load_settings(chosen, config, needs_replicas=False)
        # Now, so that no model is loaded for a gateway that will refuse to start.
        _needs_key(settings)
    passed_on = {"--data-dir": data_dir, "--config": config, "--policy": policy}
    flags = as_words({flag: str(value) for flag, value in passed_on.items() if value is not None})
    if no_auth:
        flags.append("--no-auth")
    environment = dict(os.environ)
    if settings.log_format == "auto":
        environment["WARMLINE_LOG_FORMAT"] = "text"
    gateway = GatewayPlan(settings.host, settings.port, environment, flags, drain_s=settings.drain_s)

    folder = kv_dir_from(kv_dir, kv_dir_gib, kv_dir_hours)
    with reported("up: --pooling-model", ValueError, exit_code=2):
        pooling = list(map(shlex.split, pooling_model or ()))
    progress = Progress()
    with reported("up", ServingError, OSError), closing(Lease()) as lease:
        check_port(settings.host, settings.port)
        launches = plan_launches(
            arguments or [], progress, replicas, lease=lease, kv_dir=folder, pooling=pooling
        )
        progress.say(f"Serving {launches[0].model} with {launches[0].engine.name}, replicas: {replicas}")
        if caveat := launches[0].engine.caveat:
            progress.say(caveat)
        with (
            reported("up", SettingsError),
            suppress(KeyboardInterrupt),
            Stack(launches, gateway, settings.data_dir / "logs", progress) as stack,
        ):
            try:
                lease.reserve(0)
                new_key = _new_key_command(settings.data_dir, config) if _needs_key(settings) else None
                typer.echo(_welcome(stack.url, stack.served_model(), launches[0].is_pooling, new_key))
                stack.watch()
            except KeyboardInterrupt:
                progress.say("Stopping. Calls in progress may finish; Ctrl-C again to cut them off.")


def _needs_key(settings: "Settings") -> bool:
    from gateway.store.configured import open_configured_store
    from gateway.tenants.key_store import KeyStore

    store = open_configured_store(settings)
    try:
        return KeyStore(settings, store).required
    finally:
        store.database.dispose()


def _new_key_command(data_dir: Path, config: Path | None) -> str:
    """One that works in another shell, whatever its folder and PATH."""
    words = [sys.executable, "-P", "-m", "warmline", "keys", "create", "demo"]
    words += ["--data-dir", str(data_dir.absolute())]
    return shlex.join(words + (["--config", str(config.absolute())] if config else []))


def _welcome(url: str, model: str, is_pooling: bool, new_key: str | None) -> str:
    path = "/v1/chat/completions"
    body = {"model": model, "max_tokens": 64, "messages": [{"role": "user", "content": "Hello!"}]}
    if is_pooling:
        # Every pooling model has this route.
        path, body = "/pooling", {"model": model, "input": "Hello!"}
    lines = [
        f"  curl {shlex.quote(url + path)} \\",
        "    -H 'content-type: application/json' \\",
        f"    -d {shlex.quote(json.dumps(body))}",
    ]
    ready = f"Warmline is ready. Base URL: {url}/v1"
    if new_key:
        ready += "\nIt asks for an API key. Set KEY to one of yours, or make one as shown."
        lines[:1] = [f"  KEY=$({new_key})", lines[0], '    -H "authorization: Bearer $KEY" \\']
    return "\n".join(["", ready, "", *lines, "", "Ctrl-C stops it."])
