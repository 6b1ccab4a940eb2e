"""A transcript's steps as JSON lines, one for each branch. No I/O."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import msgspec
from msgspec import Raw
from xxhash import xxh3_128_digest

from gateway.ledger.transcripts.exchanges import TranscriptStep
from gateway.protocol.message import parse_message

# JSON lets these stand in a string, but terminals obey some, and line readers split at others.
_UNSAFE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MISSING = b"null"


class _ReplayedCall(NamedTuple):
    fields: dict[str, bytes]
    messages: list[bytes]
    replies: list[bytes]

    def prefixes(self) -> list[bytes]:
        """A hash of the prompt up to each message, and last of the whole. Other fields make no branch."""
        tools = self.fields.get("tools", b"")
        return list(accumulate(self.messages, lambda a, b: xxh3_128_digest(a + b), initial=tools))


def branch_lines(
    conversation: str, steps: Sequence[TranscriptStep], texts: Mapping[bytes, bytes]
) -> Iterator[bytes]:
    """A line for each reply that no call continued, and for each unanswered prompt that none extended.

    The steps are replayed on each pass, since all the calls at once would take quadratic memory.
    """
    prompts = [call.prefixes()[-1] for call in _replay(steps)]
    ends = set(prompts)
    following: dict[bytes, set[bytes]] = defaultdict(set)
    for call in _replay(steps):
        for prefix, message in zip(call.prefixes(), call.messages, strict=False):
            if prefix in ends:
                following[prefix].add(message)
    answered = {prompt for prompt, step in zip(prompts, steps, strict=True) if step.replies}
    written: set[tuple[bytes, ...]] = set()
    for prompt, call in zip(prompts, _replay(steps), strict=True):
        # Clients respell a reply when they send it back.
        echoes = {_meaning(texts.get(message, _MISSING)) for message in following[prompt]}
        tails = [[reply] for reply in call.replies if _meaning(texts.get(reply, _MISSING)) not in echoes]
        for tail in tails if prompt in answered or echoes else [[]]:
            if (prompt, *tail) not in written:
                written.add((prompt, *tail))
                yield _line(conversation, call.fields, [*call.messages, *tail], texts)


def _replay(steps: Iterable[TranscriptStep]) -> Iterator[_ReplayedCall]:
    digests: list[bytes] = []
    for step in steps:
        digests = step.after(digests)
        end = len(digests) - step.replies
        yield _ReplayedCall(
            dict(zip(step.fields, digests, strict=False)), digests[len(step.fields) : end], digests[end:]
        )


def _meaning(text: bytes) -> bytes:
    try:
        return parse_message(text).digest()
    except (ValueError, RecursionError):
        return text


def _line(
    conversation: str, fields: Mapping[str, bytes], messages: Sequence[bytes], texts: Mapping[bytes, bytes]
) -> bytes:
    request = {
        "tools": [],
        **{name: Raw(texts.get(digest, _MISSING)) for name, digest in fields.items()},
        "warmline_conversation": conversation,
        "messages": [Raw(texts.get(digest, _MISSING)) for digest in messages],
    }
    # In JSON a raw line break is only ever spacing.
    line = msgspec.json.encode(request).translate(None, b"\r\n").decode(errors="replace")
    return _UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", line).encode() + b"\n"
