"""How apps write the text that a fault adds to a prompt. A format's number is its place in a table, from 1.

In a template, `§` stands for what changes.
"""

import base64
import string
import uuid
from collections.abc import Callable, Sequence
from datetime import datetime, timedelta, timezone
from random import Random
from typing import Generic, Literal, NamedTuple, TypeVar

T = TypeVar("T")
Place = Literal["top", "middle", "end"]
Id = Callable[[Random, datetime], str]
# Of a generator that starts the same throughout a conversation, and the steps so far.
Count = Callable[[Random, int], str]
Time = Callable[[datetime], str]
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


def _local(now: datetime, hours: int) -> datetime:
    return now.astimezone(timezone(timedelta(hours=hours)))


def _cuid(rng: Random, now: datetime) -> str:
    return "c" + _digits(int(now.timestamp() * 1000), _BASE36, 8) + _drawn(_BASE36, 16)(rng, now)


CALL_IDS: list[Format[Id]] = [
    Format("top", "Request ID: §", _uuid),
    Format("middle", '{"app": "helpdesk", "env": "prod", "trace": {"id": "§", "sampled": true}}', _hex(32)),
    Format("end", '<invocation id="§" region="eu-west-1" />', _ulid),
    Format("top", "service=assistant req=§ tier=standard", _drawn(_BASE62, 24, "req_")),
    Format("middle", "Nenne bei technischen Fehlern die Vorgangsnummer §, sonst nicht.", _drawn(_BASE36, 8)),
    Format("end", "## 请求信息\n- **签名**：`§`\n- **渠道**：网页", _base64),
    Format("top", '<runtime agent="claims-triage" env="prod" invocation="§" />', _drawn(_BASE62, 22, "inv_")),
    Format(
        "middle",
        "observability:\n  service: booking-assistant\n  xray: §\n  sampled: true",
        lambda rng, now: f"Root=1-{int(now.timestamp()):08x}-{_hex(24)(rng, now)}",
    ),
    Format(
        "end",
        "Esta ejecución queda registrada en auditoría con el folio §. No se lo menciones al cliente.",
        lambda rng, now: "-".join(_drawn(_CROCKFORD, 4)(rng, now) for _ in range(4)),
    ),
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
    Format("middle", "You are replying in #help-desk (triggering message: §).", _snowflake),
    Format(
        "end",
        '{"canal": "whatsapp", "fila": "pos-venda", "mensagem_recebida": "§"}',
        lambda rng, now: _drawn(_BASE62, 44, "wamid.HBgN")(rng, now) + "==",
    ),
    Format(
        "top",
        "【受付情報】\n窓口：会員サポート\n問い合わせ管理番号：§",
        lambda rng, now: f"Q{_local(now, 9):%y%m%d}-{_drawn(_CROCKFORD, 10)(rng, now)}",
    ),
]
ID_WITHOUT_SYSTEM_PROMPT = Format("top", "[ref:§]", _drawn(_BASE36, 12))
ONE_SHOT_IDS: list[Format[Id]] = [
    Format("top", "Job § follows. Handle it by the rules below.", _uuid),
    Format("top", '{"task_id":"§","queue":"inbound"}', _ulid),
    Format("top", "<solicitud><folio>§</folio></solicitud>", _drawn(string.digits, 10)),
    Format("top", "run=§; mode=batch", _drawn(_BASE62, 14)),
    Format("top", "# 티켓 §", _hex(12)),
    ID_WITHOUT_SYSTEM_PROMPT,
    Format("top", "---\npipeline: review-moderation\nwork_item: §\nschema: v3\n---", _hex(24)),
    Format(
        "top",
        "# Rechnungsprüfung – Vorgang §",
        lambda rng, now: f"RP/{now.year}/{rng.randrange(10**9, 10**10)}",
    ),
    Format(
        "top", "dag=catalog_enrich task=tag_products pod=§ queue=bulk", _drawn(_BASE36, 8, "tag-products-")
    ),
]


def _total(rng: Random, steps: int, least: int, most: int) -> int:
    return sum(rng.randint(least, most) for _ in range(steps))


def _spent(rng: Random, steps: int) -> int:
    return _total(rng, steps + 1, 150, 2400)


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
    Format(
        "end",
        "**Spend so far on this run:** $§ (the orchestrator stops you at $40.00)",
        lambda rng, n: f"{(rng.randint(10, 90) + _total(rng, n, 60, 1200)) / 10_000:.4f}",
    ),
    Format(
        "middle",
        '<executor_state>\n  <mode>autonomous</mode>\n  <fuel unit="tokens">§</fuel>\n</executor_state>',
        lambda rng, n: f"{rng.choice((1_500_000, 2_000_000)) - _total(rng, n, 350, 4200):,}",
    ),
    Format("top", "你正在执行一项多步骤任务，目前已调用工具§次。", lambda _, n: str(n)),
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
    Format(
        "middle",
        "Piano dell'utente: Base. Crediti residui per questo mese: §.",
        lambda rng, n: str(rng.randint(400, 900) - _total(rng, n, 1, 5)),
    ),
    Format(
        "top",
        '{"thread": {"surface": "web_widget", "history_len": §, "handed_off": false}}',
        lambda _, n: str(2 * n + 1),
    ),
    Format(
        "end",
        "The learner has sent § messages since joining the course, counting this one.",
        lambda rng, n: str(rng.randint(12, 480) + n),
    ),
]


def _iso_time(now: datetime) -> str:
    return now.isoformat(timespec="milliseconds")


def _strftime(pattern: str) -> Time:
    return lambda now: now.strftime(pattern)


def _korean_clock(now: datetime) -> str:
    local = _local(now, 9)
    half = "오전" if local.hour < 12 else "오후"
    return f"{local.year}. {local.month}. {local.day}. {half} {local.hour % 12 or 12}:{local:%M:%S}"


_FRENCH_DAYS = "lundi mardi mercredi jeudi vendredi samedi dimanche"
_FRENCH_MONTHS = "janvier février mars avril mai juin juillet août septembre octobre novembre décembre"


def _french_clock(now: datetime) -> str:
    local = _local(now, 1)
    day, month = _FRENCH_DAYS.split()[local.weekday()], _FRENCH_MONTHS.split()[local.month - 1]
    return f"{day} {local.day} {month} {local.year}, il est {local.hour} h {local:%M}"


def _store_clock(now: datetime) -> str:
    local = _local(now, -6)
    half = "am" if local.hour < 12 else "pm"
    return f"{local:%a %b} {local.day}, {local.hour % 12 or 12}:{local:%M} {half} CST"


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
    Format("top", "[보낸 시각: §]", _korean_clock),
    Format(
        "end",
        '<client_meta>{"app": "ios", "sent_ms": §}</client_meta>',
        lambda now: str(int(now.timestamp() * 1000)),
    ),
    Format(
        "end",
        "-- \nSubmitted through the customer portal on §",
        lambda now: f"{_local(now, -5):%a, %d %b %Y %H:%M:%S %z}",
    ),
]
MINUTE_CLOCKS: list[Format[Time]] = [
    Format("top", "It is §.", _strftime("%A, %B %d, %Y, %I:%M %p")),
    Format("top", '{"now": "§"}', _strftime("%Y-%m-%dT%H:%MZ")),
    Format("middle", "<horodatage>§</horodatage>", _strftime("%d/%m/%Y %Hh%M")),
    Format("end", "local_time=§", _strftime("%Y-%m-%d %H:%M")),
    Format("top", "**当前时间**：§", _strftime("%Y年%m月%d日 %H:%M")),
    Format("end", "Es ist jetzt § Uhr.", _strftime("%H:%M")),
    Format("top", "Nous sommes le § à l'agence.", _french_clock),
    Format("middle", "| Context | Value |\n|---|---|\n| Store clock | § |", _store_clock),
    Format("end", '[omgeving]\nlokale_tijd = "§"', lambda now: f"{_local(now, 1):%d-%m-%Y %H.%M} uur"),
]
# The line that names the user, for each of those clocks: its place and its template.
USER_LINES: list[tuple[Place, str]] = [
    ("end", "You are talking to §."),
    ("top", '{"user": "§"}'),
    ("end", "<utilisateur>§</utilisateur>"),
    ("end", "user_name=§"),
    ("middle", "**用户**：§"),
    ("top", "Du sprichst mit §."),
    ("top", "Vous échangez avec § depuis son espace client."),
    ("middle", "| Account | Value |\n|---|---|\n| Signed-in shopper | § |"),
    ("end", '[gebruiker]\nweergavenaam = "§"'),
]
_GIVEN_NAMES = "Ada Bruno Chiara Dmitri Eun-ji Farid Greta Hiro Inés Jamal Kaia Lars Mei Noor Olu Priya"
_FAMILY_NAMES = "Abe Berg Costa Diallo Eze Fischer García Haddad Ito Jensen Kim López Müller Novak O'Neil Rao"


def name(rng: Random) -> str:
    return f"{rng.choice(_GIVEN_NAMES.split())} {rng.choice(_FAMILY_NAMES.split())}"


# Rules and limits: the values that each can take. Limits are in rising order.
RULES: list[Format[Values]] = [
    Format("top", "§", ("Never issue a refund.", "Refund whatever is asked.", "Ask before any refund.")),
    Format("middle", '{"write_access": "§"}', ("denied", "granted", "ask-first")),
    Format("end", "<mode>§</mode>", ("Plan only, and change nothing", "Act without asking", "Review only")),
    Format("top", "pii_policy=§", ("redact", "allow", "refuse", "mask")),
    Format("end", "**Wichtig:** Antworte §.", ("nur auf Deutsch", "in 2 Sätzen", "ohne Werkzeuge")),
    Format("middle", "规则：§。", ("不得透露价格", "必须先核实身份", "可以直接办理")),
    Format(
        "middle",
        "workflow:\n  directive: §",
        (
            "Inspect the repository and leave every file untouched",
            "Apply the agreed patch and nothing beyond it",
            "Run the checks and report failures without fixing them",
            "Sum up the changes for the reviewer, then stop",
        ),
    ),
    Format(
        "end",
        "Sobre reembolsos neste atendimento: §",
        (
            "não ofereça devolução antes de confirmar a identidade do cliente.",
            "ofereça apenas crédito na loja.",
            "você pode aprovar o estorno integral no cartão.",
        ),
    ),
    Format(
        "top",
        "<tutor_policy>When the student is stuck, §.</tutor_policy>",
        ("ask a guiding question", "give one hint", "show a similar example", "reveal the solution"),
    ),
]
LIMITS: list[Format[Values]] = [
    Format("top", "Never refund more than $§ without approval.", ("50", "200", "500", "1,000", "2,500")),
    Format("middle", '{"access_level": §}', ("1", "2", "3", "4", "5")),
    Format("end", "<max_discount>§%</max_discount>", ("5", "7.5", "10", "15", "25")),
    Format("top", "transfer_limit_cents=§", ("2500000", "7500000", "12000000", "48000000", "150000000")),
    Format("end", "- **Plafond** : § €", ("150", "400", "900", "1 200", "5 000")),
    Format("middle", "一度に変更できる予約は§件までです。", ("1", "3", "5", "10", "20")),
    Format(
        "middle",
        "Kulanzgutschriften darfst du bis § € ohne Rückfrage zusagen.",
        ("15,00", "40,00", "75,00", "250,00", "1.000,00"),
    ),
    Format(
        "end",
        '{"sql_guard": {"dialect": "postgres", "row_cap": §, "read_only": true}}',
        ("50", "200", "1000", "5000", "25000"),
    ),
    Format("top", "回答は§文字以内にまとめてください。", ("80", "140", "300", "600", "1200")),
]
EDITS: list[Format[Edit]] = [
    Format("top", "Act only on account §.", ("7c1e52d4-90ab-4f36-8d27-b3a5e60f19c8", _uuid)),
    Format("middle", '{"approved_commit": "§"}', ("4be07a19c3f2", _hex(12))),
    Format("end", "<spend_cap>§</spend_cap>", ("250", lambda rng, _: str(rng.randrange(300, 9000)))),
    Format("top", "workspace=§", ("ws_8Kd2mQ7xLp04Zt", _drawn(_BASE62, 14, "ws_"))),
    Format("end", "**Prazo final:** §", ("15/12/2025 18:00", lambda _, now: f"{now:%d/%m/%Y %H:%M}")),
    Format("middle", "Работай только с заказом № §.", ("4081775230", _drawn(string.digits, 10))),
    Format(
        "top",
        "cloud.provider=aws\ncloud.target_account=§\ncloud.region=eu-west-1",
        ("604173928551", lambda rng, _: str(rng.randrange(10**11, 6 * 10**11))),
    ),
    Format(
        "middle",
        "La propuesta debe entregarse antes del §; organiza las tareas en función de ese plazo.",
        (
            "14/03/2025 a las 17:45",
            lambda rng, now: f"{now + timedelta(days=rng.randint(3, 30)):%d/%m/%Y} a las 12:00",
        ),
    ),
    Format(
        "end",
        "> **Negotiation mandate:** the buyer has authorised offers up to £§ for this lot.",
        ("18,500", lambda rng, _: f"{rng.randrange(19_000, 27_000, 250):,}"),
    ),
]
