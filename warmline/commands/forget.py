"""`warmline forget`."""

from typing import Annotated

import typer

from warmline.commands.common import Config, DataDir, reported
from warmline.commands.ledger import let_gateways_notice, stored


def forget(
    tenant: Annotated[str, typer.Option(help="Whose records to delete.")],
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Delete a tenant's stored records and text for good, and give it a new cache salt. Its keys stay."""
    from gateway.ledger.deletion import forget_tenant

    if not tenant:
        raise typer.BadParameter("--tenant is empty")
    with stored("forget", data_dir, config) as (database, folder), reported("forget", OSError):
        deleted = forget_tenant(database, folder, tenant)
    lines = [f"Deleted {count:,} from {table}." for table, count in deleted.items()]
    let_gateways_notice()
    typer.echo("\n".join(lines) or f"Nothing was stored for {tenant!r}.")
    typer.echo(
        "It has a new cache salt, so no call reaches what engines and KV tiers have kept of it.", err=True
    )
