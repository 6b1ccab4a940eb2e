"""The conversation tree: which earlier call a new one continues."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from weakref import WeakValueDictionary

from cachetools import LRUCache
from msgspec import Struct, field

from gateway.conversation.trail import Trail

_VISITS_PER_NODE = 64
_MAX_ASIDES = 1000
# Above what CPython spends on a node and a visit, so that the bound holds.
_NODE_BYTES, _VISIT_BYTES = 350, 850
# Of identical calls, one this much older than the newest was probably abandoned.
_ABANDONED_S = 30.0


class Visit(Struct, weakref=True, tag_field="version", tag=1):
    """One call, as the tree remembers it."""

    conversation: str = field(name="conversation")
    session: str | None = field(name="session")
    head: bytes = field(name="head")
    family: bytes = field(name="family")
    at_s: float = field(name="at_s")
    id: str = field(name="id", default_factory=lambda: secrets.token_hex(8))
    # The visit that this one continues or branches from.
    parent: str | None = field(name="parent", default=None)
    # Until the call is placed, these are its predecessor's: where the conversation is warm, and how much.
    replica: str | None = field(name="replica", default=None)
    prompt_tokens: int = field(name="prompt_tokens", default=0)
    # Many conversations can share a node, as all that open with "hi" do. Each continues one visit.
    open: bool = field(name="open", default=True)
    # The family of the call that continued it, if that was not its own.
    detour: bytes | None = field(name="detour", default=None)


class Followed(Struct, array_like=True):
    """A call has continued this visit, or branched from it."""

    visit: str
    open: bool
    detour: bytes | None


class Aside(Struct, array_like=True):
    family: bytes
    is_aside: bool


class ConversationTree:
    def __init__(self, max_bytes: int, tell: Callable[[Followed | Aside], None] = lambda _: None) -> None:
        """`tell` is for the trees of other gateways, which `hear` it."""
        self._tell = tell
        self._by_id: WeakValueDictionary[str, Visit] = WeakValueDictionary()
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
        session_key = trail.session_key(session)
        previous = self._by_content(trail, session, asked_alike)
        if previous is None and session_key and trail.answered and not self._asides.get(trail.family):
            previous = self._latest([session_key])
        conversation = previous.conversation if previous else secrets.token_hex(8)
        visit = Visit(conversation, session, trail.head, trail.family, now_s)
        if previous:
            visit.parent = previous.id
            visit.replica, visit.prompt_tokens = previous.replica, previous.prompt_tokens
            self._tell(Followed(previous.id, previous.open, previous.detour))
        self._add(trail.request, visit)
        if trail.exchange:
            self._add(trail.exchange, visit)
        self._name(session_key, visit, bool(trail.answered))
        return visit

    def adopt(self, told: Visit, keys: Sequence[bytes], session_key: bytes | None) -> Visit:
        """Add another gateway's visit, or bring the copy that is here up to date."""
        if visit := self._by_id.get(told.id):
            visit.replica, visit.prompt_tokens = told.replica, told.prompt_tokens
            visit.open &= told.open
        else:
            self._name(session_key, visit := told, told.parent is not None)
        for key in keys:
            self._add(key, visit)
        return visit

    def hear(self, news: Followed | Aside) -> None:
        if isinstance(news, Aside):
            self._asides[news.family] = news.is_aside
        elif visit := self._by_id.get(news.visit):
            visit.open, visit.detour = visit.open and news.open, news.detour

    def has_reply(self, trail: Trail) -> bool:
        """Whether the call that generated the latest reply is here, and waits to be continued."""
        return bool(trail.answered and self._open_at(trail.answered))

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
            self._set_aside(trail.family, False)
        if previous := _claim(continuable, trail, session):
            previous.detour = None if previous.family == trail.family else trail.family
            return previous
        if previous := self._latest(reversed(trail.ancestors)):
            if previous.detour and previous.family == trail.family:
                self._set_aside(previous.detour, True)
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

    def _set_aside(self, family: bytes, is_aside: bool) -> None:
        self._asides[family] = is_aside
        self._tell(Aside(family, is_aside))

    def _name(self, session_key: bytes | None, visit: Visit, takes_over: bool) -> None:
        """A side request with the same head must not take the id over."""
        if session_key and (takes_over or session_key not in self._nodes):
            self._nodes[session_key] = (visit,)

    def _add(self, key: bytes, visit: Visit) -> None:
        self._by_id[visit.id] = visit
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
