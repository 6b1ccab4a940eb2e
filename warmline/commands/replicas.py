"""`warmline replicas`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from warmline.commands.admin import Failure, ask_gateway, gateway_url
from warmline.commands.common import AsJson, Config, Gateway, Key, reported
from warmline.commands.table import table

replicas = typer.Typer(no_args_is_help=True, help="List and change a running gateway's replicas.")

_COLUMNS = ("url", "state", "running_calls", "kv_tokens", "weight", "models", "fault")

Replica = Annotated[str, typer.Argument(help="The engine's URL.")]


@replicas.command("list")
def list_replicas(
    url: Gateway = None, key: Key = None, config: Config = None, as_json: AsJson = False
) -> None:
    """Show each replica's state."""
    rows = _ask("list", url, key, config)
    typer.echo(json.dumps(rows, indent=2) if as_json else table(_COLUMNS, rows))


@replicas.command()
def add(
    replica: Replica,
    url: Gateway = None,
    key: Key = None,
    config: Config = None,
    replica_api_key: Annotated[
        str,
        typer.Option(
            help="The gateway's key for its replicas, if it has one.", envvar="WARMLINE_REPLICA_API_KEY"
        ),
    ] = "",
) -> None:
    """Add a replica. It gets calls once it is healthy."""
    typer.echo(
        table(_COLUMNS, _ask("add", url, key, config, {"url": replica, "replica_api_key": replica_api_key}))
    )


@replicas.command()
def cordon(replica: Replica, url: Gateway = None, key: Key = None, config: Config = None) -> None:
    """Give a replica no new conversation. It keeps those that it has."""
    typer.echo(table(_COLUMNS, _ask("cordon", url, key, config, {"url": replica})))


@replicas.command()
def uncordon(replica: Replica, url: Gateway = None, key: Key = None, config: Config = None) -> None:
    """Give a replica new conversations again."""
    typer.echo(table(_COLUMNS, _ask("uncordon", url, key, config, {"url": replica})))


@replicas.command()
def remove(replica: Replica, url: Gateway = None, key: Key = None, config: Config = None) -> None:
    """Give a replica no further call. Those in progress finish, and its conversations move."""
    typer.echo(table(_COLUMNS, _ask("remove", url, key, config, {"url": replica})))


def _ask(
    action: str, url: str | None, key: str | None, config: Path | None, change: dict[str, str] | None = None
) -> list[dict[str, Any]]:
    with reported(f"replicas {action}", Failure):
        url = gateway_url(url, config)
        body = b"".join(ask_gateway(url, key, f"replicas/{action}" if change else "replicas", body=change))
        try:
            return [dict.fromkeys(_COLUMNS) | row for row in json.loads(body)["replicas"]]
        except (ValueError, TypeError, KeyError):
            raise Failure("--url did not answer as a Warmline gateway does") from None
