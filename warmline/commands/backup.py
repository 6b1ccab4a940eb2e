"""`warmline backup`."""

from pathlib import Path
from typing import Annotated

import typer

from warmline.commands.common import Config, DataDir, reported, signals_as_interrupts

_FLUSH_TIMEOUT_S = 30.0
_ON_POSTGRESQL = (
    "this gateway's store is PostgreSQL, which has its own tools: run `pg_dump --format=custom` on its "
    "database. The dump holds the keys, the ledger and any generated secret. See docs/backup.md"
)


def backup(
    file: Annotated[Path, typer.Argument(help="The tar file to write. It must not exist yet.")],
    wait: Annotated[
        bool, typer.Option(help="Have a running gateway store the calls that it still holds in memory.")
    ] = True,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Copy a gateway's SQLite store and its secret into one file. The gateway may be running."""
    from gateway.config.settings import SettingsError
    from gateway.config.sources import load_settings
    from gateway.ledger.backup import back_up
    from gateway.store.flush_requests import flush_gateways
    from gateway.store.folder import StoreError, require_sqlite_file, uses_postgresql

    with reported("backup", SettingsError, OSError, exit_code=2):
        settings = load_settings({"data_dir": data_dir} if data_dir else {}, config, needs_replicas=False)
        folder, secret = settings.data_dir, settings.secret
        if settings.database_url or uses_postgresql(folder):
            raise SettingsError(_ON_POSTGRESQL)
        if file.exists() or file.is_symlink():
            raise FileExistsError(f"{file} exists; give the name of a new file")
        if not file.parent.is_dir():
            raise FileNotFoundError(f"there is no folder {file.parent}")
    with reported("backup", StoreError, OSError), signals_as_interrupts():
        require_sqlite_file(folder)
        if wait and not flush_gateways(folder, _FLUSH_TIMEOUT_S):
            raise StoreError(
                f"the gateway has not stored its latest calls within {_FLUSH_TIMEOUT_S:g} s. It may be "
                "stuck, or its disk full: see its log. With --no-wait, the backup has what is on the disk"
            )
        made = back_up(folder, secret.get_secret_value() if secret else None, file)
    typer.echo(
        f"Wrote {file} ({made.size_bytes / 2**20:,.1f} MiB). Ledger rows: {made.ledger_rows:,}. "
        f"Stored keys: {made.keys:,}."
    )
    if not made.has_secret:
        typer.echo(
            "It has no secret, because the gateway takes that from a setting that this command was not "
            "given. Keep the setting with the backup.",
            err=True,
        )
