"""The addresses at which replicas are discovered. No I/O."""

import re
from ipaddress import ip_address
from typing import NamedTuple

# By URL, whether each replica is cordoned.
Found = dict[str, bool]

_LABEL = r"[a-z0-9](?:[a-z0-9-]{0,61}[a-z0-9])?"
_SERVICE = re.compile(rf"kubernetes://({_LABEL})(?:\.({_LABEL}))?(?::({_LABEL}))?")
_NAME = re.compile(r"dns://((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?):(\d{1,5})", re.ASCII)


class Service(NamedTuple):
    name: str
    # None for the gateway's own.
    namespace: str | None
    # The name of one of the Service's ports, or the number on which the pods listen.
    port: str | int | None


class DnsName(NamedTuple):
    name: str
    port: int


def parse_source(text: str) -> Service | DnsName:
    if match := _SERVICE.fullmatch(text):
        name, namespace, port = match.groups()
        return Service(name, namespace, _port(port) if port and port.isdecimal() else port)
    if match := _NAME.fullmatch(text):
        return DnsName(match[1], _port(match[2]))
    raise ValueError("write kubernetes://SERVICE[.NAMESPACE][:PORT] or dns://NAME:PORT")


def source_address(text: str) -> str:
    parse_source(text)
    return text


def url_of(address: str, port: int) -> str:
    """Spelled as `replica_url` spells it, so that an admin can name it."""
    ip = ip_address(address)
    host = f"[{ip}]" if ip.version == 6 else str(ip)
    return f"http://{host}" if port == 80 else f"http://{host}:{port}"


def one_family(found: Found) -> Found:
    """A replica with an address of each kind would be taken for two."""
    return {url: cordoned for url, cordoned in found.items() if "[" not in url} or found


def _port(digits: str) -> int:
    if not 1 <= int(digits) <= 65535:
        raise ValueError("a port is between 1 and 65535")
    return int(digits)
