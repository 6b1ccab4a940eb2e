"""Ejection, back-off and the way back, on a clock of the test's own."""

from gateway.upstream.replicas.outlier_detector import RAMP_S, Standing


def in_service():
    standing = Standing(first_rest_s=2)
    standing.check_passed(0)
    return standing


def rest_s(standing, from_s):
    """How long it stays out, with a check and any trial passed each second."""
    for waited_s in range(1000):
        standing.check_passed(from_s + waited_s)
        if standing.wants_trial(from_s + waited_s):
            standing.trial_passed(from_s + waited_s)
        if standing.up:
            return waited_s
    raise AssertionError("it never came back")


def test_a_replica_that_is_late_at_the_start_has_full_weight_at_once():
    standing = Standing()
    for now_s in range(9):
        standing.check_failed("not yet", now_s)
    standing.check_passed(9)
    assert (standing.up, standing.fault, standing.weight(9)) == (True, None, 1)


def test_rests_double_up_to_a_limit_and_are_forgiven():
    standing, now_s, rests = in_service(), 0, []
    for stays_up_s in (1, 1, 1, 1, 1, 1, 1, 301):
        now_s += stays_up_s
        standing.check_failed("refuses", now_s)
        rests.append(rest_s(standing, now_s))
        now_s += rests[-1]
    assert rests == [2, 4, 8, 16, 32, 64, 64, 2]


def test_weight_rises_after_a_return_or_a_restart():
    standing = in_service()
    standing.eject("hangs", 10)
    back_s = 10 + rest_s(standing, 10)
    assert [standing.weight(back_s + share * RAMP_S) for share in (0, 0.5, 1, 9)] == [0.1, 0.5, 1, 1]
    standing.restarted(500)
    assert (standing.up, standing.weight(500)) == (True, 0.1)


def test_after_failed_calls_only_a_trial_brings_it_back():
    standing = in_service()
    standing.eject("hangs", 0)
    standing.served(1)
    standing.check_passed(1)
    assert not standing.wants_trial(1)
    standing.check_passed(50)
    assert not standing.up and standing.wants_trial(50)
    standing.trial_failed("still", 50)
    assert rest_s(standing, 50) == 4


def test_failures_that_may_be_the_requests_only_ask_for_a_trial():
    standing = in_service()
    for _ in range(100):
        standing.failed()
    assert standing.up and standing.wants_trial(1)
    standing.trial_passed(1)
    assert standing.up and not standing.wants_trial(1)


def test_three_failures_in_a_row_that_others_made_good_eject_it():
    standing = in_service()
    for now_s in (1, 2):
        standing.blamed("500", now_s, now_s)
    standing.served(3)
    # The first failed before that answer.
    for failed_s in (2.5, 4, 5):
        standing.blamed("500", failed_s, 5)
    assert standing.up
    standing.blamed("500", 6, 6)
    assert (standing.up, standing.fault) == (False, "500")
