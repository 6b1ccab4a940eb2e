"""The connection to the leader, and the address that is given for it."""

import asyncio
import socket
from contextlib import asynccontextmanager
from types import SimpleNamespace

import psutil
import pytest

from gateway.cluster.address import advertised, listen
from gateway.cluster.connection import OTHER_SECRET, Connection
from gateway.cluster.messages import Learned, Message
from gateway.config.settings import Settings, SettingsError

# A running gateway of another version goes by these.
TAGS = """join status sync admit reserve reserved identify identified keep place waiting placed running
prefilled timed end charged warming find_trace find_ends find_loads found may_summarise may_warm permission
give_way refused learned quarantined spent forced"""


@asynccontextmanager
async def leader():
    heard = asyncio.Queue()

    def accept():
        accepted.append(connection := Connection(b"secret", at_leader=True))
        connection.hear = lambda *message: heard.put_nowait(message)
        return connection

    accepted = []
    async with await asyncio.get_running_loop().create_server(accept, "127.0.0.1", 0) as server:
        try:
            async with asyncio.timeout(30):
                yield server.sockets[0].getsockname(), heard
        finally:
            for connection in accepted:
                connection.close()


async def connected(address, secret):
    loop = asyncio.get_running_loop()
    return (await loop.create_connection(lambda: Connection(secret, at_leader=False), *address))[1]


def test_messages_keep_their_tags():
    assert [kind.__struct_config__.tag for kind in Message.__subclasses__()] == TAGS.split()


def test_messages_of_any_size_arrive_in_order_and_only_with_the_secret():
    messages = list(enumerate(Learned(b"key", bytes(size)) for size in (0, 300_000, 1)))

    async def play():
        async with leader() as (address, heard):
            stranger = await connected(address, b"another")
            stranger.send(9, Learned(b"key", b"value"))
            assert await stranger.closed == OTHER_SECRET and heard.empty()
            gateway = await connected(address, b"secret")
            for message in messages:
                gateway.send(*message)
            assert [await heard.get() for _ in messages] == messages
            gateway.close()

    asyncio.run(play())


@pytest.mark.parametrize(
    "sent",
    [
        b"GET / HTTP/1.1\r\n" * 4,
        b"warmline cluster 002\n" + bytes(16),
        b"warmline cluster 001\n" + b"\xff" * 40,
    ],
    ids=["http", "another version", "a large batch before any signature"],
)
def test_what_is_no_gateway_of_this_version_gets_only_the_greeting(sent):
    async def play():
        async with leader() as (address, heard):
            reader, writer = await asyncio.open_connection(*address)
            writer.write(sent)
            assert len(await reader.read()) == len(b"warmline cluster 001\n") + 16 and heard.empty()
            writer.close()

    asyncio.run(play())


@pytest.mark.parametrize(
    ("given", "bound", "toward_database", "expected"),
    [
        (None, "127.0.0.1", "10.0.0.2", "127.0.0.1"),
        (None, "10.0.0.1", "10.0.0.2", "10.0.0.1"),
        (None, "0.0.0.0", "10.0.0.2", "10.0.0.2"),
        # Through a proxy beside the gateway, and through a Unix socket.
        (None, "0.0.0.0", "127.0.0.1", "10.0.0.1"),
        (None, "0.0.0.0", "", "10.0.0.1"),
        (None, "::", "10.0.0.2", "fd00::1"),
        ("gateway-1", "0.0.0.0", "10.0.0.2", "gateway-1"),
    ],
)
def test_the_address_that_is_given(monkeypatch, given, bound, toward_database, expected):
    own = ["127.0.0.1", "::1", "fe80::1%eth0", "fd00::1", "10.0.0.1", "10.0.0.2"]
    card = [SimpleNamespace(address=a, family=socket.AF_INET6 if ":" in a else socket.AF_INET) for a in own]
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: {"eth0": card})
    assert advertised(given, (bound, 8001), toward_database) == (expected, 8001)


def test_a_gateway_on_loopback_stays_there_and_a_taken_port_is_named():
    with listen(Settings()) as listener:
        host, port = listener.getsockname()
        assert host == "127.0.0.1"
        with pytest.raises(SettingsError, match=f"cluster_port: cannot listen on 127.0.0.1, port {port}"):
            listen(Settings(cluster_port=port))
