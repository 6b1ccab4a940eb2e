"""`warmline gateway`."""

from pathlib import Path
from typing import Annotated

import typer


def gateway(
    replica: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="An engine's address. Repeat it for each replica.")
    ] = None,
    host: Annotated[str | None, typer.Option(help="Address to listen on.", show_default="127.0.0.1")] = None,
    port: Annotated[int | None, typer.Option(help="Port to listen on.", show_default="8000")] = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(help="Folder for the gateway's state.", show_default="~/.local/share/warmline"),
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A YAML file of settings.", envvar="WARMLINE_CONFIG")
    ] = None,
    policy: Annotated[
        str | None, typer.Option(help="Policy for calls that name none.", show_default="default")
    ] = None,
    tokenizer: Annotated[
        str | None, typer.Option(help="Hub name or folder.", show_default="the one that the replicas name")
    ] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Allow a --host beyond loopback, open to all who can reach it.")
    ] = False,
) -> None:
    """Run the gateway in front of engines that are started elsewhere."""
    from gateway.config import SettingsError, load_settings
    from gateway.server import serve

    flags = {
        "replicas": replica,
        "host": host,
        "port": port,
        "data_dir": data_dir,
        "policy": policy,
        "tokenizer": tokenizer,
        "no_auth": no_auth or None,
    }
    try:
        serve(load_settings({name: value for name, value in flags.items() if value is not None}, config))
    except SettingsError as error:
        typer.echo(f"warmline gateway: {error}", err=True)
        raise typer.Exit(2) from None
