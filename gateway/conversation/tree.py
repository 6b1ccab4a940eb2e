"""The conversation tree: which earlier call a new one continues."""

import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from weakref import WeakValueDictionary

from cachetools import LRUCache
from msgspec import Struct, field

from gateway.conversation.prefix_keys import PrefixKeys

_CALLS_PER_KEY = 64
_MAX_ASIDES = 1000
# Above what CPython spends on a key and a call, so that the bound holds.
_NODE_BYTES, _CALL_NODE_BYTES = 350, 850
# Of identical calls, one this much older than the newest was probably abandoned.
_ABANDONED_S = 30.0


class CallNode(Struct, weakref=True, tag_field="version", tag=1):
    """One call, as the tree remembers it."""

    conversation: str = field(name="conversation")
    session: str | None = field(name="session")
    head: bytes = field(name="head")
    family: bytes = field(name="family")
    at_s: float = field(name="at_s")
    id: str = field(name="id", default_factory=lambda: secrets.token_hex(8))
    # The call that this one continues or branches from.
    parent: str | None = field(name="parent", default=None)
    # Until the call is placed, these are its predecessor's: where the conversation is warm, and how much.
    replica: str | None = field(name="replica", default=None)
    prompt_tokens: int = field(name="prompt_tokens", default=0)
    # Many conversations can share a key, as all that open with "hi" do. Each continues one call.
    open: bool = field(name="open", default=True)
    # The family of the call that continued it, if that was not its own.
    detour: bytes | None = field(name="detour", default=None)
    # The scheduler's key for the head that was sent, and its tokens.
    cached_head: tuple[bytes, int] = field(name="cached_head", default=(b"", 0))


class ConversationTree:
    def __init__(self, max_bytes: int) -> None:
        self._by_id: WeakValueDictionary[str, CallNode] = WeakValueDictionary()
        self._nodes: LRUCache[bytes, tuple[CallNode, ...]] = LRUCache(
            max_bytes, lambda calls: _NODE_BYTES + _CALL_NODE_BYTES * len(calls)
        )
        # Families whose calls borrow a conversation's history and lead nowhere, as requests for a title do.
        self._asides: LRUCache[bytes, bool] = LRUCache(_MAX_ASIDES)

    def identify(
        self,
        prefix_keys: PrefixKeys,
        session: str | None,
        now_s: float,
        asked_alike: Callable[[CallNode], bool] = lambda _: False,
    ) -> CallNode:
        """Add a call to the tree, in its conversation if it has one.

        `asked_alike` says whether a first call's question is this history's, but for what was attached to it.
        """
        session_key = prefix_keys.session_key(session)
        previous = self._by_content(prefix_keys, session, asked_alike)
        if (
            previous is None
            and session_key
            and prefix_keys.answered
            and not self._asides.get(prefix_keys.family)
        ):
            previous = self._latest([session_key])
        conversation = previous.conversation if previous else secrets.token_hex(8)
        call_node = CallNode(conversation, session, prefix_keys.head, prefix_keys.family, now_s)
        if previous:
            call_node.parent = previous.id
            call_node.replica, call_node.prompt_tokens = previous.replica, previous.prompt_tokens
        for key in prefix_keys.own:
            self._add(key, call_node)
        self._name(session_key, call_node, bool(prefix_keys.answered))
        return call_node

    def adopt(self, told: CallNode, keys: Sequence[bytes], session_key: bytes | None) -> CallNode:
        """Add another gateway's call, or bring the copy that is here up to date."""
        if call_node := self._by_id.get(told.id):
            call_node.replica, call_node.prompt_tokens = told.replica, told.prompt_tokens
            call_node.cached_head = told.cached_head
            call_node.open &= told.open
        else:
            self._name(session_key, call_node := told, told.parent is not None)
            if parent := self.node(told.parent or ""):
                parent.open = False
        for key in keys:
            self._add(key, call_node)
        return call_node

    def node(self, node_id: str) -> CallNode | None:
        return self._by_id.get(node_id)

    def openings(self, prefix_keys: PrefixKeys) -> list[CallNode]:
        """For a second call, the first calls that gave its reply, whatever they were asked."""
        return self._open_at(prefix_keys.first_reply) if prefix_keys.first_reply else []

    def has_reply(self, prefix_keys: PrefixKeys) -> bool:
        """Whether the call that generated the latest reply is here, and waits to be continued."""
        return bool(prefix_keys.answered and self._open_at(prefix_keys.answered))

    def add_reply(self, prefix_keys: PrefixKeys, call_node: CallNode, reply_digest: bytes) -> None:
        for key in prefix_keys.reply_keys(reply_digest):
            self._add(key, call_node)

    def can_continue(self, prefix_keys: PrefixKeys) -> bool:
        return bool(self._continuable(prefix_keys))

    def restore(self, call_node: CallNode, keys: Sequence[bytes]) -> None:
        """Add a call that an earlier process stored, unless the tree knows better."""
        known = [other for key in keys for other in self._nodes.get(key, ())]
        if all(other.id != call_node.id for other in known) and (call_node.open or not known):
            for key in keys:
                self._add(key, call_node)

    def holders(self, prefix_keys: PrefixKeys) -> set[str]:
        """The replicas that were lately sent this very prompt."""
        calls = self._nodes.get(prefix_keys.request, ())
        return {
            call_node.replica
            for call_node in calls
            if call_node.replica and call_node.head == prefix_keys.head
        }

    def _by_content(
        self, prefix_keys: PrefixKeys, session: str | None, asked_alike: Callable[[CallNode], bool]
    ) -> CallNode | None:
        continuable = self._continuable(prefix_keys)
        if self._asides.get(prefix_keys.family):
            if all(call_node.family != prefix_keys.family for call_node in continuable):
                return None
            # One was continued after all.
            self._asides[prefix_keys.family] = False
        if previous := _claim(continuable, prefix_keys, session):
            previous.detour = None if previous.family == prefix_keys.family else prefix_keys.family
            return previous
        if previous := self._latest(reversed(prefix_keys.ancestors)):
            if previous.detour and previous.family == prefix_keys.family:
                self._asides[previous.detour] = True
            elif previous.family != prefix_keys.family:
                previous.detour = prefix_keys.family
            return previous
        return _claim(list(filter(asked_alike, self.openings(prefix_keys))), prefix_keys, session)

    def _continuable(self, prefix_keys: PrefixKeys) -> list[CallNode]:
        keys, loose = prefix_keys.predecessors, prefix_keys.loose_predecessors
        if prefix_keys.answered and prefix_keys.answered in self._nodes:
            return self._open_at(prefix_keys.answered)
        if not keys or keys[0] in self._nodes or prefix_keys.request in self._nodes:
            return next(filter(None, map(self._open_at, keys)), [])
        # It is no retry and no branch, so its question or a result may have changed. Keys that hold less
        # fit strangers too, and the call that has most of them is likeliest.
        found = [self._open_at(key) for key in (*keys, *loose)]
        matches = Counter(
            call_node.id for calls in (*found, self.openings(prefix_keys)) for call_node in calls
        )
        calls = next(filter(None, found), [])
        most = max((matches[call_node.id] for call_node in calls), default=0)
        return [call_node for call_node in calls if matches[call_node.id] == most]

    def _open_at(self, key: bytes) -> list[CallNode]:
        return [call_node for call_node in self._nodes.get(key, ()) if call_node.open]

    def _latest(self, keys: Iterable[bytes]) -> CallNode | None:
        return next((self._nodes[key][-1] for key in keys if key in self._nodes), None)

    def _name(self, session_key: bytes | None, call_node: CallNode, takes_over: bool) -> None:
        """A side request with the same head must not take the id over."""
        if session_key and (takes_over or session_key not in self._nodes):
            self._nodes[session_key] = (call_node,)

    def _add(self, key: bytes, call_node: CallNode) -> None:
        self._by_id[call_node.id] = call_node
        others = [other for other in self._open_at(key) if other is not call_node]
        self._nodes[key] = (*others, call_node)[-_CALLS_PER_KEY:]


def _claim(calls: Sequence[CallNode], prefix_keys: PrefixKeys, session: str | None) -> CallNode | None:
    """Of calls with the same history, close and return the one that is most like this one."""
    if not calls:
        return None

    def likeness(call_node: CallNode) -> tuple[bool, bool, bool]:
        return (
            call_node.session == session,
            call_node.head == prefix_keys.head,
            call_node.family == prefix_keys.family,
        )

    best = max(map(likeness, calls))
    calls = [call_node for call_node in calls if likeness(call_node) == best]
    call_node = next(call_node for call_node in calls if call_node.at_s >= calls[-1].at_s - _ABANDONED_S)
    call_node.open = False
    return call_node
