"""`warmline forget`."""

from typing import Annotated

import typer

from warmline.commands.common import Config, DataDir, reported
from warmline.commands.ledger import let_gateways_notice, stored


def forget(
    tenant: Annotated[str, typer.Option(help="Whose records to delete.")],
    vacuum: Annotated[
        bool, typer.Option("--vacuum", help="Rewrite the database's files even if they are large.")
    ] = False,
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Delete a tenant's stored records and text for good, and give it a new cache salt. Its keys stay."""
    from gateway.ledger.write.deletion import forget_tenant

    if not tenant:
        raise typer.BadParameter("--tenant is empty")
    with stored("forget", data_dir, config) as (database, folder), reported("forget", OSError):
        deleted, is_rewritten = forget_tenant(database, folder, tenant, vacuum, let_gateways_notice)
    lines = [f"Deleted {count:,} from {table}." for table, count in deleted.items()]
    typer.echo("\n".join(lines) or f"Nothing was stored for {tenant!r}.")
    typer.echo(
        "It has a new cache salt, so no call reaches what engines and KV tiers have kept of it.", err=True
    )
    if not is_rewritten:
        typer.echo(
            "The database's files may still hold pieces of its text: they are too large or too busy to "
            "rewrite now, or the disk too full. Run this again with --vacuum at a quiet time.",
            err=True,
        )
