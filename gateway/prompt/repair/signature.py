"""How a history ends. The conversation tree only guesses which call another continues, and two users can say
the same. So text is retained only for a call that repeats an ending which no other history has had.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128_digest

from gateway.protocol.message import Message

_MIN_CHARS = 256


class Signature(NamedTuple):
    # A hash of the session and the last messages, and how many those are.
    ending: bytes
    messages: int
    has_results: bool
    # A hash of all that was sent.
    history: bytes


def signatures_of(session: str | None, client: Sequence[Message], sent: Sequence[Message]) -> list[Signature]:
    """One with the tool results, and one without, for a client that blanks them. A short history has none."""
    signatures, history = [], xxh3_128_digest(b"".join([message.spelling for message in sent]))
    for has_results in (True, False):
        said, chars = list[object](), 0
        for count, message in enumerate(reversed(client), 1):
            if has_results or message.role != "tool":
                said += message.spelling, message.call_ids
                chars += message.chars + sum(len(call_id or "") for call_id in message.call_ids)
            if chars >= _MIN_CHARS and message.role == "assistant":
                ending = xxh3_128_digest(msgspec.msgpack.encode([session, said]))
                signatures.append(Signature(ending, count, has_results, history))
                break
    return signatures
