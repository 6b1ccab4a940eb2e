"""Anthropic's signed thinking, carried by the client as one opaque string, so that the gateway keeps none."""

import base64
import re

import msgspec
from msgspec import Struct

from gateway.protocol.chat import SIGNED

FIELD = "reasoning_signature"
# Several can be joined, as clients join the strings of a stream.
_SEALED = re.compile(rf"{re.escape(SIGNED)}([\w-]+=*)\.", re.ASCII)


class Thinking(Struct, tag="thinking"):
    thinking: str = ""
    signature: str = ""


class Redacted(Struct, tag="redacted_thinking"):
    data: str


class Thought(Struct, array_like=True):
    block: Thinking | Redacted
    # A hash of the prompt that it followed.
    prefix: str


def seal(thought: Thought) -> str:
    return f"{SIGNED}{base64.urlsafe_b64encode(msgspec.json.encode(thought)).decode()}."


def unseal(signature: object) -> list[Thought]:
    """Anything else is another model's, and of no use to this one."""
    try:
        pieces = _SEALED.findall(signature) if isinstance(signature, str) else []
        return [msgspec.json.decode(base64.urlsafe_b64decode(piece), type=Thought) for piece in pieces]
    except (ValueError, msgspec.DecodeError):
        return []
