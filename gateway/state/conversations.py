"""What the gateway remembers of conversations. It works from memory, and asks the store for the rest."""

import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from cachetools import LRUCache
from msgspec import Struct, structs

from gateway.conversation.prefix_keys import PrefixKeys, link
from gateway.conversation.tree import Aside, CallNode, ConversationTree, Followed
from gateway.misses.places import Texts
from gateway.misses.trace import Trace
from gateway.peers.peers import Peers
from gateway.protocol.message import parse_message
from gateway.state.stored_calls import Row, StoredCalls

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Identity:
    call_node: CallNode
    # The call that this one continues, and that call's bytes if they are still at hand.
    previous: Trace | None
    previous_texts: Texts | None
    # Replicas that already hold this very prompt.
    holders: set[str]


class Kept(Struct, array_like=True):
    """A call for the other gateways, with its keys in the tree."""

    row: Row
    keys: list[bytes]
    session_key: bytes | None = None


class ConversationIndex:
    def __init__(self, stored: StoredCalls, max_bytes: int, peers: Peers) -> None:
        self._stored, self._peers = stored, peers
        self._tree = ConversationTree(max_bytes * 5 // 16, peers.tell)
        # By call. Those that later calls have passed are kept apart, so that they crowd out no live one.
        self._rows: LRUCache[str, Row] = LRUCache(max_bytes // 4, _row_bytes)
        self._passed_rows: LRUCache[str, Row] = LRUCache(max_bytes // 16, _row_bytes)
        self._texts: LRUCache[str, tuple[Texts, int]] = LRUCache(max_bytes // 4, lambda kept: kept[1])
        # What first calls asked. It must outlast a user's reading of the answer, so it has its own share.
        self._openings: LRUCache[str, str] = LRUCache(max_bytes // 16, lambda text: 200 + sys.getsizeof(text))
        # A call's id by the hash of its response's id, and the latest by conversation.
        self._ids: LRUCache[bytes | str, str] = LRUCache(max_bytes // 16, lambda _: 400)
        peers.on(Followed, lambda _, news: self._tree.hear(news))
        peers.on(Aside, lambda _, news: self._tree.hear(news))
        peers.on(Kept, self._adopt)
        peers.on_meeting.append(self._tell_unwritten)

    async def identify(self, prefix_keys: PrefixKeys, session: str | None, texts: Texts) -> Identity:
        if prefix_keys.answered and self._peers.count and not self._tree.has_reply(prefix_keys):
            # A quick client can be here before the news of its last answer.
            await self._peers.catch_up()
        if prefix_keys.answered and not self._tree.can_continue(prefix_keys):
            for call_node, keys in await self._stored.find(prefix_keys):
                self._tree.restore(call_node, keys)
        holders = self._tree.holders(prefix_keys)
        call_node = self._tree.identify(prefix_keys, session, time.time(), partial(self._asked_alike, texts))
        if call_node.parent is None:
            return Identity(call_node, None, None, holders)
        # A parent that failed, or has had no output yet, left no trace of its own.
        for node_id in (call_node.parent, self._ids.get(call_node.conversation)):
            if node_id and (previous := await self._trace(node_id)):
                kept = self._texts.get(node_id)
                return Identity(call_node, previous, kept[0] if kept else None, holders)
        return Identity(call_node, None, None, holders)

    async def trace_of_response(self, prefix_keys: PrefixKeys, response_id: str) -> Trace | None:
        key = _response_key(prefix_keys, response_id)
        node_id = self._ids.get(key)
        return await (self._trace(node_id) if node_id else self._stored.trace_of_response(key))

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
            self._tree.add_reply(prefix_keys, call_node, digest)
        parent = self._rows.get(call_node.parent or "")
        replaces = parent.call_node.parent if parent else None
        answered = prefix_keys.reply_keys(min(replies))[0] if replies else None
        response = _response_key(prefix_keys, response_id) if response_id else None
        row = Row(tenant, call_node, trace, prefix_keys.request, answered, response, replaces)
        self._hold(row)
        self._stored.save(row)
        if self._peers.count:
            keys = [
                prefix_keys.request,
                prefix_keys.exchange,
                *(key for r in replies for key in prefix_keys.reply_keys(r)),
            ]
            self._peers.tell(
                Kept(row, list(filter(None, keys)), prefix_keys.session_key(call_node.session)), call_node.id
            )

    def keep_warmed(self, call_node: CallNode, cut: bytes) -> None:
        if row := self._rows.get(call_node.id):
            self._rows[call_node.id] = row = replace(row, trace=structs.replace(row.trace, warmed_cut=cut))
            self._stored.save(row)
            self._peers.tell(Kept(row, []))

    def keep_texts(self, prefix_keys: PrefixKeys, call_node: CallNode, texts: Texts, body_bytes: int) -> None:
        if texts.history and not prefix_keys.answered:
            _put(self._openings, call_node.id, "\n".join(parse_message(raw).text for raw in texts.history))
        self._texts.pop(call_node.parent or "", None)
        _put(self._texts, call_node.id, (texts, 500 + body_bytes + 100 * len(texts.history)))

    def _hold(self, row: Row) -> None:
        call_node = row.call_node
        if passed := self._rows.pop(row.replaces or "", None):
            _put(self._passed_rows, passed.call_node.id, passed)
        _put(self._rows, call_node.id, row)
        self._ids[call_node.conversation] = call_node.id
        if row.response:
            self._ids[row.response] = call_node.id

    def _adopt(self, _: str, kept: Kept) -> None:
        call_node = self._tree.adopt(kept.row.call_node, kept.keys, kept.session_key)
        self._texts.pop(call_node.parent or "", None)
        self._hold(replace(kept.row, call_node=call_node))

    def _tell_unwritten(self) -> None:
        """A gateway that has just come finds the rest in the store."""
        for row in self._stored.unwritten:
            self._peers.tell(Kept(row, [key for key in (row.request, row.answered) if key]))

    async def _trace(self, node_id: str) -> Trace | None:
        row = self._rows.get(node_id) or self._passed_rows.get(node_id)
        return row.trace if row else await self._stored.trace(node_id)

    def _asked_alike(self, texts: Texts, opening: CallNode) -> bool:
        resent = parse_message(texts.history[0]).text.strip()
        return bool(resent) and resent in self._openings.get(opening.id, "")


def _response_key(prefix_keys: PrefixKeys, response_id: str) -> bytes:
    return link(prefix_keys.seed, b"response" + response_id.encode())


def _row_bytes(row: Row) -> int:
    return 800 + row.trace.size_bytes


def _put(cache: LRUCache[str, T], key: str, value: T) -> None:
    if cache.getsizeof(value) <= cache.maxsize:
        cache[key] = value
