"""The replicas that belong to the fleet."""

from gateway.replicas.discovery import Source
from gateway.replicas.health import Replica

# Far longer than any work that follows a call.
_REMEMBERED_S = 3600.0


class Members(dict[str, Replica]):
    """By URL. A removed one is no longer listed, but work that is still in flight can index it."""

    def __init__(self) -> None:
        super().__init__()
        self.former: dict[str, Replica] = {}
        # Where they are discovered.
        self.sources: list[Source] = []
        self._idle_since_s: dict[str, float] = {}

    def __missing__(self, url: str) -> Replica:
        return self.former[url]

    def with_leaving(self) -> list[Replica]:
        """The members, then the former ones that still have calls open."""
        return [*self.values(), *(replica for replica in self.former.values() if replica.pulse.flights)]

    def forget_old(self, now_s: float) -> None:
        """Discovered addresses come and go without end. Call it often; the time is monotonic."""
        idle = (url for url, replica in self.former.items() if not replica.pulse.flights)
        self._idle_since_s = {url: self._idle_since_s.get(url, now_s) for url in idle}
        for url, since_s in self._idle_since_s.items():
            if now_s - since_s > _REMEMBERED_S:
                del self.former[url]
