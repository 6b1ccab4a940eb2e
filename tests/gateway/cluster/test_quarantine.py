"""A request that crashes engines, sent through several gateways."""

from concurrent.futures import ThreadPoolExecutor

from tests.fakes.faulty import POISON, FaultyEngine
from tests.gateway.tenants.test_tenancy import code
from tests.gateway.upstream.replicas.test_crashes import QUARANTINED, crashes
from tests.support.messages import user
from tests.support.rotation import Rotation


def test_it_costs_two_replicas_in_all_and_the_next_leader_refuses_it_too(running, tmp_path, postgres):
    engines = [running(FaultyEngine(crash_after_s=0.2)) for _ in range(4)]
    rotation = running(Rotation(2, [engine.url for engine in engines], tmp_path, postgres.new_database()))
    rotation.wait_until_all_have_met()
    with ThreadPoolExecutor(8) as pool:
        copies = [pool.submit(gateway.chat, [user(POISON)]) for gateway in rotation.gateways * 4]
        assert {code(copy.result()) for copy in copies} == {QUARANTINED}
    rotation.catch_up()
    rotation.remove(rotation.leader)
    assert code(rotation.leader.chat([user(POISON)])) == QUARANTINED
    assert crashes(engines) == 2
