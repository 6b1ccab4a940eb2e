"""`warmline usage`."""

import json
from typing import Annotated, Literal

import typer

from warmline.commands.common import AsJson, Config, DataDir, Key
from warmline.commands.ledger import Source, Url


def usage(
    by: Annotated[
        Literal["tenant", "model", "day", "cause"], typer.Option(help="A row for each.")
    ] = "tenant",
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's calls.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model's calls.")] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="DAY", help="The first day, in UTC: 2027-01-31, or 7d for a week ago."),
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="DAY", help="The last day, which is included.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100, help="How many turns and heads to list.")] = 5,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the rows as CSV.")] = False,
    data_dir: DataDir = None,
    config: Config = None,
    url: Url = None,
    key: Key = None,
) -> None:
    """Show who spent which tokens and prefill seconds, what the cache saved, and what text was removed."""
    from gateway.ledger.reports.text import usage_csv, usage_text

    if as_json and as_csv:
        raise typer.BadParameter("give --json or --csv, not both")
    source = Source("usage", data_dir, config, url, key)
    report = source.report("usage", by=by, tenant=tenant, model=model, since=since, until=until, limit=limit)
    if as_csv:
        typer.echo(usage_csv(report), nl=False)
    else:
        typer.echo(json.dumps(report, indent=2) if as_json else usage_text(report))
