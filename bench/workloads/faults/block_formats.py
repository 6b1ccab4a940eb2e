"""How apps lay out memories and retrieved passages in a prompt."""

import json
import textwrap
from collections.abc import Callable, Sequence

from bench.workloads.faults.formats import Format

Layout = Callable[[Sequence[str]], str]
# With the sentences to draw its items from.
Block = tuple[Layout, Sequence[str]]

# Each `/` separates choices, of which a user has one.
_ENGLISH_FACTS = [
    "Prefers {an aisle/a window/an exit row} seat on {long/short/overnight} flights",
    "Lives in {Denver/Leeds/Porto/Osaka/Nairobi} and moved there in {2016/2019/2021/2024}",
    "Is allergic to {peanuts/shellfish/penicillin/cats}",
    "Works as a {nurse/data engineer/teacher/surveyor} on a team of {4/9/12/30}",
    "Wants {short/detailed/step-by-step} answers without {emoji/jargon/small talk}",
    "Has {two/three/four} children, the youngest aged {2/5/8/11}",
    "Pays by {credit card/gift card/bank transfer} when possible",
    "Is learning {Rust/Italian/the cello/to sail} on {Mondays/weekends}",
    "Cannot be reached before {8:00/9:30/11:00} on {weekdays/Fridays}",
    "Uses {a ThinkPad/a MacBook/an iPad} with {large text/dark mode/a screen reader}",
    "Complained about {a lost bag/a late refund/a double charge} in {March/July/October}",
    "Visits {a sister/old friends/a client} in {Boston/Lyon/Seoul} every {month/spring/year}",
]
_SPANISH_FACTS = [
    "Prefiere viajar {de mañana/de noche/entre semana}",
    "Vive en {Sevilla/Quito/Rosario/Puebla} desde {2015/2018/2022}",
    "No come {carne/gluten/lácteos}",
    "Trabaja como {abogada/cocinero/contable} en una empresa de {8/40/200} personas",
    "Quiere respuestas {breves/detalladas/con ejemplos}",
    "Tiene {un perro/dos gatos/un loro} desde hace {3/6/10} años",
    "Suele pagar con {tarjeta/transferencia/puntos}",
    "Estudia {alemán/piano/estadística} los {martes/sábados}",
    "No atiende llamadas después de las {18:00/20:30/22:00}",
    "Usa un móvil {Android/antiguo/de empresa}",
    "Pidió un reembolso en {enero/mayo/agosto}",
    "Visita a {su madre/sus nietos/un socio} cada {mes/verano}",
]


def _bullets(items: Sequence[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _numbered(items: Sequence[str]) -> str:
    return "\n".join(f"{number}. {item}" for number, item in enumerate(items, 1))


def _tagged(tag: str) -> Layout:
    return lambda items: "\n".join(f"  <{tag}>{item}</{tag}>" for item in items)


def _keyed(key: str) -> Layout:
    return lambda items: "\n".join(f"{key}={item}" for item in items)


def _array(items: Sequence[str]) -> str:
    return json.dumps(items, indent=2, ensure_ascii=False)


def _cited(items: Sequence[str]) -> str:
    return "\n\n".join(f"[{number}] {item}" for number, item in enumerate(items, 1))


def _records(items: Sequence[str]) -> str:
    return json.dumps([{"rank": n, "text": item} for n, item in enumerate(items, 1)], ensure_ascii=False)


def _memory_json(items: Sequence[str]) -> str:
    return json.dumps([{"kind": "semantic", "fact": item} for item in items], indent=2, ensure_ascii=False)


def _memory_table(items: Sequence[str]) -> str:
    rows = [f"| {rank} | {item} |" for rank, item in enumerate(items, 1)]
    return "\n".join(["| Rang | Notiz |", "|---|---|", *rows])


def _passage_yaml(items: Sequence[str]) -> str:
    return "\n".join(
        f"  - ref: kb{n}\n    body: >-\n" + textwrap.indent(textwrap.fill(item, 88), " " * 6)
        for n, item in enumerate(items, 1)
    )


def _passage_xml(items: Sequence[str]) -> str:
    return "\n".join(
        f'  <hit cite="S{n}" words="{len(item.split())}">\n    <excerpt>{item}</excerpt>\n  </hit>'
        for n, item in enumerate(items, 1)
    )


def _fragments(items: Sequence[str]) -> str:
    return "\n\n".join(f"=== Фрагмент {n} ===\n«{item}»" for n, item in enumerate(items, 1))


MEMORIES: list[Format[Block]] = [
    Format("end", "## What you know about the user\n§", (_bullets, _ENGLISH_FACTS)),
    Format("top", "<memories>\n§\n</memories>", (_tagged("memory"), _ENGLISH_FACTS)),
    Format("middle", "Saved facts, as JSON:\n§", (_array, _ENGLISH_FACTS)),
    Format("end", "Recuerdos del usuario, por relevancia:\n§", (_numbered, _SPANISH_FACTS)),
    Format("top", "[perfil]\n§", (_keyed("dato"), _SPANISH_FACTS)),
    Format("middle", "From earlier chats you remember:\n§", ("\n".join, _ENGLISH_FACTS)),
    Format(
        "middle",
        "Recalled from the profile store, best match first:\n```json\n§\n```",
        (_memory_json, _ENGLISH_FACTS),
    ),
    Format("end", "### Notizen aus früheren Gesprächen\n§", (_memory_table, _ENGLISH_FACTS)),
    Format(
        "top",
        "From earlier chats you have picked up the following: §. Bring these up only when they help.",
        ("; ".join, _ENGLISH_FACTS),
    ),
]
_ENGLISH_SENTENCES = [
    "{Refunds/Upgrades/Claims/Exports} are {reviewed/settled/logged} within {2/5/14/30} {hours/days}.",
    "{Members/Guests/Admins/Partners} may {change/cancel/share} {a booking/an order/a plan} {once/online}.",
    "If the {receipt/token/label} is {lost/expired/damaged}, ask the {desk/owner/carrier} for another.",
    "The {spring/revised/regional} {tariff/handbook/release} {raises/drops} the fee of ${15/40/75/120}.",
    "See section {2/3/7/9}.{1/4/6} for {exceptions/examples/deadlines} in {Canada/Japan/the EU/Brazil}.",
    "{Most/Some/Few} {delays/errors/disputes} come from {weather/old settings/missing papers/late payment}.",
]
_GERMAN_SENTENCES = [
    "{Anträge/Erstattungen/Umbuchungen} werden binnen {2/5/14/30} Tagen {geprüft/bearbeitet/bestätigt}.",
    "{Gäste/Mitglieder/Firmen} können {Buchungen/Tarife/Daten} {online/am Schalter/telefonisch} ändern.",
    "Fehlt {der Beleg/die Karte/der Ausweis}, hilft {die Zentrale/der Partner/die Filiale} weiter.",
    "Seit {März/Juni/Oktober} {entfällt/gilt/sinkt} die Gebühr von {15/40/75/120} Euro.",
    "Abschnitt {2/3/7/9}.{1/4/6} nennt {Ausnahmen/Fristen/Beispiele} für {Österreich/Kanada/Japan}.",
]
PASSAGES: list[Format[Block]] = [
    Format("end", "Use these sources if they help:\n\n§", (_cited, _ENGLISH_SENTENCES)),
    Format("top", "<documents>\n§\n</documents>", (_tagged("document"), _ENGLISH_SENTENCES)),
    Format("middle", '{"search_results": §}', (_records, _ENGLISH_SENTENCES)),
    Format("end", "## Auszüge aus der Wissensdatenbank\n§", ("\n\n---\n\n".join, _GERMAN_SENTENCES)),
    Format("middle", "§", (_keyed("kontext"), _GERMAN_SENTENCES)),
    Format("top", 'Context:\n"""\n§\n"""', ("\n\n".join, _ENGLISH_SENTENCES)),
    Format("end", "grounding:\n  index: help-center\n  matches:\n§", (_passage_yaml, _ENGLISH_SENTENCES)),
    Format("middle", '<kb_lookup engine="hybrid">\n§\n</kb_lookup>', (_passage_xml, _ENGLISH_SENTENCES)),
    Format(
        "top",
        "Выдержки из базы знаний:\n\n§\n\nСсылайся на номер фрагмента.",
        (_fragments, _ENGLISH_SENTENCES),
    ),
]
