"""Tell a settings file that was cut short from one that was edited. The first lines of YAML are YAML too."""

from collections.abc import Iterator, Mapping
from typing import Any

_LIMITS = ("tenants", "tenant_defaults")
# YAML's own mark for the end of a document.
END_MARK = "..."


def lost_limit(before: Mapping[str, Any], after: Mapping[str, Any], text: str) -> str | None:
    """The first tenant's setting that `after` lacks, if its `text` stops where `before` went on."""
    lines = text.strip().splitlines()
    if not lines or lines[-1] == END_MARK or lines[0].startswith("{"):
        return None
    old, new = dict(_entries(before)), dict(_entries(after))
    if not old or not new or next(reversed(old)) in new:
        return None
    last = next(reversed(new))
    is_emptied = new[last] == {} and old.get(last) != {}
    stops_in_a_line = text[-1] not in "\n}]"
    if not (stops_in_a_line or (last in old and not is_emptied)):
        return None
    return next((".".join(path) for path in old if path[0] in _LIMITS and path not in new), None)


def _entries(values: Mapping[Any, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each name at any depth, in the file's order."""
    for name, value in values.items():
        yield (path := (*above, str(name))), value
        if isinstance(value, dict):
            yield from _entries(value, path)
