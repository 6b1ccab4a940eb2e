"""Each data-parallel rank is a replica."""

import pytest

from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.support.gateway import RunningGateway
from tests.support.talk import Talk


def states(gateway):
    rows = gateway.http.get("/admin/replicas").json()["replicas"]
    return {row["url"].partition("#")[2]: row["state"] for row in rows}


def change(gateway, action, url):
    return gateway.http.post(f"/admin/replicas/{action}", json={"url": url})


@pytest.fixture
def ranked(running, tmp_path):
    engine = running(FakeEngine(ranks=2))
    gateway = running(RunningGateway([engine.url], tmp_path))
    wait_until(lambda: states(gateway) == {"rank=0": "up", "rank=1": "up"})
    return gateway, engine


def test_conversations_spread_over_the_ranks_and_each_stays_on_its_own(ranked):
    gateway, engine = ranked
    talks = [Talk(gateway, name=str(number)) for number in range(3)]
    for _ in range(4):
        for talk in talks:
            replica = talk.ask().headers["x-warmline-replica"]
            assert replica == f"{engine.url}#rank={engine.received[-1].rank}"
    assert all(talk.stayed() and not any(talk.misses()) for talk in talks)
    assert {call.rank for call in engine.received} == {0, 1}


def test_a_client_cannot_choose_the_rank(ranked):
    gateway, engine = ranked
    Talk(gateway, headers={"x-data-parallel-rank": "7"}).ask()
    assert engine.received[-1].rank in (0, 1)


@pytest.mark.parametrize(("ranks", "names"), [(1, [""]), (3, ["rank=0", "rank=1", "rank=2"])])
def test_a_restart_with_another_number_of_ranks_is_followed(ranked, ranks, names):
    gateway, engine = ranked
    talks = [Talk(gateway, name=str(number)).after(1) for number in range(2)]
    engine.ranks = ranks
    engine.restart()
    wait_until(lambda: states(gateway) == dict.fromkeys(names, "up"))
    assert all(talk.ask().is_success for talk in talks)


def test_a_rank_is_cordoned_alone_or_with_its_server_and_only_the_server_is_removed(ranked, running):
    gateway, engine = ranked
    change(gateway, "cordon", f"{engine.url}/#rank=0").raise_for_status()
    assert states(gateway) == {"rank=0": "cordoned", "rank=1": "up"}
    for number in range(3):
        Talk(gateway, name=str(number)).ask()
    assert {call.rank for call in engine.received} == {1}
    for action, state in (("cordon", "cordoned"), ("uncordon", "up")):
        change(gateway, action, engine.url).raise_for_status()
        assert set(states(gateway).values()) == {state}

    assert change(gateway, "cordon", f"{engine.url}#rank=2").status_code == 404
    assert "with its server" in change(gateway, "remove", f"{engine.url}#rank=1").text
    assert change(gateway, "remove", engine.url).status_code == 409
    change(gateway, "add", running(FakeEngine()).url).raise_for_status()
    change(gateway, "remove", engine.url).raise_for_status()
    assert list(states(gateway)) == [""]
