"""`warmline budgets`."""

import json

import typer

from warmline.commands.admin import Failure, gateway_url
from warmline.commands.common import AsJson, Config, Gateway, Key, reported
from warmline.commands.ledger import Source
from warmline.commands.table import table

_AMOUNTS = ("limit", "used", "left")


def budgets(url: Gateway = None, key: Key = None, config: Config = None, as_json: AsJson = False) -> None:
    """Show what each tenant has used of its budgets, and what is left, as a running gateway knows it."""
    with reported("budgets", Failure):
        url = gateway_url(url, config)
    rows = Source("budgets", None, None, url, key).report("budgets").get("budgets", [])
    if as_json:
        typer.echo(json.dumps(rows, indent=2))
    elif not rows:
        typer.echo("No tenant has a budget.", err=True)
    else:
        shown = [row | {name: _amount(row["budget"], row[name]) for name in _AMOUNTS} for row in rows]
        typer.echo(table(("tenant", "budget", *_AMOUNTS, "resets"), shown))


def _amount(budget: str, value: float) -> str:
    return f"{value:,.0f}" if budget.startswith("tokens") else f"{value:,.2f}"
