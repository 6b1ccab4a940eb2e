"""What the gateway remembers of conversations. It works from memory, and asks the store for the rest."""

import sys
import time
from collections.abc import Callable, Collection
from typing import TypeVar

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from gateway.conversation.prefix_keys import PrefixKeys, link
from gateway.conversation.tree import CallNode, ConversationTree
from gateway.misses.places import Texts
from gateway.misses.trace import Trace
from gateway.prompt.repair.splice import shared_chars, shared_end_chars
from gateway.protocol.message import parse_message
from gateway.state.stored_calls import Row, StoredCalls

T = TypeVar("T")

_ID_BYTES = 400


class Identity(Struct, frozen=True):
    call_node: CallNode
    # The call that this one continues, and that call's bytes if they are still at hand.
    previous: Trace | None
    previous_texts: Texts | None
    # Replicas that already hold this very prompt.
    holders: set[str]


class Located(Struct):
    """An identity without text, as one gateway can give it to another."""

    call_node: CallNode
    holders: set[str]
    previous: Trace | None = None
    previous_id: str = ""
    grandparent: str | None = None


class Kept(Struct):
    """A call for another gateway's index, with its keys in the tree."""

    row: Row
    keys: list[bytes]
    session_key: bytes | None = None


class ConversationIndex:
    def __init__(self, stored: StoredCalls, max_bytes: int) -> None:
        self._stored = stored
        self.tree = ConversationTree(max_bytes * 5 // 16)
        # By call. Those that later calls have passed are kept apart, so that they crowd out no live one.
        self._rows: LRUCache[str, Row] = LRUCache(max_bytes // 4, _row_bytes)
        self._passed_rows: LRUCache[str, Row] = LRUCache(max_bytes // 16, _row_bytes)
        self._texts: LRUCache[str, tuple[Texts, int]] = LRUCache(max_bytes // 4, lambda kept: kept[1])
        # What first calls asked. It must outlast a user's reading of the answer, so it has its own share.
        self._openings: LRUCache[str, str] = LRUCache(max_bytes // 16, lambda text: 200 + sys.getsizeof(text))
        # A call's id by the hash of its response's id, and the latest by conversation.
        self._ids: LRUCache[bytes | str, str] = LRUCache(max_bytes // 16 // _ID_BYTES)
        # Of each call in progress here.
        self._grandparents: dict[str, str | None] = {}

    async def locate(self, prefix_keys: PrefixKeys, session: str | None, alike: Collection[str]) -> Located:
        """Add a call to the tree. `alike` is what `asked_alike` gave at the gateway that has its text."""
        if prefix_keys.answered and not self.tree.can_continue(prefix_keys):
            for call_node, keys in await self._stored.find(prefix_keys):
                self.tree.restore(call_node, keys)
        holders = self.tree.holders(prefix_keys)
        call_node = self.tree.identify(prefix_keys, session, time.time(), lambda first: first.id in alike)
        if call_node.parent is None:
            return Located(call_node, holders)
        parent = self._rows.get(call_node.parent)
        grandparent = parent.call_node.parent if parent else None
        # A parent that failed, or has had no output yet, left no trace of its own.
        for node_id in (call_node.parent, self._ids.get(call_node.conversation)):
            if node_id and (previous := await self._trace(node_id)):
                return Located(call_node, holders, previous, node_id, grandparent)
        return Located(call_node, holders)

    def asked_alike(self, prefix_keys: PrefixKeys, texts: Texts) -> list[str]:
        """The first calls whose question is this second call's, but for a part that the client changes."""
        if not (openings := self.tree.openings(prefix_keys)) or self.tree.has_reply(prefix_keys):
            return []
        resent = parse_message(texts.history[0]).text.strip()
        return [each.id for each in openings if resent and _is_alike(resent, self._openings.get(each.id, ""))]

    def begin(self, located: Located) -> Identity:
        self._grandparents[located.call_node.id] = located.grandparent
        kept = self._texts.get(located.previous_id)
        return Identity(located.call_node, located.previous, kept[0] if kept else None, located.holders)

    def close(self, call_node: CallNode) -> None:
        del self._grandparents[call_node.id]

    async def trace_of_response(self, prefix_keys: PrefixKeys, response_id: str) -> Trace | None:
        return await self.trace_under(response_key(prefix_keys, response_id))

    async def trace_under(self, response: bytes) -> Trace | None:
        node_id = self._ids.get(response)
        return await (self._trace(node_id) if node_id else self._stored.trace(response=response))

    def keep(
        self,
        tenant: str,
        prefix_keys: PrefixKeys,
        call_node: CallNode,
        trace: Trace,
        response_id: str | None,
        replies: set[bytes],
    ) -> None:
        """`replies` are digests, and none while the answer is still coming."""
        for digest in replies:
            self.tree.add_reply(prefix_keys, call_node, digest)
        replaces = self._grandparents.get(call_node.id)
        answered = prefix_keys.reply_keys(min(replies))[0] if replies else None
        response = response_key(prefix_keys, response_id) if response_id else None
        row = Row(tenant, call_node, trace, prefix_keys.request, answered, response, replaces)
        self._hold(row)

        def kept() -> Kept:
            keys = prefix_keys.own
            keys += [key for digest in replies for key in prefix_keys.reply_keys(digest)]
            return Kept(row, keys, prefix_keys.session_key(call_node.session))

        self._save(row, kept)

    def keep_warmed(self, call_node: CallNode, cut: bytes) -> None:
        if row := self._rows.get(call_node.id):
            self._rows[call_node.id] = row = replace(row, trace=replace(row.trace, warmed_cut=cut))
            self._save(row, lambda: Kept(row, []))

    def keep_texts(self, prefix_keys: PrefixKeys, call_node: CallNode, texts: Texts, body_bytes: int) -> None:
        if texts.history and not prefix_keys.answered:
            _put(self._openings, call_node.id, "\n".join(parse_message(raw).text for raw in texts.history))
        self._texts.pop(call_node.parent or "", None)
        size_bytes = 500 + body_bytes + 100 * len(texts.history)
        _put(
            self._texts,
            call_node.id,
            (texts, size_bytes + (texts.retention.size_bytes if texts.retention else 0)),
        )

    def adopt(self, kept: Kept) -> None:
        call_node = self.tree.adopt(kept.row.call_node, kept.keys, kept.session_key)
        self._texts.pop(call_node.parent or "", None)
        self._hold(row := replace(kept.row, call_node=call_node))
        self._stored.save(row)

    def _hold(self, row: Row) -> None:
        call_node = row.call_node
        if passed := self._rows.pop(row.replaces or "", None):
            _put(self._passed_rows, passed.call_node.id, passed)
        _put(self._rows, call_node.id, row)
        self._ids[call_node.conversation] = call_node.id
        if row.response:
            self._ids[row.response] = call_node.id

    def _save(self, row: Row, kept: Callable[[], Kept]) -> None:
        """`kept` is for an index that leaves this to another."""
        self._stored.save(row)

    async def _trace(self, node_id: str) -> Trace | None:
        row = self._rows.get(node_id) or self._passed_rows.get(node_id)
        return row.trace if row else await self._stored.trace(node_id)


def response_key(prefix_keys: PrefixKeys, response_id: str) -> bytes:
    return link(prefix_keys.seed, b"response" + response_id.encode())


def _is_alike(resent: str, asked: str) -> bool:
    shared = shared_chars(resent, asked) + shared_end_chars(resent, asked)
    return resent in asked or 2 * shared >= max(len(resent), len(asked))


def _row_bytes(row: Row) -> int:
    return 800 + row.trace.size_bytes


def _put(cache: LRUCache[str, T], key: str, value: T) -> None:
    if cache.getsizeof(value) <= cache.maxsize:
        cache[key] = value
