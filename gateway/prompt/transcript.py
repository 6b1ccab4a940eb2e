"""A request's head and history, read and counted. Only what was not seen before is parsed."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import takewhile

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace
from xxhash import xxh3_64_digest, xxh3_128_digest

from gateway.conversation.arguments import with_argument_order
from gateway.conversation.prefix_keys import PrefixKeys, chat_prefix_keys, hash_chain, link
from gateway.prompt.effort import spend
from gateway.prompt.memo import Memo
from gateway.prompt.repair.gists import gists_of
from gateway.prompt.repair.scan import Scan, Terms, scan
from gateway.prompt.tokens import TokenCounter
from gateway.prompt.tools import ToolSet, read_tools, tools_in_order
from gateway.protocol.jsontext import respell
from gateway.protocol.message import BadMessage, Message, mended, parse_message, role_of


class Inputs(Struct, frozen=True):
    """What of a request reaches the chat template."""

    model: str
    messages: Sequence[Raw]
    tools: Raw | None
    # The other fields that change what an engine can reuse, such as `reasoning_effort`.
    parameters: Mapping[str, Raw]


class Head(Struct, frozen=True):
    raw_messages: Sequence[Raw]
    raw_tools: Raw | None
    tools: ToolSet | None
    # A hash of each parameter.
    parameters: Mapping[str, bytes]
    other_tokens: int
    # Counting waits until it is asked for, since a prompt with a clock in it is counted without the clock.
    read: Callable[[Raw], Message]

    @property
    def messages(self) -> list[Message]:
        return [self.read(raw) for raw in self.raw_messages]

    @property
    def tokens(self) -> int:
        return self.other_tokens + sum([self.read(raw).tokens for raw in self.raw_messages])

    @property
    def chars(self) -> int:
        return sum(message.chars for message in self.messages) + (self.tools.chars if self.tools else 0)


class Transcript(Struct, frozen=True):
    model: str
    head: Head
    # Of the leading system messages, as the client wrote them.
    scan: Scan
    instructions_digest: bytes
    # These three run in step.
    raw_history: Sequence[Raw]
    history: Sequence[Message]
    chain: Sequence[bytes]
    prefix_keys: PrefixKeys
    # Whether `raw_history` differs from what was sent, which an engine would refuse.
    is_mended: bool = False

    @property
    def tokens(self) -> int:
        return self.head.tokens + sum(message.tokens for message in self.history)

    @property
    def opening(self) -> Sequence[Raw]:
        """The history's first message, if it is a user's."""
        return self.raw_history[:1] if self.history and self.history[0].role == "user" else ()

    def with_history(self, raw_history: Sequence[Raw], history: Sequence[Message]) -> "Transcript":
        """The call is still found by the client's own."""
        chain = hash_chain(self.prefix_keys.seed, history)
        return replace(self, raw_history=raw_history, history=history, chain=chain)


class Reader:
    """Every key holds the seed, so that no tenant can time what another has sent."""

    def __init__(self, counter: TokenCounter, max_bytes: int) -> None:
        self._counter = counter
        self._messages: Memo[Message] = Memo(max_bytes // 2, _message_bytes)
        self._counts: Memo[int] = Memo(max_bytes // 32, lambda _: 0)
        # These churn with every call of a client that needs repairs, so each has its own share.
        self._scans: Memo[Scan] = Memo(max_bytes // 4, lambda read: read.size_bytes)
        self._gists: Memo[tuple[bytes, ...]] = Memo(max_bytes // 32, lambda gists: 50 * len(gists))
        self._tools: Memo[ToolSet] = Memo(max_bytes // 16, lambda t: len(t.order) + 100 * len(t.marks))
        self._reordered: Memo[Raw] = Memo(max_bytes // 8, len)

    def read(self, seed: bytes, inputs: Inputs, patterns: tuple[str, ...] = ()) -> Transcript:
        """`patterns` are the policy's, for what is volatile in the instructions."""
        raw_head = list(takewhile(lambda raw: role_of(raw) == "system", inputs.messages))
        digest, terms = _digest(raw_head), Terms(patterns=patterns)
        scanned = self._scans.get(
            (seed, digest, terms), partial(_scan_head, raw_head, terms), sum(map(len, raw_head))
        )
        raw_history = list(inputs.messages[len(raw_head) :])
        known = self._messages.recent([seed + digest for digest in map(xxh3_128_digest, raw_history)])
        history = [
            message or self._message(seed, index, inputs.messages[index])
            for index, message in enumerate(known, len(raw_head))
        ]
        broken = [index for index, message in enumerate(history) if message.needs_mending]
        for index in broken:
            raw_history[index] = self._mended(seed, raw_history[index])
            history[index] = self._message(seed, len(raw_head) + index, raw_history[index])
        head = self._head(seed, raw_head, inputs)
        chain = hash_chain(seed, history)
        setting = [inputs.model, head.tools and head.tools.digest, head.parameters]
        exactly = msgspec.msgpack.encode([digest, head.tools and head.tools.order, *setting])
        family = msgspec.msgpack.encode([scanned.skeleton, *setting])

        def gists(index: int) -> tuple[bytes, ...]:
            # Only in a tool loop is a question sent again before its turn has ended.
            if not inputs.tools:
                return ()
            raw = raw_history[index]
            return self._gists.get(
                seed + history[index].spelling, lambda: gists_of(raw, self.scan(seed, [raw], Terms(False))), 0
            )

        prefix_keys = chat_prefix_keys(seed, link(seed, exactly), link(seed, family), history, chain, gists)
        return Transcript(
            inputs.model, head, scanned, digest, raw_history, history, chain, prefix_keys, bool(broken)
        )

    def scan(self, seed: bytes, messages: Sequence[Raw], terms: Terms) -> Scan:
        key = (seed, _digest(messages), terms)
        return self._scans.get(key, partial(scan, messages, terms), sum(map(len, messages)) // 4)

    def text_tokens(self, seed: bytes, text: str) -> int:
        key = (seed, xxh3_128_digest(text.encode()))
        return self._counts.get(key, partial(self._counter.text, text), len(text))

    def with_messages(self, transcript: Transcript, places: range, messages: Sequence[Raw]) -> Transcript:
        """With other text in these messages of the history."""
        raw_history, history = list(transcript.raw_history), list(transcript.history)
        for index, raw in zip(places, messages, strict=True):
            old, new = history[index], self._message(transcript.prefix_keys.seed, index, raw)
            # An engine may have counted its images.
            tokens = old.tokens - old.text_tokens + new.text_tokens
            raw_history[index], history[index] = raw, replace(new, tokens=tokens)
        return transcript.with_history(raw_history, history)

    def tools(self, seed: bytes, raw: Raw) -> ToolSet:
        def read() -> ToolSet:
            tools, spelled = read_tools(raw)
            return replace(tools, tokens=self._count(seed, tools.digest, spelled), chars=len(spelled))

        return self._tools.get(seed + xxh3_128_digest(raw), read, len(raw))

    def tools_in_order(self, seed: bytes, raw: Raw, order: bytes) -> Raw:
        key = (seed, self.tools(seed, raw).digest, xxh3_128_digest(order))
        return self._reordered.get(key, partial(tools_in_order, raw, order), len(raw))

    def arguments_in_order(self, seed: bytes, raw: Raw, order: bytes) -> Raw:
        key = (seed, xxh3_128_digest(raw), xxh3_128_digest(order))
        return self._reordered.get(key, partial(with_argument_order, raw, order), len(raw))

    def _mended(self, seed: bytes, raw: Raw) -> Raw:
        return self._reordered.get(seed + xxh3_128_digest(raw), partial(mended, raw), len(raw))

    def _head(self, seed: bytes, raw_head: Sequence[Raw], inputs: Inputs) -> Head:
        tools = self.tools(seed, inputs.tools) if inputs.tools else None
        parameters = parameter_marks(inputs.parameters)
        other_tokens = self._counter.overhead.prompt_tokens + (tools.tokens if tools else 0)
        if documents := inputs.parameters.get("documents"):
            other_tokens += self._count(seed, parameters["documents"], respell(documents))
        return Head(raw_head, inputs.tools, tools, parameters, other_tokens, partial(self._message, seed, 0))

    def _count(self, seed: bytes, digest: bytes, spelled: str) -> int:
        return self._counts.get(seed + digest, partial(self._counter.tools, spelled), len(spelled))

    def _message(self, seed: bytes, index: int, raw: Raw) -> Message:
        try:
            return self._messages.get(
                seed + xxh3_128_digest(raw), lambda: self._counter.message(parse_message(raw)), len(raw)
            )
        except msgspec.DecodeError as error:
            raise BadMessage(index, error) from None


def parameter_marks(parameters: Mapping[str, Raw]) -> dict[str, bytes]:
    spend(sum(map(len, parameters.values())))
    return {name: xxh3_64_digest(respell(raw).encode()) for name, raw in parameters.items()}


def _digest(messages: Sequence[Raw]) -> bytes:
    return xxh3_128_digest(b"".join(map(xxh3_128_digest, messages)))


def _scan_head(raw_head: Sequence[Raw], terms: Terms) -> Scan:
    for index, raw in enumerate(raw_head):
        try:
            parse_message(raw)
        except msgspec.DecodeError as error:
            raise BadMessage(index, error) from None
    return scan(raw_head, terms)


def _message_bytes(message: Message) -> int:
    call_ids = (call_id for call_id in (*message.call_ids, *message.call_names, message.answers) if call_id)
    media_bytes = 64 * len(message.inline_media)
    return (
        150 + len(message.argument_order) + media_bytes + sum(64 + 4 * len(call_id) for call_id in call_ids)
    )
