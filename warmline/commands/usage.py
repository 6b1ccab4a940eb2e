"""`warmline usage`."""

import json
from typing import Annotated

import typer

from warmline.commands.common import AsJson, Config, DataDir, Key
from warmline.commands.ledger import Source, Url


def usage(
    by: Annotated[
        str,
        typer.Option(
            metavar="NAMES",
            help="A row for each tenant, key, model, day, month or cause. Join several with commas.",
        ),
    ] = "tenant",
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's calls.")] = None,
    model: Annotated[str | None, typer.Option(help="Only this model's calls.")] = None,
    since: Annotated[
        str | None,
        typer.Option(metavar="DAY", help="The first day, in UTC: 2027-01-31, or 7d for a week ago."),
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="DAY", help="The last day, which is included.")] = None,
    limit: Annotated[int, typer.Option(min=1, max=100, help="How many turns, heads and misses to list.")] = 5,
    gpu_hour_price: Annotated[
        float | None,
        typer.Option(
            min=0, metavar="PRICE", help="Price all GPU seconds at this, and not at the recorded prices."
        ),
    ] = None,
    as_json: AsJson = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print the rows as CSV.")] = False,
    with_idle: Annotated[
        bool, typer.Option("--idle", help="Add the idle time to the CSV, as the tenant _idle.")
    ] = False,
    data_dir: DataDir = None,
    config: Config = None,
    url: Url = None,
    key: Key = None,
) -> None:
    """Show who spent which tokens and GPU seconds, what the cache saved, and what text was removed."""
    from gateway.ledger.reports.spreadsheet import usage_csv
    from gateway.ledger.reports.text import usage_text

    if as_json and as_csv:
        raise typer.BadParameter("give --json or --csv, not both")
    if with_idle and not (as_csv and "tenant" in by):
        raise typer.BadParameter("--idle needs --csv, and `tenant` in --by")
    source = Source("usage", data_dir, config, url, key)
    scope = {"tenant": tenant, "model": model, "since": since, "until": until, "limit": limit}
    report = source.report("usage", by=by, gpu_hour_price=gpu_hour_price, **scope)
    if as_csv:
        typer.echo(usage_csv(report, with_idle), nl=False)
    elif as_json:
        typer.echo(json.dumps(report, indent=2))
    else:
        misses = source.report("misses", **scope)["misses"] if "cause" in by else []
        typer.echo(usage_text(report, misses))
