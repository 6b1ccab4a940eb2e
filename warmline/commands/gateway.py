"""`warmline gateway`."""

from typing import Annotated

import typer

from warmline.commands.common import (
    Config,
    DataDir,
    Host,
    NoAuth,
    Policy,
    Port,
    Replicas,
    Tokenizer,
    reported,
)
from warmline.commands.hangup import reload_on_hangup


def gateway(
    replica: Replicas = None,
    discover: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ADDRESS",
            help="Find replicas at kubernetes://SERVICE or dns://NAME:PORT. Repeatable.",
        ),
    ] = None,
    host: Host = None,
    port: Port = None,
    data_dir: DataDir = None,
    config: Config = None,
    policy: Policy = None,
    no_auth: NoAuth = False,
    tokenizer: Tokenizer = None,
) -> None:
    """Run the gateway in front of engines that are started elsewhere."""
    # From now, so that an early signal ends nothing. Until the file is read, there is none to read again.
    reloader = None
    reload_on_hangup(lambda: reloader.ask() if reloader else None)
    from gateway.config.reloader import Reloader
    from gateway.config.settings import SettingsError
    from gateway.server import serve

    flags = {
        "replicas": replica,
        "discover": discover,
        "host": host,
        "port": port,
        "data_dir": data_dir,
        "policy": policy,
        "tokenizer": tokenizer,
        "no_auth": no_auth or None,
    }
    with reported("gateway", SettingsError, exit_code=2):
        reloader = Reloader({name: value for name, value in flags.items() if value is not None}, config)
        serve(reloader)
