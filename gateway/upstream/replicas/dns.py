"""Replicas from a name's A or AAAA records."""

import asyncio
import socket
from collections.abc import Callable

from gateway.config.discovery import DnsName, Found, one_family, url_of

_TIMEOUT_S = 10.0
# A headless Service without a ready pod has no records. Any other error says nothing of the replicas.
_NO_RECORDS = (socket.EAI_NONAME, socket.EAI_NODATA)


async def follow_name(source: DnsName, interval_s: float, tell: Callable[[Found], None]) -> None:
    """Tell of each answer, until a lookup fails."""
    before: Found = {}
    while True:
        now = one_family({url_of(address, source.port): False for address in await resolve(source.name)})
        # One odd answer must not cool a replica's conversations, so it is first only cordoned.
        tell(dict.fromkeys(before, True) | now)
        before = now
        await asyncio.sleep(interval_s)


async def resolve(name: str) -> list[str]:
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            records = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in _NO_RECORDS:
            return []
        raise
    return sorted(str(address[0]) for *_, address in records)
