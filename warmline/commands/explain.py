"""`warmline explain`."""

import json
from typing import Annotated

import typer

from warmline.commands.common import AsJson, Config, DataDir, Key
from warmline.commands.ledger import Source, Url


def explain(
    conversation: Annotated[
        str | None,
        typer.Argument(
            help="The gateway's id, or the name that the client gave. Without one, --transcript prints all.",
            show_default=False,
        ),
    ] = None,
    tenant: Annotated[str | None, typer.Option(help="Only this tenant's conversations.")] = None,
    limit: Annotated[
        int, typer.Option(min=1, max=100, help="How many to show of those that share a name.")
    ] = 10,
    as_json: AsJson = False,
    transcript: Annotated[
        bool,
        typer.Option("--transcript", help="Print what was said instead, as a JSON line for each branch."),
    ] = False,
    data_dir: DataDir = None,
    config: Config = None,
    url: Url = None,
    key: Key = None,
) -> None:
    """Show a conversation call by call, with the cause and remedy of each miss."""
    from gateway.ledger.reports.text import explain_text

    source = Source("explain", data_dir, config, url, key)
    if transcript:
        for chunk in source.read("transcript", conversation=conversation, tenant=tenant):
            typer.echo(chunk, nl=False)
    elif conversation is None:
        raise typer.BadParameter("give a conversation's id or name")
    else:
        report = source.report("explain", conversation=conversation, tenant=tenant, limit=limit)
        typer.echo(json.dumps(report, indent=2) if as_json else explain_text(report))
