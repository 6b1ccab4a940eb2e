"""Keep a gateway connected to the others. While the database is away, it goes on alone."""

import asyncio
import hmac
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import sqlalchemy
from pydantic_core import to_json

from gateway.config.settings import Settings
from gateway.peers.peers import MISSED_BEATS, Goodbye, Peers
from gateway.store.errors import StoreError
from gateway.store.folder import Store
from gateway.store.sql import is_sqlite
from gateway.tasks import TaskSet

log = logging.getLogger(__name__)

BEAT_S = 1.0
_JOINING_S, _LEAVING_S = 3.0, 1.0
# Those that decide a prompt or a limit.
_SHARED_SETTINGS = (
    *("policy", "model_policies", "aliases", "tokenizer", "context_tokens", "output_reserve"),
    *("tenants", "tenant_defaults", "shared_cache_tenants"),
)


@asynccontextmanager
async def linked(peers: Peers, settings: Settings, store: Store) -> AsyncIterator[None]:
    """Enters once the other gateways have told their state."""
    if is_sqlite(store.database):
        yield
        return
    peers.terms = _terms(settings, store.secret)
    link, tasks = _Link(peers, store.database), TaskSet()
    tasks.start(link.keep())
    try:
        await _until(lambda: link.others is not None and peers.introduced >= link.others, _JOINING_S)
        yield
    finally:
        peers.tell(Goodbye())
        await _until(lambda: peers.has_told_all or not peers.count, _LEAVING_S)
        await tasks.close()


class _Link:
    def __init__(self, peers: Peers, database: sqlalchemy.Engine) -> None:
        self._peers, self._database = peers, database
        # How many were listening when it connected.
        self.others: int | None = None
        self._is_out = False

    async def keep(self) -> None:
        while True:
            try:
                why = await self._stay_connected()
            except StoreError as error:
                why, self.others = str(error), 0
            if not self._is_out:
                log.warning("other gateways cannot be heard, so this one places and limits alone: %s", why)
            self._is_out = True
            await asyncio.sleep(BEAT_S)

    async def _stay_connected(self) -> str:
        # A gateway on SQLite need not import the driver.
        from gateway.peers.channel import Channel

        peers, channel = self._peers, await asyncio.to_thread(Channel, self._database)
        lost = channel.start(peers.hear, peers.flush)
        peers.connect(channel)
        self.others = channel.other_listeners
        try:
            while peers.unheard_beats < MISSED_BEATS:
                peers.beat()
                if (await asyncio.wait([lost], timeout=BEAT_S))[0]:
                    return lost.result()
                if self._is_out and not peers.unheard_beats:
                    log.info("other gateways can be heard again")
                    self._is_out = False
            return "no notification arrives; the server is stalled, or a pooler does not keep sessions"
        finally:
            channel.close()
            peers.disconnect()


def _terms(settings: Settings, secret: bytes) -> dict[str, bytes]:
    values = {name: getattr(settings, name) for name in _SHARED_SETTINGS}
    values["policies"] = {name: policy.digest.hex() for name, policy in settings.policies.items()}
    ordered = {name: sorted(v.items()) if isinstance(v, dict) else v for name, v in values.items()}
    terms = {name: hmac.digest(b"", to_json(value), "sha256")[:8] for name, value in ordered.items()}
    return terms | {"secret": hmac.digest(secret, b"gateways", "sha256")[:8]}


async def _until(condition: Callable[[], bool], timeout_s: float) -> None:
    deadline_s = time.monotonic() + timeout_s
    while not condition() and time.monotonic() < deadline_s:  # noqa: ASYNC110
        await asyncio.sleep(0.005)
