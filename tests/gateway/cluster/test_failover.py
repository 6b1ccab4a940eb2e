"""The leader, a process, is killed or frozen while calls go through the others."""

import signal

import pytest

from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.stress.failover import load_through, wait_until_it_leads
from tests.support.processes import gateway_process
from tests.support.rotation import Rotation


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_losing_the_leader_fails_no_call_through_another_gateway(running, tmp_path, postgres, how):
    urls, database_url = [running(FakeEngine()).url for _ in range(2)], postgres.new_database()
    # A limit, so that slots pass to the next leader too.
    leader = gateway_process(
        tmp_path, urls, database_url=database_url, tenant_defaults__concurrency=100
    ).start()
    try:
        wait_until_it_leads(leader)
        others = running(Rotation(2, urls, tmp_path, database_url, tenant_defaults={"concurrency": 100}))
        others.wait_until_all_have_met(others=1)
        with load_through(others) as load:
            load.wait_for(12)
            leader.process.send_signal(how)
            others.wait_until_all_have_met()
            load.wait_for(12)
    finally:
        leader.stop(signal.SIGKILL)
    assert load.statuses.keys() == {200}
    wait_until(others.is_idle)
