"""The replicas that belong to the fleet."""

from gateway.replicas.health import Replica


class Members(dict[str, Replica]):
    """By URL. A removed one is no longer listed, but work that is still in flight can index it."""

    def __init__(self) -> None:
        super().__init__()
        self.former: dict[str, Replica] = {}

    def __missing__(self, url: str) -> Replica:
        return self.former[url]

    def with_leaving(self) -> list[Replica]:
        """The members, then the former ones that still have calls open."""
        return [*self.values(), *(replica for replica in self.former.values() if replica.pulse.flights)]
