"""`warmline forget`."""

from typing import Annotated

import typer

from warmline.commands.common import Config, DataDir, reported
from warmline.commands.ledger import stored


def forget(
    tenant: Annotated[str, typer.Option(help="Whose records to delete.")],
    data_dir: DataDir = None,
    config: Config = None,
) -> None:
    """Delete a tenant's ledger rows, transcripts, responses and other text, for good. Its keys stay."""
    from gateway.ledger.deletion import forget_tenant

    if not tenant:
        raise typer.BadParameter("--tenant is empty")
    with stored("forget", data_dir, config) as (database, folder), reported("forget", OSError):
        deleted = forget_tenant(database, folder, tenant)
    lines = [f"Deleted {count:,} from {table}." for table, count in deleted.items()]
    typer.echo("\n".join(lines) or f"Nothing was stored for {tenant!r}.")
