"""Where a gateway listens for the others, and the address that it gives them."""

import socket
from ipaddress import ip_address

import psutil

from gateway.config.settings import Settings, SettingsError

_EVERY_INTERFACE = ("0.0.0.0", "::")


def listen(settings: Settings) -> socket.socket:
    """On `host`, and so beyond loopback only if that is, or if `cluster_host` asks for it."""
    host = settings.host if settings.host in _EVERY_INTERFACE else settings.cluster_host or settings.host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, settings.cluster_port), family=family)
    except OSError as error:
        where = f"{host}, port {settings.cluster_port}"
        raise SettingsError(
            f"cluster_host, cluster_port: cannot listen on {where}: {error.strerror}"
        ) from None


def advertised(given: str | None, bound: tuple[str, int], toward_database: str) -> tuple[str, int]:
    """On every interface, it gives the one that reaches the database, as the others must reach that too."""
    host, port = bound
    if given or host not in _EVERY_INTERFACE:
        return given or host, port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    own = [each.address for card in psutil.net_if_addrs().values() for each in card if each.family == family]

    def rank(address: str) -> tuple[bool, bool, bool]:
        return ip_address(address).is_loopback, ip_address(address).is_link_local, address != toward_database

    return min(own, key=rank, default="localhost"), port
