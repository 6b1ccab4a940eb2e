"""`warmline expire`."""

import time
from datetime import UTC, datetime

import typer

from warmline.commands.common import Config, DataDir
from warmline.commands.ledger import stored


def expire(data_dir: DataDir = None, config: Config = None) -> None:
    """Confirm that the clock is right after a long stop, so that gateways delete all that has expired."""
    from gateway.store.retention_clock import advance_retention

    with stored("expire", data_dir, config) as (database, _):
        now = datetime.fromtimestamp(advance_retention(database, time.time(), trusted=True), UTC)
    typer.echo(f"At their next sweep, gateways delete all that had expired by {now:%Y-%m-%d %H:%M} UTC.")
