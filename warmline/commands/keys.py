"""`warmline keys`."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from warmline.commands.common import AsJson, Config, DataDir, reported
from warmline.commands.ledger import let_gateways_notice, stored
from warmline.commands.table import table

if TYPE_CHECKING:
    import sqlalchemy

    from gateway.config.settings import Settings

keys = typer.Typer(no_args_is_help=True, help="Create, list and revoke API keys. No restart is needed.")

_COLUMNS = ("id", "tenant", "role", "created", "revoked", "expires", "label")


@keys.command()
def create(
    tenant: Annotated[str, typer.Argument(help="The app or team that the key names.")],
    admin: Annotated[bool, typer.Option("--admin", help="Also allow the console and admin routes.")] = False,
    label: Annotated[str | None, typer.Option(help="A note for `list`, such as who holds the key.")] = None,
    expires: Annotated[
        str | None,
        typer.Option(
            metavar="WHEN",
            help="A lifetime (90d, 12h), the key's last day in UTC (2027-06-30), or a time.",
            show_default="never",
        ),
    ] = None,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Print a new key, this once. From the first key on, every caller needs one."""
    from gateway.config.keys import key_expiry_s, key_id, key_label, tenant_name
    from gateway.config.sources import did_you_mean
    from gateway.store.keys import create_key
    from gateway.store.marks import HAD_KEYS, set_marks

    with reported("keys create", ValueError, exit_code=2):
        tenant_name(tenant)
        label = None if label is None else key_label(label)
        until_s = None if expires is None else key_expiry_s(expires, time.time())
    with _created("keys create", data_dir, config) as (database, folder, settings):
        set_marks(database, folder, [HAD_KEYS])
        key = create_key(database, tenant, admin, label, until_s)
    whose = f"Key {key_id(key)} for {tenant}" + (f", valid until {_time(until_s)}" if until_s else "")
    typer.echo(f"{whose}. {_place(database)} keeps only its hash: copy it now.", err=True)
    if settings.tenants and tenant not in settings.tenants and not admin:
        hint = did_you_mean(tenant, settings.tenants)
        typer.echo(f"`tenants` does not name {tenant}, so it gets `tenant_defaults`{hint}", err=True)
    typer.echo(key)
    let_gateways_notice()


@keys.command("list")
def list_keys(
    with_supplied: Annotated[
        bool, typer.Option("--all", help="Also those in the settings `keys` and `keys_file`.")
    ] = False,
    as_json: AsJson = False,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """List the stored keys. An id is also the `key` of `warmline usage --by key`."""
    from gateway.store.keys import stored_keys

    with stored("keys list", data_dir, config) as (database, folder):
        rows = [
            {
                "id": key.id,
                "tenant": key.owner,
                "role": "admin" if key.admin else "client",
                "created": _time(key.created_s),
                "revoked": _time(key.revoked_s),
                "expires": _time(key.valid_until_s),
                "label": key.label,
            }
            for key in stored_keys(database)
        ]
        if with_supplied:
            with reported("keys list", OSError, ValueError):
                rows += _supplied(database, folder, config)
    if as_json:
        typer.echo(json.dumps(rows, indent=2))
    elif not rows:
        typer.echo(f"{_place(database)} holds no keys.", err=True)
    else:
        typer.echo(table(_COLUMNS, rows))


@keys.command()
def revoke(
    key: Annotated[str, typer.Argument(metavar="ID", help="The id that `list` shows, or the key itself.")],
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Refuse a key from now on. Calls in progress finish."""
    from gateway.store.keys import revoke_key

    with stored("keys revoke", data_dir, config) as (database, _), reported("keys revoke", LookupError):
        if not (key.isascii() and key.isprintable() and revoke_key(database, key)):
            raise LookupError(f"{_place(database)} holds no key with that id; see `warmline keys list`")
    let_gateways_notice()
    typer.echo("Revoked.", err=True)


@keys.command()
def reset(data_dir: DataDir = None, config: Config = None) -> None:
    """Let a gateway that has lost all its keys start without any, as a new one does."""
    from gateway.store.keys import stored_keys
    from gateway.store.marks import clear_marks

    with (
        _created("keys reset", data_dir, config) as (database, folder, _),
        reported("keys reset", LookupError),
    ):
        if stored_keys(database):
            raise LookupError(f"{_place(database)} holds keys, so every caller needs one")
        clear_marks(database, folder)
    typer.echo("Started without keys, the gateway will serve anyone who can reach it.", err=True)


def _supplied(database: "sqlalchemy.Engine", folder: Path, config: Path | None) -> list[dict[str, Any]]:
    """Each is labelled with the setting that it comes from."""
    from gateway.config.keys import supplied_keys
    from gateway.config.sources import load_settings
    from gateway.store.secret import generated_secret

    settings = load_settings({"data_dir": folder}, config, needs_replicas=False)
    secret = (
        settings.secret.get_secret_value().encode() if settings.secret else generated_secret(database, folder)
    )
    if secret is None:
        raise ValueError("the ids of supplied keys derive from the `secret`; give the gateway's settings")
    sources = {
        "(keys)": [key.get_secret_value() for key in settings.keys],
        "(keys_file)": settings.keys_file.read_text("utf-8-sig").splitlines() if settings.keys_file else [],
    }
    return [
        dict.fromkeys(_COLUMNS)
        | {"id": key.key_id, "tenant": key.tenant, "role": "admin" if key.admin else "client", "label": label}
        for label, lines in sources.items()
        for key in supplied_keys(lines, secret).values()
    ]


@contextmanager
def _created(
    command: str, data_dir: Path | None, config: Path | None
) -> Iterator[tuple["sqlalchemy.Engine", Path, "Settings"]]:
    from sqlalchemy.exc import SQLAlchemyError

    from gateway.config.settings import SettingsError
    from gateway.config.sources import load_settings
    from gateway.store.configured import open_configured_store
    from gateway.store.disk import reserve_lent
    from gateway.store.errors import StoreError, reason

    with reported(command, SettingsError, exit_code=2):
        settings = load_settings({"data_dir": data_dir} if data_dir else {}, config, needs_replicas=False)
        store = open_configured_store(settings)
    try:
        with reported(command, StoreError, OSError), reserve_lent(store.folder):
            try:
                yield store.database, store.folder, settings
            except SQLAlchemyError as error:
                raise StoreError(f"the store failed: {reason(error)}") from None
    finally:
        store.database.dispose()


def _place(database: "sqlalchemy.Engine") -> str:
    """Named in messages, since a key in another store than the gateway's protects nothing."""
    url = database.url
    return str(url.database) if url.drivername == "sqlite" else f"The database {url.database}"


def _time(at_s: float | None) -> str | None:
    from gateway.protocol.times import utc_time

    return None if at_s is None else utc_time(at_s)
