"""Writes the gateway's table of calendar words from Unicode's CLDR: `python -m tests.generators.cldr_words`.

Reading every locale takes seconds and hundreds of megabytes, which a gateway should not spend at start-up.
"""

import json
from collections import defaultdict
from itertools import pairwise

import regex
from babel import Locale, localedata
from babel.core import get_cldr_version
from babel.dates import tokenize_pattern

from gateway.prompt.repair.calendar_words import TABLE, spell

# Zones' full names in every language would take megabytes.
ZONE_LANGUAGES = ["en", "de", "es", "fr", "it", "ja", "ko", "pt", "ru", "vi", "zh", "zh_Hant"]


def names(table):
    for context in ("format", "stand-alone"):
        for width in ("abbreviated", "wide"):
            yield from table[context][width].values()


def literals(pattern):
    """Each literal of a pattern, with the letters of the fields before and after it."""
    tokens = [("field", "^"), *tokenize_pattern(str(getattr(pattern, "pattern", pattern))), ("field", "$")]
    for (before, (kind, text)), (_, after) in pairwise(pairwise(tokens)):
        if kind == "chars":
            yield before[1][0], text, after[1][0]


def with_affixes(locale):
    """Months and weekdays with the letters that a pattern sets right against them, as Hebrew does "in"."""
    tables = {"MMM": ("month", locale.months), "EEE": ("weekday", locale.days)}
    for pattern in locale.date_formats.values():
        for prefix, field, suffix in regex.findall(r"(\w*)%\((MMM|EEE)\w*\)s(\w*)", pattern.format):
            kind, table = tables[field]
            yield from ((kind, prefix + name + suffix) for name in names(table))


def words_of(locale):
    yield from with_affixes(locale)
    yield from (("month", name) for name in names(locale.months))
    yield from (("weekday", name) for name in names(locale.days))
    # "In the evening" is ordinary text, except where clocks are written with it.
    all_periods = locale.language == "zh" or any("B" in p.pattern for p in locale.time_formats.values())
    for context in ("format", "stand-alone"):
        periods = locale.day_periods[context]["abbreviated"]
        yield from (("period", periods[key]) for key in periods if all_periods or key in ("am", "pm"))
    yield from (("glue", name) for name in [locale.eras["abbreviated"][1], locale.eras["wide"][1]])
    for pattern in locale.datetime_formats.values():
        yield from (("glue", text) for text in regex.split(r"\{\d\}", pattern.replace("'", "")))
    for pattern in locale.date_formats.values():
        for before, text, after in literals(pattern):
            yield "glue", text
            if before in "ydM" and after in "$Ec":
                yield "unit", text
    for pattern in locale.time_formats.values():
        for before, text, _ in literals(pattern):
            yield ("unit" if before in "ms" else "glue"), text
    yield "zone", locale.zone_formats["gmt"].replace("%s", "")
    widths = ["short", "long"] if str(locale) in ZONE_LANGUAGES else ["short"]
    for zone in [*locale.meta_zones.values(), *locale.time_zones.values()]:
        for width in widths:
            yield from (("zone", name) for name in zone.get(width, {}).values() if len(name) > 2)


def build():
    table = defaultdict(set)
    for identifier in localedata.locale_identifiers():
        for kind, text in words_of(Locale.parse(identifier)):
            key = spell(text)
            # A phrase such as "1 ka" would take the day out of another language's date.
            is_spoiler = kind == "period" and key[:1].isdigit()
            if any(character.isalpha() for character in key) and not is_spoiler:
                table[kind].add(key)
    return {kind: sorted(words) for kind, words in sorted(table.items())}


if __name__ == "__main__":
    source = f"Unicode CLDR {get_cldr_version()} (Unicode License v3), by python -m {__spec__.name}"
    lines = [
        f'"{kind}": {json.dumps("|".join(words), ensure_ascii=False)}' for kind, words in build().items()
    ]
    TABLE.write_text(f'{{\n"source": "{source}",\n' + ",\n".join(lines) + "\n}\n", encoding="utf-8")
