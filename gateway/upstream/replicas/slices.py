"""Replicas from a Kubernetes Service's EndpointSlices. The client is slow to load, so import this late."""

import asyncio
import os
from collections.abc import Callable, Iterable
from contextlib import suppress

from lightkube import AsyncClient, ConfigError, KubeConfig
from lightkube.resources.discovery_v1 import EndpointSlice

from gateway.config.discovery import Found, Service, one_family, url_of

# A connection can die in silence, so no watch is trusted for longer than this before a fresh list.
_WATCH_S = 60


def credentials_fault() -> str | None:
    try:
        _credentials().get()
    except ConfigError as error:
        return str(error)
    # The parsers' errors share no narrower class, and can quote a token.
    except Exception:
        return "the file is not a valid kubeconfig"
    return None


def _credentials() -> KubeConfig:
    """As with kubectl, KUBECONFIG comes before the pod's service account."""
    named = os.environ.get("KUBECONFIG")
    return KubeConfig.from_file(named) if named else KubeConfig.from_env()


async def follow_service(source: Service, tell: Callable[[Found], None]) -> None:
    """Tell of each change, until the API server fails."""
    async with AsyncClient(_credentials(), source.namespace) as client:
        while True:
            await _list_and_watch(client, source, tell)


async def _list_and_watch(client: AsyncClient, source: Service, tell: Callable[[Found], None]) -> None:
    labels = {"kubernetes.io/service-name": source.name}
    listing = client.list(EndpointSlice, labels={**labels})
    slices = {_name(each): each async for each in listing}
    tell(replicas_in(slices.values(), source.port))
    changes = client.watch(EndpointSlice, labels={**labels}, resource_version=listing.resourceVersion)
    with suppress(TimeoutError):
        async with asyncio.timeout(_WATCH_S):
            async for change, changed in changes:
                slices[_name(changed)] = changed
                if change == "DELETED":
                    del slices[_name(changed)]
                tell(replicas_in(slices.values(), source.port))


def replicas_in(slices: Iterable[EndpointSlice], port: str | int | None) -> Found:
    """A pod that is terminating or not ready is cordoned. Health checks tell whether it can still serve."""
    found: Found = {}
    for each in slices:
        for endpoint in each.endpoints or () if each.addressType != "FQDN" else ():
            state = endpoint.conditions
            cordoned = state is not None and (state.ready is False or state.terminating is True)
            url = url_of(endpoint.addresses[0], _port_number(each, port))
            # A new pod can have the address of one that is still listed.
            found[url] = cordoned and found.get(url, True)
    return one_family(found)


def _port_number(of: EndpointSlice, port: str | int | None) -> int:
    if isinstance(port, int):
        return port
    numbers = {each.name or "": each.port for each in of.ports or () if each.port}
    if port is None and len(numbers) == 1:
        return next(iter(numbers.values()))
    if (name := port or "http") not in numbers:
        raise LookupError(f"the Service has no port named {name!r}; end the address with :NAME or :NUMBER")
    return numbers[name]


def _name(of: EndpointSlice) -> str | None:
    return of.metadata.name if of.metadata else None
