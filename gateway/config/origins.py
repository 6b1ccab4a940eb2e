"""Web pages' origins. A browser lets any page post to loopback, where a gateway may have no keys."""

import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address

_HOST = re.compile(r"\[([0-9a-f:.]+)\](?::\d+)?|([^:]*?)\.?(?::\d+)?")
# Like a name without a dot, one under these cannot be registered in public.
_PRIVATE_DOMAINS = (".localhost", ".internal")
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:]+\])(?::(\d{1,5}))?/?", re.ASCII)
_DEFAULT_PORTS = {"http": "80", "https": "443"}


def web_origin(text: str) -> str:
    """As a browser spells it in `Origin`."""
    if not (match := _ORIGIN.fullmatch(text.lower())):
        raise ValueError("give an origin such as https://app.example:8443, in ASCII, with no path or `*`")
    scheme, host, port = match.groups()
    return f"{scheme}://{host}" + ("" if port in (None, _DEFAULT_PORTS.get(scheme)) else f":{port}")


def is_loopback(host: str) -> bool:
    return address.is_loopback if (address := _address(host)) else host == "localhost"


def is_own_host(host_header: str, allowed_hosts: Collection[str]) -> bool:
    """False for a name that a page's author may own, and have rebound to this machine's address."""
    if not (match := _HOST.fullmatch(host_header.lower())):
        return False
    name = match[1] or match[2]
    return "." not in name or name.endswith(_PRIVATE_DOMAINS) or name in allowed_hosts or bool(_address(name))


@lru_cache(64)
def _address(name: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(name)
    except ValueError:
        return None


def is_cross_origin(headers: Mapping[str, str]) -> bool:
    if site := headers.get("sec-fetch-site"):
        # `none` is the user's own doing, such as an address typed in.
        return site not in ("same-origin", "none")
    # Browsers send that header only to HTTPS and localhost, but this one with every POST.
    if (origin := headers.get("origin")) is not None:
        return origin.lower().partition("://")[2] != headers.get("host", "").lower() or origin == "null"
    return False
