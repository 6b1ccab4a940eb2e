"""A request's messages, read and counted. Only those not seen before are parsed."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b

import msgspec
from msgspec import Raw
from xxhash import xxh3_128_digest

from gateway.conversation.message import BadMessage, Message, parse_message
from gateway.conversation.trail import Trail, chat_trail, hash_chain
from gateway.jsontext import respell
from gateway.prompt.memo import Memo
from gateway.prompt.tokens import TokenCounter


@dataclass(frozen=True, slots=True)
class Transcript:
    raw_head: Sequence[Raw]
    head_tokens: int
    # These three run in step.
    raw_history: Sequence[Raw]
    history: Sequence[Message]
    chain: Sequence[bytes]
    trail: Trail

    @property
    def tokens(self) -> int:
        return self.head_tokens + sum(message.tokens for message in self.history)


class Reader:
    def __init__(self, counter: TokenCounter, max_bytes: int) -> None:
        self._counter = counter
        self._seen: Memo[Message] = Memo(max_bytes, _message_bytes)

    def read(
        self, seed: bytes, raw_messages: Sequence[Raw], template_inputs: Sequence[Raw] = ()
    ) -> Transcript:
        """`template_inputs` are the other fields that go into the head, such as the tools."""
        messages = [
            self._seen.get(seed + xxh3_128_digest(raw), partial(self._message, index, raw))
            for index, raw in enumerate(raw_messages)
        ]
        split = next(
            (index for index, message in enumerate(messages) if message.role != "system"), len(messages)
        )
        head = messages[:split] + [
            self._seen.get((seed, xxh3_128_digest(raw)), partial(self._template_input, raw))
            for raw in template_inputs
        ]
        history = messages[split:]
        chain = hash_chain(seed, history)
        head_digest = xxh3_128_digest(b"".join(message.digest for message in head))
        return Transcript(
            raw_head=raw_messages[:split],
            head_tokens=self._counter.overhead.prompt_tokens + sum(message.tokens for message in head),
            raw_history=raw_messages[split:],
            history=history,
            chain=chain,
            trail=chat_trail(seed, head_digest, history, chain),
        )

    def _message(self, index: int, raw: Raw) -> Message:
        try:
            return self._counter.message(parse_message(raw))
        except msgspec.DecodeError as error:
            raise BadMessage(index, error) from None

    def _template_input(self, raw: Raw) -> Message:
        spelled = respell(raw)
        digest = blake2b(spelled.encode(), digest_size=16).digest()
        return Message("system", digest, len(spelled), self._counter.tools(spelled), text_tokens=0)


def _message_bytes(message: Message) -> int:
    return sum(64 + 4 * len(call_id) for call_id in (*message.call_ids, message.answers) if call_id)
