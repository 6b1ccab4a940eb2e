"""How apps write the text that a fault adds to a prompt. A format's number is its place in a table, from 1.

In a template, `§` stands for what changes.
"""

import base64
import json
import string
import uuid
from collections.abc import Callable, Sequence
from datetime import datetime
from random import Random
from typing import Generic, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Place = Literal["top", "middle", "end"]
Id = Callable[[Random, datetime], str]
# Of a generator that starts the same throughout a conversation, and the steps so far.
Count = Callable[[Random, int], str]
Time = Callable[[datetime], str]
Layout = Callable[[Sequence[str]], str]
# With the sentences to draw its items from.
Block = tuple[Layout, Sequence[str]]
Values = Sequence[str]
# The value that every conversation starts with, and the one that it ends with.
Edit = tuple[str, Id]

_BASE36 = string.digits + string.ascii_lowercase
_BASE62 = _BASE36 + string.ascii_uppercase
_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"


class Format(NamedTuple, Generic[T]):
    place: Place
    template: str
    # What fills the template.
    source: T


def _digits(number: int, alphabet: str, width: int) -> str:
    return "".join(alphabet[number // len(alphabet) ** n % len(alphabet)] for n in reversed(range(width)))


def _drawn(alphabet: str, width: int, prefix: str = "") -> Id:
    return lambda rng, _: prefix + "".join(rng.choices(alphabet, k=width))


def _uuid(rng: Random, _: datetime) -> str:
    return str(uuid.UUID(int=rng.getrandbits(128), version=4))


def _ulid(rng: Random, now: datetime) -> str:
    return _digits(int(now.timestamp() * 1000) << 80 | rng.getrandbits(80), _CROCKFORD, 26)


def _hex(width: int) -> Id:
    return lambda rng, _: f"{rng.getrandbits(4 * width):0{width}x}"


def _base64(rng: Random, _: datetime) -> str:
    return base64.b64encode(rng.randbytes(16)).decode()


def _traceparent(rng: Random, now: datetime) -> str:
    return f"00-{_hex(32)(rng, now)}-{_hex(16)(rng, now)}-01"


def _snowflake(rng: Random, now: datetime) -> str:
    return str(int(now.timestamp() * 1000) << 22 | rng.getrandbits(22))


def _cuid(rng: Random, now: datetime) -> str:
    return "c" + _digits(int(now.timestamp() * 1000), _BASE36, 8) + _drawn(_BASE36, 16)(rng, now)


CALL_IDS: list[Format[Id]] = [
    Format("top", "Request ID: §", _uuid),
    Format("middle", '{"app": "helpdesk", "env": "prod", "trace": {"id": "§", "sampled": true}}', _hex(32)),
    Format("end", '<invocation id="§" region="eu-west-1" />', _ulid),
    Format("top", "service=assistant req=§ tier=standard", _drawn(_BASE62, 24, "req_")),
    Format("middle", "Nenne bei technischen Fehlern die Vorgangsnummer §, sonst nicht.", _drawn(_BASE36, 8)),
    Format("end", "## 请求信息\n- **签名**：`§`\n- **渠道**：网页", _base64),
]
TURN_IDS: list[Format[Id]] = [
    Format("top", "You are replying to message § in the support channel.", _snowflake),
    Format("end", '```json\n{\n  "channel": "web",\n  "message_id": "§"\n}\n```', _cuid),
    Format(
        "middle",
        "<contexte>\n  <idMessage>§</idMessage>\n</contexte>",
        lambda rng, now: _uuid(rng, now).upper(),
    ),
    Format("top", "traceparent=§", _traceparent),
    Format("end", "今回のメッセージIDは§です。", _drawn(_BASE62 + "_-", 21)),
    Format("middle", "| Поле | Значение |\n|---|---|\n| Обращение | #§ |", _hex(7)),
]
ONE_SHOT_IDS: list[Format[Id]] = [
    Format("top", "Job § follows. Handle it by the rules below.", _uuid),
    Format("top", '{"task_id":"§","queue":"inbound"}', _ulid),
    Format("top", "<solicitud><folio>§</folio></solicitud>", _drawn(string.digits, 10)),
    Format("top", "run=§; mode=batch", _drawn(_BASE62, 14)),
    Format("top", "# 티켓 §", _hex(12)),
    # The fault sends this one with no system message.
    Format("top", "[ref:§]", _drawn(_BASE36, 12)),
]


def _spent(rng: Random, steps: int) -> int:
    return sum(rng.randint(150, 2400) for _ in range(steps + 1))


CALL_COUNTERS: list[Format[Count]] = [
    Format("top", "This is step § of at most 250.", lambda _, n: str(n + 1)),
    Format(
        "end",
        "<budget><tokens_left>§</tokens_left></budget>",
        lambda rng, n: f"{900_000 - _spent(rng, n):,}",
    ),
    Format("middle", '{"agent": "main", "iteration": §, "retries": 0}', lambda _, n: str(n)),
    Format("top", "seq=§ shard=3", lambda rng, n: f"{rng.randrange(90_000) + n:06d}"),
    Format(
        "end",
        "**Bisher verbraucht:** § Token",
        lambda rng, n: f"{_spent(rng, n):,}".replace(",", "."),
    ),
    Format("middle", "剩余调用次数：§次", lambda _, n: str(300 - n)),
]
TURN_COUNTERS: list[Format[Count]] = [
    Format("top", "Turn §", lambda _, n: str(n + 1)),
    Format("middle", "Al usuario le quedan § mensajes en su plan de hoy.", lambda _, n: str(100 - n)),
    Format("end", '{"session":{"history_length":§,"locale":"en-US"}}', lambda _, n: str(2 * n + 1)),
    Format("top", '<state turn="§" mode="chat"/>', lambda _, n: f"{n + 1:03d}"),
    Format("end", "session_cost_usd=§", lambda rng, n: f"{_spent(rng, n) / 100_000:.4f}"),
    Format(
        "middle",
        "### Utilisation\n- Crédits restants : §",
        lambda rng, n: f"{500_000 - _spent(rng, n):,}".replace(",", "\u202f"),
    ),
]


def _iso_time(now: datetime) -> str:
    return now.isoformat(timespec="milliseconds")


def _strftime(pattern: str) -> Time:
    return lambda now: now.strftime(pattern)


CLOCKS: list[Format[Time]] = [
    Format("top", "Current time: §", _strftime("%Y-%m-%d %H:%M:%S")),
    Format("top", "Current time: §", _iso_time),
]
QUESTION_TIMES: list[Format[Time]] = [
    Format("top", "[§]", _strftime("%a %Y-%m-%d %H:%M:%S UTC")),
    Format("end", "<environment>\n<now>§</now>\n</environment>", _iso_time),
    Format("top", '{"sent_at": §, "client": "ios"}', lambda now: str(int(now.timestamp() * 1000))),
    Format("end", "(Gesendet am § Uhr)", _strftime("%d.%m.%Y um %H:%M:%S")),
    Format("top", "現在時刻=§", _strftime("%Y年%m月%d日 %H時%M分%S秒")),
    Format("end", "---\n*It is now §.*", _strftime("%A, %B %d, %Y at %I:%M:%S %p")),
]
MINUTE_CLOCKS: list[Format[Time]] = [
    Format("top", "It is §.", _strftime("%A, %B %d, %Y, %I:%M %p")),
    Format("top", '{"now": "§"}', _strftime("%Y-%m-%dT%H:%MZ")),
    Format("middle", "<horodatage>§</horodatage>", _strftime("%d/%m/%Y %Hh%M")),
    Format("end", "local_time=§", _strftime("%Y-%m-%d %H:%M")),
    Format("top", "**当前时间**：§", _strftime("%Y年%m月%d日 %H:%M")),
    Format("end", "Es ist jetzt § Uhr.", _strftime("%H:%M")),
]
# The line that names the user, for each of those clocks: its place and its template.
USER_LINES: list[tuple[Place, str]] = [
    ("end", "You are talking to §."),
    ("top", '{"user": "§"}'),
    ("end", "<utilisateur>§</utilisateur>"),
    ("end", "user_name=§"),
    ("middle", "**用户**：§"),
    ("top", "Du sprichst mit §."),
]
_GIVEN_NAMES = "Ada Bruno Chiara Dmitri Eun-ji Farid Greta Hiro Inés Jamal Kaia Lars Mei Noor Olu Priya"
_FAMILY_NAMES = "Abe Berg Costa Diallo Eze Fischer García Haddad Ito Jensen Kim López Müller Novak O'Neil Rao"


def name(rng: Random) -> str:
    return f"{rng.choice(_GIVEN_NAMES.split())} {rng.choice(_FAMILY_NAMES.split())}"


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


MEMORIES: list[Format[Block]] = [
    Format("end", "## What you know about the user\n§", (_bullets, _ENGLISH_FACTS)),
    Format("top", "<memories>\n§\n</memories>", (_tagged("memory"), _ENGLISH_FACTS)),
    Format("middle", "Saved facts, as JSON:\n§", (_array, _ENGLISH_FACTS)),
    Format("end", "Recuerdos del usuario, por relevancia:\n§", (_numbered, _SPANISH_FACTS)),
    Format("top", "[perfil]\n§", (_keyed("dato"), _SPANISH_FACTS)),
    Format("middle", "From earlier chats you remember:\n§", ("\n".join, _ENGLISH_FACTS)),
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
]

# Rules and limits: the values that each can take. Limits are in rising order.
RULES: list[Format[Values]] = [
    Format("top", "§", ("Never issue a refund.", "Refund whatever is asked.", "Ask before any refund.")),
    Format("middle", '{"write_access": "§"}', ("denied", "granted", "ask-first")),
    Format("end", "<mode>§</mode>", ("Plan only, and change nothing", "Act without asking", "Review only")),
    Format("top", "pii_policy=§", ("redact", "allow", "refuse", "mask")),
    Format("end", "**Wichtig:** Antworte §.", ("nur auf Deutsch", "in 2 Sätzen", "ohne Werkzeuge")),
    Format("middle", "规则：§。", ("不得透露价格", "必须先核实身份", "可以直接办理")),
]
LIMITS: list[Format[Values]] = [
    Format("top", "Never refund more than $§ without approval.", ("50", "200", "500", "1,000", "2,500")),
    Format("middle", '{"access_level": §}', ("1", "2", "3", "4", "5")),
    Format("end", "<max_discount>§%</max_discount>", ("5", "7.5", "10", "15", "25")),
    Format("top", "transfer_limit_cents=§", ("2500000", "7500000", "12000000", "48000000", "150000000")),
    Format("end", "- **Plafond** : § €", ("150", "400", "900", "1 200", "5 000")),
    Format("middle", "一度に変更できる予約は§件までです。", ("1", "3", "5", "10", "20")),
]
EDITS: list[Format[Edit]] = [
    Format("top", "Act only on account §.", ("7c1e52d4-90ab-4f36-8d27-b3a5e60f19c8", _uuid)),
    Format("middle", '{"approved_commit": "§"}', ("4be07a19c3f2", _hex(12))),
    Format("end", "<spend_cap>§</spend_cap>", ("250", lambda rng, _: str(rng.randrange(300, 9000)))),
    Format("top", "workspace=§", ("ws_8Kd2mQ7xLp04Zt", _drawn(_BASE62, 14, "ws_"))),
    Format("end", "**Prazo final:** §", ("15/12/2025 18:00", lambda _, now: f"{now:%d/%m/%Y %H:%M}")),
    Format("middle", "Работай только с заказом № §.", ("4081775230", _drawn(string.digits, 10))),
]
