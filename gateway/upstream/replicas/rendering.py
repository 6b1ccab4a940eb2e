"""Ask a replica what its model would read for a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx
import msgspec

T = TypeVar("T")
Messages = list[dict[str, Any]]

# Mistral's templates take only ids of nine characters.
_CALL_ID = "call00001"
TOOL_NAME, TOOL_ARGUMENTS = "look_up", '{"query": "a"}'


def said(role: str, text: str = "a") -> dict[str, Any]:
    return {"role": role, "content": text}


def tool(name: str = TOOL_NAME) -> dict[str, Any]:
    query = {"type": "string", "description": "The words to search for, as the user wrote them."}
    schema = {"type": "object", "properties": {"query": query, "limit": {"type": "integer"}}}
    description = "Search the records and return those that match best, newest first."
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def tool_round(
    result: str = "a", arguments: str = TOOL_ARGUMENTS, call_id: str = _CALL_ID, **more: str
) -> Messages:
    call = {"id": call_id, "type": "function", "function": {"name": TOOL_NAME, "arguments": arguments}}
    return [
        {**said("assistant", ""), "tool_calls": [call], **more},
        {**said("tool", result), "tool_call_id": call_id},
    ]


def shared_tokens(one: Sequence[int], other: Sequence[int]) -> int:
    pairs = enumerate(zip(one, other, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(one), len(other)))


class NotRendered(Exception):
    """The template refused the prompt, or the replica has no /tokenize."""

    def __init__(self, path: str, status: int, text: str = "") -> None:
        super().__init__(f"{path} answers {status}")
        self.status, self.text = status, text


class _Tokenized(msgspec.Struct):
    tokens: list[int]


class _Detokenized(msgspec.Struct):
    prompt: str


@dataclass(frozen=True, slots=True)
class Renderer:
    """Its methods raise `NotRendered`, or `httpx.RequestError` if the replica is away."""

    http: httpx.AsyncClient
    url: str
    model: str
    # In the place of the client's own.
    timeout_s: float | None = None

    async def ids(self, messages: Messages, **fields: Any) -> list[int]:
        return await self.tokenize(messages=messages, **fields)

    async def tokenize(self, **fields: Any) -> list[int]:
        """For `messages`, or a raw `prompt`."""
        return (await self._ask("/tokenize", fields, _Tokenized)).tokens

    async def text(self, ids: list[int]) -> str:
        return (await self._ask("/detokenize", {"tokens": ids}, _Detokenized)).prompt

    async def place(self, messages: Messages, index: int, **fields: Any) -> int | None:
        """The token at which a message's text starts, found by changing the text. None if it is left out."""
        changed = list(messages)
        changed[index] = {**messages[index], "content": "z"}
        one, other = await self.ids(messages, **fields), await self.ids(changed, **fields)
        return None if one == other else shared_tokens(one, other)

    async def keeps(self, messages: Messages, later: Messages, **fields: Any) -> bool:
        """Whether appending `later` leaves the prompt as it was, up to its last message's text.

        What follows that text is left out, as many templates open an answer otherwise than they repeat it.
        """
        before, after = await self.ids(messages, **fields), await self.ids(messages + later, **fields)
        return shared_tokens(before, after) >= (await self.place(messages, -1, **fields) or 0)

    async def _ask(self, path: str, fields: dict[str, Any], answer: type[T]) -> T:
        response = await self.http.post(
            self.url + path,
            content=msgspec.json.encode({"model": self.model, **fields}),
            headers={"content-type": "application/json"},
            timeout=self.timeout_s or self.http.timeout,
        )
        try:
            return msgspec.json.decode(response.raise_for_status().content, type=answer)
        except (httpx.HTTPStatusError, msgspec.DecodeError) as error:
            raise NotRendered(path, response.status_code, response.text) from error
