"""Follow the sources in `discover`. One that fails keeps its last answer, and is asked again."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from gateway.config.discovery import DnsName, Found, parse_source
from gateway.config.settings import Settings, SettingsError
from gateway.upstream.replicas.dns import follow_name

log = logging.getLogger(__name__)

Follower = Callable[[Callable[[Found], None]], Awaitable[None]]

_FIRST_RETRY_S, _LONGEST_RETRY_S = 0.25, 5.0


class Source:
    """`on_answer` is told whether the answer is the source's first. Raises `SettingsError`."""

    def __init__(self, address: str, settings: Settings, on_answer: Callable[[bool], None]) -> None:
        self.address, self._on_answer = address, on_answer
        self._follow = _follower(address, settings)
        self.found: Found = {}
        self.answers = False
        # Set by the first answer or failure.
        self.tried = asyncio.Event()
        self._fault: str | None = None

    async def follow(self) -> None:
        loop, retry_s = asyncio.get_running_loop(), _FIRST_RETRY_S
        while True:
            began_s = loop.time()
            try:
                await self._follow(self._take)
            # The resolver, the client and its credential plugins share no narrower class.
            except Exception as error:
                self._note(str(error) or type(error).__name__)
            if loop.time() - began_s > _LONGEST_RETRY_S:
                retry_s = _FIRST_RETRY_S
            await asyncio.sleep(retry_s)
            retry_s = min(2 * retry_s, _LONGEST_RETRY_S)

    def _take(self, found: Found) -> None:
        is_first = not self.tried.is_set()
        if found != self.found or not self.answers:
            log.info("%s lists %d replicas, %d cordoned", self.address, len(found), sum(found.values()))
        self.found, self.answers, self._fault = found, True, None
        self._on_answer(is_first)
        self.tried.set()

    def _note(self, fault: str) -> None:
        if fault != self._fault:
            log.warning("%s cannot be read, so its replicas stay as they are: %s", self.address, fault)
        self.answers, self._fault = False, fault
        self.tried.set()


def _follower(address: str, settings: Settings) -> Follower:
    source = parse_source(address)
    if isinstance(source, DnsName):
        return partial(follow_name, source, settings.health_interval_s)

    from gateway.upstream.replicas import slices

    if fault := slices.credentials_fault():
        raise SettingsError(f"discover: {address} needs a pod's service account or a kubeconfig: {fault}")
    return partial(slices.follow_service, source)
