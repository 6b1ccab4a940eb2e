"""The index of conversations across gateways. The leader's decides, and writes to the store for all."""

import time
from collections import deque
from collections.abc import Awaitable, Callable

from gateway.cluster import messages as m
from gateway.cluster.client import ClusterClient
from gateway.conversation.prefix_keys import PrefixKeys
from gateway.conversation.tree import CallNode
from gateway.misses.places import Texts
from gateway.misses.trace import Trace
from gateway.state.conversations import ConversationIndex, Identity, Kept, response_key
from gateway.state.stored_calls import Row, StoredCalls

# A leader that is lost may not have stored what it was told so shortly before.
_RETOLD_S, _MAX_RETOLD = 4.0, 2000


class SharedIndex(ConversationIndex):
    # The own server's, which saves a gateway that decides for itself a task on each call.
    identify_here: Callable[[m.Identify], Awaitable[m.Identified]]

    def __init__(self, stored: StoredCalls, max_bytes: int, cluster: ClusterClient) -> None:
        super().__init__(stored, max_bytes)
        self._cluster = cluster
        self._numbers: dict[str, int] = {}
        self._told: deque[tuple[float, Kept]] = deque(maxlen=_MAX_RETOLD)
        cluster.on_attach.append(self._retell)

    async def identify(self, prefix_keys: PrefixKeys, session: str | None, texts: Texts) -> Identity:
        """`close` must follow."""
        asked = m.Identify(prefix_keys, session, self.asked_alike(prefix_keys, texts))
        if not self._cluster.is_following:
            return self.begin((await self.identify_here(asked)).located)
        number = self._cluster.next_number()
        located = (await self._cluster.ask(asked, m.Identified, number)).located
        located.call_node = self.tree.adopt(
            located.call_node, prefix_keys.own, prefix_keys.session_key(session)
        )
        self._numbers[located.call_node.id] = number
        return self.begin(located)

    def close(self, call_node: CallNode) -> None:
        super().close(call_node)
        if number := self._numbers.pop(call_node.id, 0):
            self._cluster.end(number, m.End(failed_call=None if call_node.open else call_node.id))

    async def trace_of_response(self, prefix_keys: PrefixKeys, response_id: str) -> Trace | None:
        return (await self._cluster.ask(m.FindTrace(response_key(prefix_keys, response_id)), m.Found)).trace

    def _save(self, row: Row, kept: Callable[[], Kept]) -> None:
        if self._cluster.is_following:
            self._told.append((time.monotonic(), told := kept()))
            self._cluster.tell(0, m.Keep(told))
        else:
            super()._save(row, kept)

    def _retell(self) -> None:
        """Whoever decides from now on finds the rest in the store."""
        unwritten = (Kept(r, [key for key in (r.request, r.answered) if key]) for r in self._stored.unwritten)
        told = [kept for at_s, kept in self._told if at_s > time.monotonic() - _RETOLD_S]
        for kept in (*unwritten, *told):
            self._cluster.tell(0, m.Keep(kept))
