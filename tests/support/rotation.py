"""Several gateways on one database, which take calls in turn as they would behind a round-robin balancer."""

import itertools
import threading
from contextlib import ExitStack
from pathlib import Path

from tests.fakes.background import wait_until
from tests.support.gateway import RunningGateway


class Rotation:
    """It stands in for one `RunningGateway`. Each gateway has a folder of its own."""

    def __init__(self, count, replica_urls, folder, database_url, **settings):
        self._count, self._urls, self._folder = count, replica_urls, Path(folder)
        self._settings = {"database_url": database_url, "health_interval_s": 0.5} | settings
        self._stack, self._names = ExitStack(), itertools.count()
        # Each client goes round by itself, so that no two successive calls of one meet the same gateway.
        self._clients, self._starts = threading.local(), itertools.count()
        self.gateways = []

    def __enter__(self):
        for _ in range(self._count):
            self.add()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def add(self, joins=True, **settings):
        gateway = RunningGateway(
            self._urls, self._folder / str(next(self._names)), **self._settings | settings
        )
        self.gateways.append(self._stack.enter_context(gateway).wait_for_replicas())
        if joins and self._settings["database_url"]:
            wait_until(lambda: gateway.app.cluster.is_leader or gateway.app.cluster.is_following)
        return gateway

    def remove(self, gateway):
        self.gateways.remove(gateway)
        gateway.__exit__()

    def next(self):
        self._clients.turn = getattr(self._clients, "turn", None) or itertools.count(next(self._starts))
        return self.gateways[next(self._clients.turn) % len(self.gateways)]

    @property
    def http(self):
        return self.next().http

    def chat(self, messages, headers=None, **fields):
        return self.next().chat(messages, headers, **fields)

    def rows(self, count=0, **having):
        def found():
            assert all(gateway.app.ledger.flush() for gateway in self.gateways)
            return self.gateways[0].rows(**having)

        wait_until(lambda: len(found()) >= count)
        return found()

    def row_of(self, response):
        self.rows(1, request_id=response.headers["x-request-id"])
        return self.gateways[0].row_of(response)

    def catch_up(self):
        """Return once each has heard what all have done so far. A question travels behind what was told."""
        for gateway in self.gateways * 2:
            gateway.loads()

    def has_no_background_work(self):
        self.catch_up()
        return all(gateway.has_no_background_work() for gateway in self.gateways)

    def is_idle(self):
        return all(gateway.is_idle() for gateway in self.gateways)

    @property
    def leader(self):
        return wait_until(lambda: [gateway for gateway in self.gateways if gateway.app.cluster.is_leader])[0]

    def wait_until_all_have_met(self, others=0):
        """`others` are gateways on the same database that are not in this rotation."""
        clusters = [gateway.app.cluster for gateway in self.gateways]

        def has_met(cluster):
            return cluster.gateways == len(clusters) + others and cluster.is_leader != cluster.is_following

        wait_until(lambda: all(map(has_met, clusters)) and sum(each.is_leader for each in clusters) <= 1)
        self.catch_up()
