"""The conversation tree: which earlier call a new one continues."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from cachetools import LRUCache

from gateway.conversation.trail import Trail, link

_VISITS_PER_NODE = 64
_MAX_ASIDES = 1000
# Above what CPython spends on a node and a visit, so that the bound holds.
_NODE_BYTES, _VISIT_BYTES = 350, 650
# Of identical calls, one this much older than the newest was probably abandoned.
_ABANDONED_S = 30.0


@dataclass(slots=True)
class Visit:
    """One call, as the tree remembers it."""

    conversation: str
    session: str | None
    head: bytes
    family: bytes
    at_s: float
    id: str = field(default_factory=lambda: secrets.token_hex(8))
    # The visit that this one continues or branches from.
    parent: str | None = None
    # Until the call is placed, these are its predecessor's: where the conversation is warm, and how much.
    replica: str | None = None
    prompt_tokens: int = 0
    # Many conversations can share a node, as all that open with "hi" do. Each continues one visit.
    open: bool = True
    # The family of the call that continued it, if that was not its own.
    detour: bytes | None = None


class ConversationTree:
    def __init__(self, max_bytes: int) -> None:
        self._nodes: LRUCache[bytes, tuple[Visit, ...]] = LRUCache(
            max_bytes, lambda visits: _NODE_BYTES + _VISIT_BYTES * len(visits)
        )
        # Families whose calls borrow a conversation's history and lead nowhere, as requests for a title do.
        self._asides: LRUCache[bytes, bool] = LRUCache(_MAX_ASIDES)

    def identify(
        self,
        trail: Trail,
        session: str | None,
        now_s: float,
        asked_alike: Callable[[Visit], bool] = lambda _: False,
    ) -> Visit:
        """Add a call to the tree, in its conversation if it has one.

        `asked_alike` says whether a first call's question is this history's, but for what was attached to it.
        """
        # Side requests and sub-agents share the id, but have heads of their own.
        session_key = link(trail.seed, b"session" + trail.family + session.encode()) if session else None
        previous = self._by_content(trail, session, asked_alike)
        if previous is None and session_key and trail.answered and trail.family not in self._asides:
            previous = self._latest([session_key])
        conversation = previous.conversation if previous else secrets.token_hex(8)
        visit = Visit(conversation, session, trail.head, trail.family, now_s)
        if previous:
            visit.parent = previous.id
            visit.replica, visit.prompt_tokens = previous.replica, previous.prompt_tokens
        self._add(trail.request, visit)
        if trail.exchange:
            self._add(trail.exchange, visit)
        # Nor may a side request with the same head take the id over.
        if session_key and (trail.answered or session_key not in self._nodes):
            self._nodes[session_key] = (visit,)
        return visit

    def add_reply(self, trail: Trail, visit: Visit, reply_digest: bytes) -> None:
        for key in trail.reply_keys(reply_digest):
            self._add(key, visit)

    def can_continue(self, trail: Trail) -> bool:
        return bool(self._continuable(trail))

    def restore(self, visit: Visit, keys: Sequence[bytes]) -> None:
        """Add a visit that an earlier process stored, unless the tree knows better."""
        known = [other for key in keys for other in self._nodes.get(key, ())]
        if all(other.id != visit.id for other in known) and (visit.open or not known):
            for key in keys:
                self._add(key, visit)

    def holders(self, trail: Trail) -> set[str]:
        """The replicas that were lately sent this very prompt."""
        visits = self._nodes.get(trail.request, ())
        return {visit.replica for visit in visits if visit.replica and visit.head == trail.head}

    def _by_content(
        self, trail: Trail, session: str | None, asked_alike: Callable[[Visit], bool]
    ) -> Visit | None:
        continuable = self._continuable(trail)
        if self._asides.get(trail.family):
            if all(visit.family != trail.family for visit in continuable):
                return None
            # One was continued after all.
            del self._asides[trail.family]
        if previous := _claim(continuable, trail, session):
            previous.detour = None if previous.family == trail.family else trail.family
            return previous
        if previous := self._latest(reversed(trail.ancestors)):
            if previous.detour and previous.family == trail.family:
                self._asides[previous.detour] = True
            elif previous.family != trail.family:
                previous.detour = trail.family
            return previous
        openings = self._open_at(trail.first_reply) if trail.first_reply else []
        return _claim(list(filter(asked_alike, openings)), trail, session)

    def _continuable(self, trail: Trail) -> list[Visit]:
        keys = [trail.answered] if trail.answered and trail.answered in self._nodes else trail.predecessors
        return next(filter(None, map(self._open_at, keys)), [])

    def _open_at(self, key: bytes) -> list[Visit]:
        return [visit for visit in self._nodes.get(key, ()) if visit.open]

    def _latest(self, keys: Iterable[bytes]) -> Visit | None:
        return next((self._nodes[key][-1] for key in keys if key in self._nodes), None)

    def _add(self, key: bytes, visit: Visit) -> None:
        others = [other for other in self._open_at(key) if other is not visit]
        self._nodes[key] = (*others, visit)[-_VISITS_PER_NODE:]


def _claim(visits: Sequence[Visit], trail: Trail, session: str | None) -> Visit | None:
    """Of calls with the same history, close and return the one that is most like this one."""
    if not visits:
        return None

    def likeness(visit: Visit) -> tuple[bool, bool, bool]:
        return visit.session == session, visit.head == trail.head, visit.family == trail.family

    best = max(map(likeness, visits))
    visits = [visit for visit in visits if likeness(visit) == best]
    visit = next(visit for visit in visits if visit.at_s >= visits[-1].at_s - _ABANDONED_S)
    visit.open = False
    return visit
