"""Tell a choice's tool calls apart, however a server numbers them, and give each piece OpenAI's form.

In that form the calls count from 0, and a call's first piece alone has its id and type. Other servers put
every call at one index or at none, leave ids out, and repeat the id or the name on each piece.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from gateway.protocol.chunk import CallDelta, FunctionDelta
from gateway.protocol.jsontext import is_whole_object


@dataclass(slots=True)
class _Call:
    index: int
    id: str
    # The server's own.
    given_id: str | None
    name: str = ""
    arguments: list[str] = field(default_factory=list)
    # An id or a name that came after the call had begun. Only a later piece shows if it starts another.
    next_id: str | None = None
    next_name: str = ""


class ToolCalls:
    def __init__(self, tool_names: Collection[str]) -> None:
        self._tool_names = tool_names
        self._calls: list[_Call] = []
        self._ids: set[str] = set()
        # By the server's index, the call that it last wrote to. By that and the server's id, each call.
        self._latest: dict[int | None, _Call] = {}
        self._identified: dict[tuple[int | None, str], _Call] = {}

    def joined(self) -> list[dict[str, Any]]:
        functions = ({"name": call.name, "arguments": "".join(call.arguments)} for call in self._calls)
        return [
            {"id": call.id, "type": "function", "function": function}
            for call, function in zip(self._calls, functions, strict=True)
        ]

    def add_whole(self, piece: CallDelta) -> bool:
        """Take a call of a reply that is not streamed. True if it had to be changed."""
        call, function = self._open(piece.id), piece.function or FunctionDelta()
        call.name, call.arguments = function.name or "", [function.arguments or ""]
        is_changed = (piece.id, piece.type) != (call.id, "function")
        piece.index, piece.id, piece.type = call.index, call.id, "function"
        return is_changed

    def add_piece(self, piece: CallDelta) -> bool:
        """Take a piece of a stream. True if it had to be changed."""
        place, given_id, function = piece.index, piece.id or None, piece.function or FunctionDelta()
        name, arguments = function.name or "", function.arguments or ""
        call = self._identified.get((place, given_id or "")) or self._latest.get(place)
        if call is None and place is None and not name and self._calls:
            call = self._calls[-1]
        if call is None or self._starts_another(call, given_id, name, arguments):
            if call:
                given_id, name = given_id or call.next_id, name or call.next_name
                call.next_id, call.next_name = None, ""
            call = self._open(given_id)
            new_id: str | None = call.id
        else:
            new_id, (name, arguments) = None, _news(call, given_id, name, arguments)
        call.name += name
        if arguments:
            call.arguments.append(arguments)
        self._latest[place] = call
        if call.given_id:
            self._identified[place, call.given_id] = call
        before = piece.index, piece.id or None, piece.type, function.name or "", function.arguments or ""
        piece.index, piece.id, piece.type = call.index, new_id, "function" if new_id else piece.type
        piece.function = FunctionDelta(name or None, arguments)
        return before != (piece.index, piece.id, piece.type, name, arguments)

    def _open(self, given_id: str | None) -> _Call:
        call_id = given_id if given_id and given_id not in self._ids else f"call_{uuid4().hex[:24]}"
        self._ids.add(call_id)
        self._calls.append(_Call(len(self._calls), call_id, given_id))
        return self._calls[-1]

    def _starts_another(self, call: _Call, given_id: str | None, name: str, arguments: str) -> bool:
        if not (call.name and (name or call.next_name)):
            return False
        given_id = given_id or call.next_id
        if name and given_id and call.given_id and given_id != call.given_id:
            return True
        if name and name != call.name:
            # Before its arguments a name may come in parts, unless both are the names of tools.
            names = self._tool_names
            return bool(call.arguments) or (
                call.name in names and name in names and call.name + name not in names
            )
        is_next = arguments.lstrip().startswith("{") and is_whole_object(call.arguments)
        return is_next and not _is_repeat(call, given_id, name, arguments)


def _news(call: _Call, given_id: str | None, name: str, arguments: str) -> tuple[str, str]:
    """What a piece adds to the name and the arguments of the call that it continues."""
    call.given_id = call.given_id or given_id
    if _is_repeat(call, given_id, name, arguments):
        return "", ""
    if arguments.strip():
        call.next_id, call.next_name = None, ""
    elif call.name:
        call.next_id = given_id if given_id and given_id != call.given_id else call.next_id
        call.next_name = name if name and call.arguments else call.next_name
    return "" if name == call.name else name, arguments


def _is_repeat(call: _Call, given_id: str | None, name: str, arguments: str) -> bool:
    """Whether the piece is the whole call again, under its id."""
    is_same = bool(given_id) and (given_id, name) == (call.given_id, call.name)
    return (
        is_same
        and arguments.endswith("}")
        and arguments == "".join(call.arguments)
        and is_whole_object([arguments])
    )
