"""Ports on this machine."""

import errno
import socket
from contextlib import ExitStack

from serving.errors import ServingError

LOOPBACK = "127.0.0.1"


def check_port(host: str, port: int) -> None:
    """Fail now rather than after a model has loaded."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ServingError(f"port {port} on {host} is in use; choose another with --port") from error
        raise ServingError(f"cannot listen on {host}, port {port}: {error.strerror}") from error


def free_ports(count: int, besides: int | None = None) -> list[int]:
    # Holding them all at once keeps them distinct.
    with ExitStack() as held:
        sockets = [held.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count + 1)]
        ports = [sock.getsockname()[1] for sock in sockets]
    return [port for port in ports if port != besides][:count]


def local_url(host: str, port: int) -> str:
    """Where this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
