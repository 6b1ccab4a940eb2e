import time

from tests.support.messages import user


def test_calls_through_several_gateways_share_their_replicas_time(several, lasting):
    gateways, engine = several(gateways=2)
    began_s = time.monotonic()
    calls = [lasting.start(each, engine, [user(f"Hi {n}")]) for n, each in enumerate(2 * gateways.gateways)]
    time.sleep(together_s := 0.3)
    lasting.finish()
    assert [call.result().status_code for call in calls] == [200] * 4
    shares_s = [row.gpu_s for row in gateways.rows(4)]
    assert together_s < sum(shares_s) < time.monotonic() - began_s
    assert min(shares_s) > together_s / 5
