from collections import Counter

from gateway.schedule.placement import Demand, Placer

REPLICAS = ["a", "b", "c", "d"]


def finished(placer, demand, replicas=REPLICAS, now_s=0):
    lease = placer.place(demand, replicas, now_s)
    lease.release(now_s)
    return lease.replica


def test_conversations_that_show_no_load_between_calls_still_spread():
    placer = Placer()
    assert Counter(finished(placer, Demand(str(n), 5000)) for n in range(12)) == dict.fromkeys(REPLICAS, 3)


def test_conversations_far_apart_in_time_take_turns():
    placer = Placer()
    assert [finished(placer, Demand(str(n), 5000), now_s=n * 1000) for n in range(4)] == REPLICAS


def test_a_warm_conversation_stays_on_its_busy_replica():
    placer = Placer()
    for n in range(5):
        placer.place(Demand(str(n), 9000), ["b"], 0)
    assert finished(placer, Demand("warm", 5000, "b", 4000)) == "b"


def test_a_conversation_whose_replica_is_gone_is_counted_only_where_it_goes():
    placer = Placer()
    finished(placer, Demand("one", 100), ["a"])
    assert finished(placer, Demand("one", 200, "a", 100), ["b"]) == "b"
    assert [len(placer.loads[replica].idle) for replica in "ab"] == [0, 1]


def test_a_new_conversation_avoids_a_long_prefill_until_it_is_done():
    placer = Placer()
    long_prefill = placer.place(Demand("long", 100_000), ["a"], 0)
    for n in range(3):
        placer.place(Demand(str(n), 300), ["b"], 0).prefilled()
    assert finished(placer, Demand("new", 1000), ["a", "b"]) == "b"
    long_prefill.prefilled()
    assert finished(placer, Demand("newer", 1000), ["a", "b"]) == "a"


def test_a_repeated_opening_follows_the_first_only_if_it_is_long():
    for tokens, expected in [(20_000, "a"), (5, "b")]:
        placer = Placer()
        finished(placer, Demand("first", tokens))
        assert finished(placer, Demand("again", tokens, holders={"a"})) == expected


def test_idle_conversations_are_forgotten():
    placer = Placer()
    for n in range(1000):
        finished(placer, Demand(str(n), 100), ["a"], now_s=n * 10)
    assert len(placer.loads["a"].idle) == 13


def test_a_resident_conversation_counts_once_at_its_latest_size_until_it_moves_or_is_forgotten():
    placer = Placer()
    residents = placer.loads["a"].residents
    finished(placer, Demand("idle", 700), ["a"])
    finished(placer, Demand("busy", 100), ["a"])
    branches = [placer.place(Demand("busy", tokens, "a", 100), ["a"], 1) for tokens in (200, 300)]
    summary = placer.place(Demand("", 5000), ["a"], 1)
    assert residents(1) == {"idle": 700, "busy": 300}
    summary.release(2, returns=False)
    branches[0].release(2)
    assert residents(121) == {"busy": 300}
    branches[1].release(121)
    assert residents(240) == {"busy": 300}
    finished(placer, Demand("busy", 400, "a", 300), ["b"], now_s=240)
    assert (residents(240), placer.loads["b"].residents(240)) == ({}, {"busy": 400})
