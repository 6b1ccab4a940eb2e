"""The operator's model, behind any server that speaks OpenAI's Chat Completions."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import httpx
import msgspec

from bench.errors import BenchError
from bench.measure.client import CALL_LIMIT_S
from bench.recall.questions import Prompt

_T = TypeVar("_T")


class Reply(NamedTuple):
    text: str
    # Whether it ended at the limit on its tokens.
    is_cut_short: bool


class _Message(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]


class _Card(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    data: list[_Card]


def only_model(http: httpx.Client, url: str) -> str:
    names = [card.id for card in _fetch(http, f"{url}/v1/models", None, _Listing).data]
    if len(names) != 1:
        raise BenchError(f"{url} lists {len(names)} models; name one with --model: {', '.join(names[:20])}")
    return names[0]


def ask(http: httpx.Client, url: str, fields: Mapping[str, Any], prompt: Prompt) -> Reply:
    body = {**fields, "messages": prompt, "stream": False}
    choices = _fetch(http, f"{url}/v1/chat/completions", body, _Completion).choices
    if not choices:
        raise BenchError(f"{url} answered with no choice")
    return Reply(without_reasoning(choices[0].message.content or ""), choices[0].finish_reason == "length")


def without_reasoning(text: str) -> str:
    """A server with no reasoning parser leaves it in the answer, and it may weigh the wrong value first."""
    return text.rpartition("</think>")[2].partition("<think>")[0].strip()


def _fetch(http: httpx.Client, url: str, body: Mapping[str, Any] | None, kind: type[_T]) -> _T:
    # Were the server a Warmline gateway, it would otherwise edit both forms of a prompt.
    headers = {"x-warmline-policy": "observe"}
    try:
        response = http.request(
            "POST" if body else "GET", url, json=body, headers=headers, timeout=CALL_LIMIT_S
        )
        if not response.is_success:
            raise BenchError(
                f"{url} answered {response.status_code}: {' '.join(response.text.split())[:300]}"
            )
        return msgspec.json.decode(response.content, type=kind)
    except httpx.HTTPError as error:
        raise BenchError(f"{url} did not answer: {error}") from None
    except msgspec.DecodeError as error:
        raise BenchError(f"{url} did not answer as OpenAI's API does: {error}") from None
