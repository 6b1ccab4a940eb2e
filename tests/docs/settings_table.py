"""Write what is made from the gateway's settings: their table in the docs, and the chart's lists of names.

uv run python -m tests.docs.settings_table
"""

import ast
import inspect
import re
from itertools import pairwise
from pathlib import Path

from gateway.config.settings import RELOADED, Settings
from warmline.commands.gateway import gateway

ROOT = Path(__file__).parents[2]
PAGE, CHART_NAMES = ROOT / "docs/settings.md", ROOT / "k8s/warmline/files/settings.txt"
_HEADING = "| Setting | Flag | Default | Reloads | Meaning |\n|---|---|---|---|---|\n"


def descriptions():
    """The docstring under each field. Pydantic could read them too, but would at every start of a gateway."""
    [definition] = ast.parse(inspect.getsource(Settings)).body
    return {
        field.target.id: " ".join(after.value.value.split()).removesuffix(".")
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def flag(name):
    # A repeatable flag is in the singular.
    options = {name, name.removesuffix("s")} & inspect.signature(gateway).parameters.keys()
    return f"`--{options.pop().replace('_', '-')}`" if options else ""


def shown(default):
    match default:
        case bool():
            return str(default).lower()
        case int() | float():
            return f"{default:,.12g}" if default >= 10_000 else f"{default:g}"
        case str() | Path():
            return f"`{default}`"
    return ""


def table():
    meanings, fields = descriptions(), Settings.model_fields
    assert fields.keys() == meanings.keys(), f"these need a docstring: {fields.keys() - meanings.keys()}"
    rows = (
        (f"`{name}`", flag(name), shown(field.default), "yes" if name in RELOADED else "", meanings[name])
        for name, field in fields.items()
    )
    return _HEADING + "".join(f"| {' | '.join(row)} |\n".replace("  ", " ") for row in rows)


def files():
    page, found = re.subn(re.escape(_HEADING) + r"(\|.*\n)*", lambda _: table(), PAGE.read_text())
    assert found == 1
    lists = {CHART_NAMES: Settings.model_fields, CHART_NAMES.with_name("reloaded.txt"): RELOADED}
    return {PAGE: page} | {path: "".join(f"{name}\n" for name in names) for path, names in lists.items()}


if __name__ == "__main__":
    for path, text in files().items():
        path.write_text(text)
