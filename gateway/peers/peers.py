"""The other gateways: who they are, and the news that goes to and from them. Alone, it does nothing."""

import asyncio
import logging
import secrets
import socket
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from msgspec import DecodeError, Raw, Struct, msgpack

from gateway.peers.turns import Agree, Ask, Turns

log = logging.getLogger(__name__)

T = TypeVar("T")

# A gateway is gone when this many of one's own beats have come back since it was heard. Counting them, and
# not seconds, blames no other gateway for a pause of this one or of the database.
MISSED_BEATS = 4


class Outlet(Protocol):
    is_free: bool

    def send(self, message: bytes) -> None: ...


class Beat(Struct):
    pass


class Hello(Struct):
    """Asks a gateway for its state."""

    gateway: str


class Introduced(Struct):
    """Follows a gateway's state. `terms` are hashes of the settings that all should share."""

    terms: dict[str, bytes]


class Goodbye(Struct):
    pass


class _Envelope(Struct, array_like=True):
    gateway: str
    # Which of its connections this is. News may have been lost between two.
    connection: int
    news: list[tuple[str, Raw]]


@dataclass(slots=True)
class _Peer:
    connection: int
    missed_beats: int = 0
    introduced: bool = False
    differs_in: list[str] = field(default_factory=list)


class Peers:
    def __init__(self) -> None:
        self.name = f"{socket.gethostname()}-{secrets.token_hex(4)}"
        self.terms: Mapping[str, bytes] = {}
        # What tells this gateway's state to one that lacks it, and what forgets a gateway that is gone.
        self.on_meeting: list[Callable[[], None]] = []
        self.on_parting: list[Callable[[str], None]] = []
        self.unheard_beats = 0
        self._known: dict[str, _Peer] = {}
        self._handlers: dict[str, tuple[msgpack.Decoder[Any], list[Callable[[str, Any], None]], bool]] = {}
        self._outlet: Outlet | None = None
        self._outbox: dict[Hashable, tuple[str, Raw]] = {}
        self._connection = self._unheard_envelopes = 0
        self._owes_state = False
        self._turns = Turns(self.name, self._known.keys(), self._post)
        self.take_turn = self._turns.take
        self.on(Ask, self._turns.asked, own_too=True)
        self.on(Agree, self._turns.agreed)
        self.on(Beat, self._beaten, own_too=True)
        self.on(Hello, self._greeted)
        self.on(Introduced, self._introduced)
        self.on(Goodbye, lambda gateway, _: self._part(gateway))

    @property
    def count(self) -> int:
        return len(self._known)

    @property
    def silent(self) -> Collection[str]:
        """Those that missed a turn and have said nothing since. What is known of them may be stale."""
        return self._turns.silent

    @property
    def introduced(self) -> int:
        return sum(peer.introduced for peer in self._known.values())

    @property
    def differing(self) -> int:
        return sum(bool(peer.differs_in) for peer in self._known.values())

    @property
    def has_told_all(self) -> bool:
        return not self._outbox and not self._unheard_envelopes

    def on(self, kind: type[T], handler: Callable[[str, T], None], own_too: bool = False) -> None:
        """A kind goes by its class's name. One that is not known, as from a newer version, is skipped."""
        self._handlers.setdefault(kind.__name__, (msgpack.Decoder(kind), [], own_too))[1].append(handler)

    def tell(self, news: object, about: Hashable = None) -> None:
        """It replaces any news `about` the same that has not left yet."""
        if self._known:
            self._post(news, about)

    async def in_turn(self, work: Callable[[], T], undo: Callable[[T], None] = lambda _: None) -> T:
        """`undo` is for a caller that is cancelled just as its work has been done."""
        if not self._turns.are_needed:
            return work()
        done: asyncio.Future[T] = asyncio.get_running_loop().create_future()

        def attempt() -> None:
            try:
                if not done.cancelled():
                    done.set_result(work())
            except Exception as error:
                done.set_exception(error)

        self._turns.take(attempt)
        try:
            return await done
        except asyncio.CancelledError:
            if not done.cancel() and not done.cancelled() and not done.exception():
                undo(done.result())
            raise

    async def catch_up(self) -> None:
        """Hear all that the others have done so far."""
        await self.in_turn(lambda: None)

    def connect(self, outlet: Outlet) -> None:
        self._outlet = outlet
        self._connection += 1
        self.unheard_beats = self._unheard_envelopes = 0

    def disconnect(self) -> None:
        self._outlet = None
        self._outbox.clear()
        for gateway in list(self._known):
            self._part(gateway)

    def beat(self) -> None:
        self.unheard_beats += 1
        self._post(Beat())

    def flush(self) -> None:
        if self._outbox and self._outlet and self._outlet.is_free:
            news, self._outbox = list(self._outbox.values()), {}
            self._unheard_envelopes += 1
            self._outlet.send(msgpack.encode(_Envelope(self.name, self._connection, news)))

    def hear(self, message: bytes) -> None:
        try:
            envelope = msgpack.decode(message, type=_Envelope)
        except DecodeError:
            return
        gateway = envelope.gateway
        if gateway != self.name:
            self._meet(gateway, envelope.connection)
        elif envelope.connection == self._connection:
            self._unheard_envelopes -= 1
        for kind, raw in envelope.news:
            decoder, handlers, own_too = self._handlers.get(kind, (None, [], False))
            try:
                if decoder and (own_too or gateway != self.name):
                    news = decoder.decode(raw)
                    for handler in handlers:
                        handler(gateway, news)
            except Exception:
                log.exception("news from gateway %s was not understood: %s", gateway, kind)
        if self._owes_state:
            self._owes_state = False
            for tell_state in self.on_meeting:
                tell_state()
            self._post(Introduced(dict(self.terms)))

    def _post(self, news: object, about: Hashable = None) -> None:
        if self._outlet:
            if not self._outbox:
                asyncio.get_running_loop().call_soon(self.flush)
            key: Hashable = len(self._outbox) if about is None else (type(news).__name__, about)
            self._outbox[key] = type(news).__name__, Raw(msgpack.encode(news))

    def _meet(self, gateway: str, connection: int) -> None:
        peer = self._known.get(gateway)
        if peer is None or peer.connection != connection:
            peer = self._known[gateway] = _Peer(connection)
            log.info("gateway %s has joined, which makes %d", gateway, self.count + 1)
            self._post(Hello(gateway))
            self._owes_state = True
        peer.missed_beats = 0
        self._turns.heard(gateway)

    def _greeted(self, _: str, hello: Hello) -> None:
        self._owes_state |= hello.gateway == self.name

    def _introduced(self, gateway: str, news: Introduced) -> None:
        peer = self._known[gateway]
        peer.differs_in = [name for name, mine in self.terms.items() if news.terms.get(name, mine) != mine]
        if peer.differs_in and not peer.introduced:
            log.error(
                "gateway %s uses this database with another %s, so calls that pass from one to the other "
                "may miss the cache or be limited otherwise; give all gateways the same",
                gateway,
                ", ".join(f"`{name}`" for name in peer.differs_in),
            )
        peer.introduced = True

    def _beaten(self, gateway: str, _: Beat) -> None:
        if gateway == self.name:
            self.unheard_beats = 0
            for name, peer in list(self._known.items()):
                peer.missed_beats += 1
                if peer.missed_beats >= MISSED_BEATS:
                    self._part(name)

    def _part(self, gateway: str) -> None:
        del self._known[gateway]
        log.info("gateway %s is gone, which leaves %d", gateway, self.count + 1)
        for forget in self.on_parting:
            forget(gateway)
        self._turns.parted(gateway)
