"""The conversation tree: which earlier call a new one continues."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass

from cachetools import LRUCache

from gateway.conversation.trail import Trail, link

_VISITS_PER_NODE = 64
# Above what CPython spends on a node and a visit, so that the bound holds.
_NODE_BYTES, _VISIT_BYTES = 350, 500
# Of identical calls, one this much older than the newest was probably abandoned.
_ABANDONED_S = 30.0


@dataclass(slots=True)
class Visit:
    """One call, as the tree remembers it."""

    conversation: str
    session: str | None
    head: bytes
    at_s: float
    # Until the call is placed, these are its predecessor's: where the conversation is warm, and how much.
    replica: str | None = None
    prompt_tokens: int = 0
    # Many conversations can share a node, as all that open with "hi" do. Each continues one visit.
    open: bool = True


class ConversationTree:
    def __init__(self, max_bytes: int) -> None:
        self._nodes: LRUCache[bytes, tuple[Visit, ...]] = LRUCache(
            max_bytes, lambda visits: _NODE_BYTES + _VISIT_BYTES * len(visits)
        )

    def identify(self, trail: Trail, session: str | None, now_s: float) -> Visit:
        """Add a call to the tree, in its conversation if it has one."""
        session_key = link(trail.seed, b"session" + session.encode()) if session else None
        previous = self._continued(trail, session) or self._latest(reversed(trail.ancestors))
        if previous is None and session_key and trail.answered:
            previous = self._latest([session_key])
        visit = Visit(previous.conversation if previous else secrets.token_hex(8), session, trail.head, now_s)
        if previous:
            visit.replica, visit.prompt_tokens = previous.replica, previous.prompt_tokens
        self._add(trail.request, visit)
        if trail.exchange:
            self._add(trail.exchange, visit)
        # A side request, such as one for a title, shares the id and must not take it over.
        if session_key and (trail.answered or session_key not in self._nodes):
            self._nodes[session_key] = (visit,)
        return visit

    def add_reply(self, trail: Trail, visit: Visit, reply_digest: bytes) -> None:
        for key in trail.reply_keys(reply_digest):
            self._add(key, visit)

    def holders(self, trail: Trail) -> set[str]:
        """The replicas that were lately sent this very prompt."""
        visits = self._nodes.get(trail.request, ())
        return {visit.replica for visit in visits if visit.replica and visit.head == trail.head}

    def _continued(self, trail: Trail, session: str | None) -> Visit | None:
        reply_is_known = trail.answered is not None and trail.answered in self._nodes
        for key in [trail.answered] if trail.answered and reply_is_known else trail.predecessors:
            visits = [visit for visit in self._nodes.get(key, ()) if visit.open]
            if visits := [visit for visit in visits if visit.session == session] or visits:
                visit = next(visit for visit in visits if visit.at_s >= visits[-1].at_s - _ABANDONED_S)
                visit.open = False
                return visit
        return None

    def _latest(self, keys: Iterable[bytes]) -> Visit | None:
        return next((self._nodes[key][-1] for key in keys if key in self._nodes), None)

    def _add(self, key: bytes, visit: Visit) -> None:
        others = [other for other in self._nodes.get(key, ()) if other.open and other is not visit]
        self._nodes[key] = (*others, visit)[-_VISITS_PER_NODE:]
