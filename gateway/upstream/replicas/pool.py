"""The replicas that belong to the fleet."""

from collections.abc import Mapping

from gateway.schedule.tiers import Tiers
from gateway.upstream.replicas.discovery import Source
from gateway.upstream.replicas.health import Replica
from gateway.upstream.replicas.outlier_detector import OutlierDetector
from gateway.upstream.replicas.ranks import rank_urls, split_rank

# Far longer than any work that follows a call.
_REMEMBERED_S = 3600.0


class ReplicaPool(dict[str, Replica]):
    """By URL. A removed one is no longer listed, but work that is still in flight can index it."""

    def __init__(self, first_rest_s: float) -> None:
        super().__init__()
        self._first_rest_s = first_rest_s
        self.former: dict[str, Replica] = {}
        # Where they are discovered.
        self.sources: list[Source] = []
        self._idle_since_s: dict[str, float] = {}
        # Whether each server is cordoned, and any of its ranks by itself; and how many ranks each has.
        self._cordoned: Mapping[str, bool] = {}
        self._ranks: dict[str, int] = {}

    def __missing__(self, url: str) -> Replica:
        return self.former[url]

    @property
    def servers(self) -> list[str]:
        return [url for url in self._cordoned if split_rank(url)[1] is None]

    def set_servers(self, cordoned_by_url: Mapping[str, bool], slow_start: bool = True) -> list[Replica]:
        """Gives the replicas that have joined."""
        self._cordoned = cordoned_by_url
        self._ranks = {server: self._ranks.get(server, 1) for server in self.servers}
        wanted = {
            url: cordoned_by_url[server] or cordoned_by_url.get(url, False)
            for server, ranks in self._ranks.items()
            for url in rank_urls(server, ranks)
        }
        for url in self.keys() - wanted.keys():
            self.former[url] = self.pop(url)
            self[url].cordoned = True
        joined = [url for url in wanted if url not in self]
        for url in joined:
            # Its calls in flight stay watched, but it must be found up anew.
            self[url] = self.former.pop(url) if url in self.former else Replica(url)
            self[url].outlier_detector = OutlierDetector(self._first_rest_s, slow_start=slow_start)
        for url, cordoned in wanted.items():
            self[url].cordoned = cordoned
        return [self[url] for url in joined]

    def follow_ranks(self, checked: Replica) -> list[Replica]:
        """Make a replica of each rank that a check has found, and give those that are new."""
        if checked.url not in self or checked.ranks in (0, self._ranks[checked.server_url]):
            return []
        self._ranks[checked.server_url] = checked.ranks
        joined = self.set_servers(self._cordoned, checked.outlier_detector.slow_start)
        for replica in joined:
            replica.cards, replica.page, replica.ranks = checked.cards, checked.page, checked.ranks
            replica.tasks = checked.tasks
        return joined

    def tiers_of(self, replica: Replica) -> Tiers | None:
        """One that has yet to describe its tiers is taken to have a disk if its model's others had."""
        if not (replica.tiers and replica.tiers.is_unused):
            return replica.tiers
        others = (*self.values(), *self.former.values())
        has_disk = any(other.had_disk and other.base_model == replica.base_model for other in others)
        return replica.tiers._replace(has_disk=has_disk)

    def suited_to(self, features: frozenset[str], urls: list[str], now_s: float) -> list[str]:
        """Without those that refuse such calls or are far too slow.

        Never under half, or a client with flaky requests could empty the fleet.
        """
        replicas = map(self.__getitem__, urls)
        suited = [r.url for r in replicas if not (r.pace.is_unfit or r.refusals.rests_from(features, now_s))]
        return suited if 2 * len(suited) >= len(urls) else urls

    def is_retiring(self, replica: Replica) -> bool:
        """Whether its end is expected, as that of a pod in a rollout is."""
        model = replica.base_model
        return replica.cordoned and any(not r.cordoned and r.base_model == model for r in self.values())

    def with_leaving(self) -> list[Replica]:
        """The members, then the former ones that still have calls open."""
        return [
            *self.values(),
            *(replica for replica in self.former.values() if replica.hang_detector.open_calls),
        ]

    def forget_old(self, now_s: float) -> None:
        """Discovered addresses come and go without end. Call it often; the time is monotonic."""
        idle = (url for url, replica in self.former.items() if not replica.hang_detector.open_calls)
        self._idle_since_s = {url: self._idle_since_s.get(url, now_s) for url in idle}
        for url, since_s in self._idle_since_s.items():
            if now_s - since_s > _REMEMBERED_S:
                del self.former[url]
