"""Lead if this gateway has the lock, follow the one that has it, and decide alone if it cannot be reached."""

import asyncio
import hmac
import logging
import socket
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from pydantic_core import to_json

from gateway.cluster.client import ClusterClient
from gateway.cluster.connection import BEAT_S, OTHER_SECRET, Connection
from gateway.cluster.messages import Join, Message, Status
from gateway.cluster.server import ClusterServer, Session
from gateway.config.live import LiveSettings
from gateway.config.settings import RELOADED, Settings
from gateway.state.stored_calls import StoredCalls
from gateway.store.errors import StoreError
from gateway.store.folder import Store
from gateway.tasks import TaskSet
from gateway.tenants.limits import Balances

if TYPE_CHECKING:
    from gateway.cluster.lock import Holder, Lock

log = logging.getLogger(__name__)

_STARTING_S, _CONNECTING_S = 3.0, 2.0
# Once the leader is lost: how long calls wait for the next, and how often the lock is tried meanwhile.
_HANDOVER_S, _HURRY_S = 0.5, 0.05
# The longest that a new leader waits for the others to tell what they have running.
_GATHERING_S = 0.4
# How often a gateway that hears its leader looks at the lock. If that is free, as after an outage of the
# database, the leader has until the next look to take it again.
_FOLLOWER_BEATS = 3
_MAX_STRANGERS = 64
# Those that decide a prompt, a limit or a price.
_SHARED_SETTINGS = (*RELOADED, "tokenizer", "context_tokens", "output_reserve")


class Election:
    def __init__(
        self,
        live: LiveSettings,
        store: Store,
        client: ClusterClient,
        server: ClusterServer,
        calls: StoredCalls,
    ) -> None:
        self._settings, self._store, self._client, self._server = live.current, store, client, server
        self._calls, self._hashes, self._tasks = calls, _hashes(live.current), TaskSet()
        # By connection. None until the other side has shown that it is a gateway.
        self._followers: dict[Connection, Session | None] = {}
        self._leader: tuple[Holder, asyncio.Task[None]] | None = None
        # Runs from the loss of a leader until the next is found, or this gateway decides alone.
        self._handover: asyncio.TimerHandle | None = None
        self._settled, self._hurry = asyncio.Event(), asyncio.Event()
        self._complaint = ""
        client.on(Status, self._hear_status)
        server.on_introduction = self._compare_again
        live.on_change(self._follow_settings)

    @asynccontextmanager
    async def running(self, listener: socket.socket | None) -> AsyncIterator[None]:
        """Enters once the leader is known. Without a listener, this gateway is the only one."""
        self._decide_here()
        self._client.is_leader = listener is None
        try:
            if listener is None:
                yield
            else:
                async with self._standing(listener):
                    yield
        finally:
            self._server.reset()
            await self._server.tasks.close()

    @asynccontextmanager
    async def _standing(self, listener: socket.socket) -> AsyncIterator[None]:
        # A gateway on SQLite need not import the driver.
        from gateway.cluster.address import advertised
        from gateway.cluster.lock import Lock

        address = partial(advertised, self._settings.cluster_host, listener.getsockname()[:2])
        lock, thread = Lock(self._store.database, address), ThreadPoolExecutor(1)
        accepting = await asyncio.get_running_loop().create_server(self._accept, sock=listener)
        self._tasks.keep_running(partial(self._watch, lock, thread))
        self._tasks.keep_running(self._keep_reporting)
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._settled.wait(), _STARTING_S)
            yield
        finally:
            await self._tasks.close()
            thread.submit(lock.release)
            thread.shutdown(wait=False)
            accepting.close()
            self._report()
            self._end_handover()
            self._dismiss_followers()

    async def _watch(self, lock: "Lock", thread: ThreadPoolExecutor) -> None:
        """It runs on the event loop, so that a leader whose loop is stuck loses the lock."""
        was_free = is_away = False
        while True:
            may_take = not self._client.is_following or bool(self._handover) or was_free
            self._hurry.clear()
            try:
                holder = await asyncio.get_running_loop().run_in_executor(thread, lock.holder, may_take)
                was_free, is_away = not holder, False
            except StoreError as error:
                # Whoever leads goes on, for as long as no other is known to.
                if not is_away:
                    log.warning("no leader can be elected until the database answers: %s", error)
                holder, was_free, is_away = None, False, True
                self._settled.set()
            if holder:
                self._obey(holder)
            beats = _FOLLOWER_BEATS if self._client.is_following else 1
            with suppress(TimeoutError):
                async with asyncio.timeout(_HURRY_S if self._handover else beats * BEAT_S):
                    await self._hurry.wait()

    def _obey(self, holder: "Holder") -> None:
        if self._leader:
            known, following = self._leader
            # Calls that wait out a handover are decided here before the same leader is tried again.
            if known == holder and (self._handover or not following.done()):
                return
            if following.cancel():
                following.add_done_callback(lambda _: self._hurry.set())
                return
        if not holder.is_own:
            if self._client.is_leader:
                log.warning("this gateway is no longer the leader")
            self._client.is_leader = False
            self._leader = holder, self._tasks.start(self._follow(holder))
        elif not self._client.is_leader:
            self._client.is_leader, self._leader, self._complaint = True, None, ""
            log.info("this gateway is the leader, at %s port %d", holder.host, holder.port)
            self._tasks.start(self._take_over())

    async def _take_over(self) -> None:
        survivors = self._client.gateways - 1 if self._handover else 1
        self._server.hold()
        try:
            self._decide_here()
            with suppress(TimeoutError):
                async with asyncio.timeout(_GATHERING_S):
                    while len(self._server.sessions) < survivors:  # noqa: ASYNC110
                        await asyncio.sleep(_HURRY_S / 5)
                    await self._server.sync(self._server.sessions)
            self._server.placer.restore(await self._calls.latest())
        finally:
            self._server.release()
            self._settled.set()

    def _decide_alone(self) -> None:
        log.warning("there is no leader, so this gateway places and limits alone meanwhile")
        self._decide_here()

    def _decide_here(self) -> None:
        self._end_handover()
        if all(session.is_remote for session in self._server.sessions):
            self._server.sessions.add(own := Session(self._client.hear, is_remote=False))
            self._client.attach(partial(self._server.hear, own), is_following=False)
        self._report()

    async def _follow(self, holder: "Holder") -> None:
        connection, has_joined = Connection(self._store.secret, at_leader=False), False

        def join(_: int, message: Message) -> None:
            nonlocal has_joined
            if isinstance(message, Join):
                log.info("gateway %s is the leader", message.gateway)
                self._warn_if_different(message)
                self._end_handover()
                self._dismiss_followers()
                self._server.reset()
                connection.hear, has_joined, self._complaint = self._client.hear, True, ""
                self._client.attach(connection.send, is_following=True)
                if introduction.settings != self._hashes:
                    connection.send(0, self._introduction())
                self._settled.set()

        connection.hear, loop = join, asyncio.get_running_loop()
        connection.send(0, introduction := self._introduction())
        try:
            async with asyncio.timeout(_CONNECTING_S):
                await loop.create_connection(lambda: connection, holder.host, holder.port)
            why = await asyncio.shield(connection.closed)
        except OSError as error:
            why = str(error) or "it does not answer"
        finally:
            connection.close()
            if has_joined:
                self._client.attach(None, is_following=True)
                self._handover = loop.call_later(_HANDOVER_S, self._decide_alone)
                self._hurry.set()
        if has_joined:
            log.info("the leader is lost: %s", why)
        elif self._handover:
            # It may not know yet that it has the lock.
            self._leader = None
        else:
            self._complain(holder, why)

    def _complain(self, holder: "Holder", why: str) -> None:
        complaint = f"the leader at {holder.host} port {holder.port} cannot be joined: {why}"
        if complaint != self._complaint:
            advice = "give all gateways the same" if why == OTHER_SECRET else "see `cluster_host`"
            level = logging.ERROR if why == OTHER_SECRET else logging.WARNING
            log.log(level, "%s. This gateway places and limits alone meanwhile; %s", complaint, advice)
        self._complaint = complaint
        self._report()
        self._settled.set()

    def _accept(self) -> Connection:
        connection = Connection(self._store.secret, at_leader=True)
        if not self._client.is_leader or sum(not each for each in self._followers.values()) >= _MAX_STRANGERS:
            connection.close()
            return connection

        def join(_: int, message: Message) -> None:
            if isinstance(message, Join):
                self._server.limiter.adopt(message.balances, time.monotonic(), only_lower=True)
                self._warn_if_different(message)
                session = self._followers[connection] = Session(connection.send, introduction=message)
                self._server.sessions.add(session)
                connection.hear = partial(self._server.hear, session)
                connection.send(0, self._introduction())
                log.info("gateway %s has joined, which makes %d", message.gateway, len(self._server.sessions))
                self._report()

        def part(closed: asyncio.Future[str]) -> None:
            if (session := self._followers.pop(connection)) and session in self._server.sessions:
                self._server.drop(session)
                log.info(
                    "a gateway is gone, which leaves %d: %s", len(self._server.sessions), closed.result()
                )
                self._report()

        self._followers[connection], connection.hear = None, join
        connection.closed.add_done_callback(part)
        return connection

    def _dismiss_followers(self) -> None:
        for connection in self._followers:
            connection.close()

    def _end_handover(self) -> None:
        if self._handover:
            self._handover.cancel()
        self._handover = None

    async def _keep_reporting(self) -> None:
        balances: Balances = {}
        while True:
            await asyncio.sleep(BEAT_S)
            before, balances = balances, self._server.limiter.balances(time.monotonic())
            if balances != before:
                self._report()

    def _report(self) -> None:
        """With the balances, so that the next leader brings no new allowance."""
        sessions = self._server.sessions
        others = [each.introduction for each in sessions if each.introduction]
        differing = sum(bool(self._differences(each)) for each in others) + self._complaint.endswith(
            OTHER_SECRET
        )
        status = Status(len(sessions), differing, self._server.limiter.balances(time.monotonic()))
        for session in sessions:
            session.send(0, status)

    def _hear_status(self, _: int, status: Status) -> None:
        self._client.gateways, self._client.differing = status.gateways, status.differing
        if self._client.is_following:
            self._server.limiter.adopt(status.balances, time.monotonic(), only_lower=False)

    def _introduction(self) -> Join:
        name = f"{socket.gethostname()}:{self._settings.port}"
        return Join(name, self._hashes, self._server.limiter.balances(time.monotonic()))

    def _follow_settings(self, settings: Settings) -> None:
        self._hashes = _hashes(settings)
        if self._client.is_following:
            self._client.tell(0, self._introduction())
        else:
            self._compare_again(*(each.introduction for each in self._server.sessions if each.introduction))

    def _compare_again(self, *others: Join) -> None:
        for other in others:
            # No error, since the gateways cannot all reload at the same moment.
            self._warn_if_different(other, logging.WARNING)
        self._report()

    def _differences(self, other: Join) -> list[str]:
        return [name for name, mine in self._hashes.items() if other.settings.get(name, mine) != mine]

    def _warn_if_different(self, other: Join, level: int = logging.ERROR) -> None:
        if names := self._differences(other):
            log.log(
                level,
                "gateway %s uses this database with another %s, so calls that pass from one to the other "
                "may miss the cache or be limited otherwise; give all gateways the same",
                other.gateway,
                ", ".join(f"`{name}`" for name in names),
            )


def _hashes(settings: Settings) -> dict[str, bytes]:
    values = {name: getattr(settings, name) for name in _SHARED_SETTINGS}
    values["policies"] = {name: policy.model_dump_json() for name, policy in settings.policies.items()}
    values["tenants"] = {name: settings.tenant(name) for name in settings.tenants}
    ordered = {name: sorted(v.items()) if isinstance(v, dict) else v for name, v in values.items()}
    return {name: hmac.digest(b"", to_json(value), "sha256")[:8] for name, value in ordered.items()}
