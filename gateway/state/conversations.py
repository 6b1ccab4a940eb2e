"""What the gateway remembers of conversations. It works from memory, and asks the store for the rest."""

import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from cachetools import LRUCache
from msgspec import Struct, structs

from gateway.conversation.message import parse_message
from gateway.conversation.trail import Trail, link
from gateway.conversation.tree import Aside, ConversationTree, Followed, Visit
from gateway.misses.places import Texts
from gateway.misses.trace import Trace
from gateway.peers.peers import Peers
from gateway.state.stored_calls import Row, StoredVisits

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Identity:
    visit: Visit
    # The call that this one continues, and that call's bytes if they are still at hand.
    previous: Trace | None
    previous_texts: Texts | None
    # Replicas that already hold this very prompt.
    holders: set[str]


class Kept(Struct, array_like=True):
    """A visit for the other gateways, with its keys in the tree."""

    row: Row
    keys: list[bytes]
    session_key: bytes | None = None


class Memory:
    def __init__(self, stored: StoredVisits, max_bytes: int, peers: Peers) -> None:
        self._stored, self._peers = stored, peers
        self._tree = ConversationTree(max_bytes * 5 // 16, peers.tell)
        # By visit. Those that later calls have passed are kept apart, so that they crowd out no live one.
        self._rows: LRUCache[str, Row] = LRUCache(max_bytes // 4, _row_bytes)
        self._passed_rows: LRUCache[str, Row] = LRUCache(max_bytes // 16, _row_bytes)
        self._texts: LRUCache[str, tuple[Texts, int]] = LRUCache(max_bytes // 4, lambda kept: kept[1])
        # What first calls asked. It must outlast a user's reading of the answer, so it has its own share.
        self._openings: LRUCache[str, str] = LRUCache(max_bytes // 16, lambda text: 200 + sys.getsizeof(text))
        # A visit's id by the hash of its response's id, and the latest by conversation.
        self._ids: LRUCache[bytes | str, str] = LRUCache(max_bytes // 16, lambda _: 400)
        peers.on(Followed, lambda _, news: self._tree.hear(news))
        peers.on(Aside, lambda _, news: self._tree.hear(news))
        peers.on(Kept, self._adopt)
        peers.on_meeting.append(self._tell_unwritten)

    async def identify(self, trail: Trail, session: str | None, texts: Texts) -> Identity:
        if trail.answered and self._peers.count and not self._tree.has_reply(trail):
            # A quick client can be here before the news of its last answer.
            await self._peers.catch_up()
        if trail.answered and not self._tree.can_continue(trail):
            for visit, keys in await self._stored.find(trail):
                self._tree.restore(visit, keys)
        holders = self._tree.holders(trail)
        visit = self._tree.identify(trail, session, time.time(), partial(self._asked_alike, texts))
        if visit.parent is None:
            return Identity(visit, None, None, holders)
        # A parent that failed, or has had no output yet, left no trace of its own.
        for visit_id in (visit.parent, self._ids.get(visit.conversation)):
            if visit_id and (previous := await self._trace(visit_id)):
                kept = self._texts.get(visit_id)
                return Identity(visit, previous, kept[0] if kept else None, holders)
        return Identity(visit, None, None, holders)

    async def trace_of_response(self, trail: Trail, response_id: str) -> Trace | None:
        key = _response_key(trail, response_id)
        visit_id = self._ids.get(key)
        return await (self._trace(visit_id) if visit_id else self._stored.trace_of_response(key))

    def keep(
        self,
        tenant: str,
        trail: Trail,
        visit: Visit,
        trace: Trace,
        response_id: str | None,
        replies: set[bytes],
    ) -> None:
        """`replies` are digests, and none while the answer is still coming."""
        for digest in replies:
            self._tree.add_reply(trail, visit, digest)
        parent = self._rows.get(visit.parent or "")
        replaces = parent.visit.parent if parent else None
        answered = trail.reply_keys(min(replies))[0] if replies else None
        response = _response_key(trail, response_id) if response_id else None
        row = Row(tenant, visit, trace, trail.request, answered, response, replaces)
        self._hold(row)
        self._stored.save(row)
        if self._peers.count:
            keys = [trail.request, trail.exchange, *(key for r in replies for key in trail.reply_keys(r))]
            self._peers.tell(Kept(row, list(filter(None, keys)), trail.session_key(visit.session)), visit.id)

    def keep_warmed(self, visit: Visit, cut: bytes) -> None:
        if row := self._rows.get(visit.id):
            self._rows[visit.id] = row = replace(row, trace=structs.replace(row.trace, warmed_cut=cut))
            self._stored.save(row)
            self._peers.tell(Kept(row, []))

    def keep_texts(self, trail: Trail, visit: Visit, texts: Texts, body_bytes: int) -> None:
        if texts.history and not trail.answered:
            _put(self._openings, visit.id, "\n".join(parse_message(raw).text for raw in texts.history))
        self._texts.pop(visit.parent or "", None)
        _put(self._texts, visit.id, (texts, 500 + body_bytes + 100 * len(texts.history)))

    def _hold(self, row: Row) -> None:
        visit = row.visit
        if passed := self._rows.pop(row.replaces or "", None):
            _put(self._passed_rows, passed.visit.id, passed)
        _put(self._rows, visit.id, row)
        self._ids[visit.conversation] = visit.id
        if row.response:
            self._ids[row.response] = visit.id

    def _adopt(self, _: str, kept: Kept) -> None:
        visit = self._tree.adopt(kept.row.visit, kept.keys, kept.session_key)
        self._texts.pop(visit.parent or "", None)
        self._hold(replace(kept.row, visit=visit))

    def _tell_unwritten(self) -> None:
        """A gateway that has just come finds the rest in the store."""
        for row in self._stored.unwritten:
            self._peers.tell(Kept(row, [key for key in (row.request, row.answered) if key]))

    async def _trace(self, visit_id: str) -> Trace | None:
        row = self._rows.get(visit_id) or self._passed_rows.get(visit_id)
        return row.trace if row else await self._stored.trace(visit_id)

    def _asked_alike(self, texts: Texts, opening: Visit) -> bool:
        resent = parse_message(texts.history[0]).text.strip()
        return bool(resent) and resent in self._openings.get(opening.id, "")


def _response_key(trail: Trail, response_id: str) -> bytes:
    return link(trail.seed, b"response" + response_id.encode())


def _row_bytes(row: Row) -> int:
    return 800 + row.trace.size_bytes


def _put(cache: LRUCache[str, T], key: str, value: T) -> None:
    if cache.getsizeof(value) <= cache.maxsize:
        cache[key] = value
