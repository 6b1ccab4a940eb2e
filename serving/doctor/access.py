"""Whether a replica answers without a key, and to whom."""

from collections.abc import Collection
from contextlib import suppress

import httpx
import psutil

from gateway.config.origins import is_loopback
from serving.doctor.findings import Finding


async def check_key(http: httpx.AsyncClient, url: str) -> Finding:
    request = http.build_request("GET", f"{url}/v1/models")
    request.headers.pop("authorization", None)
    if not (await http.send(request)).is_success:
        return Finding("key", "ok", "It refuses a call without its key.")
    return judge_open(request.url.host, listeners(request.url.port))


def listeners(port: int | None) -> list[str]:
    """The addresses at which this machine listens on a port."""
    # macOS shows sockets to root only.
    with suppress(psutil.AccessDenied):
        sockets = [each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        return [each.laddr.ip for each in sockets if each.laddr and each.laddr.port == port]
    return []


def judge_open(host: str, local_listeners: Collection[str]) -> Finding:
    # An engine that is reached through loopback may listen on other addresses too.
    exposed = next((each for each in (host, *local_listeners) if not is_loopback(each)), None)
    if exposed is None:
        return Finding("key", "ok", "It asks for no key, and listens on loopback only.")
    message = f"It asks for no key at {exposed}, so whoever reaches it bypasses the gateway and its tenants."
    fix = (
        "Set VLLM_API_KEY on the engine and `replica_api_key` on the gateway. Let only the gateway reach "
        "the engine too, as vLLM's key does not guard every route."
    )
    return Finding("key", "fault", message, fix)
