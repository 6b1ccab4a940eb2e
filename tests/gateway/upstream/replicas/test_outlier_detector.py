"""Ejection, back-off and the way back, on a clock of the test's own."""

from gateway.upstream.replicas.outlier_detector import SLOW_START_S, OutlierDetector


def in_service():
    outlier_detector = OutlierDetector(first_rest_s=2)
    outlier_detector.check_passed(0)
    return outlier_detector


def rest_s(outlier_detector, from_s):
    """How long it stays out, with a check and any trial passed each second."""
    for waited_s in range(1000):
        outlier_detector.check_passed(from_s + waited_s)
        if outlier_detector.wants_trial(from_s + waited_s):
            outlier_detector.trial_passed(from_s + waited_s)
        if outlier_detector.up:
            return waited_s
    raise AssertionError("it never came back")


def test_a_replica_that_is_late_at_the_start_has_full_weight_at_once():
    outlier_detector = OutlierDetector()
    for now_s in range(9):
        outlier_detector.check_failed("not yet", now_s)
    outlier_detector.check_passed(9)
    assert (outlier_detector.up, outlier_detector.fault, outlier_detector.weight(9)) == (True, None, 1)


def test_rests_double_up_to_a_limit_and_are_forgiven():
    outlier_detector, now_s, rests = in_service(), 0, []
    for stays_up_s in (1, 1, 1, 1, 1, 1, 1, 301):
        now_s += stays_up_s
        outlier_detector.check_failed("refuses", now_s)
        rests.append(rest_s(outlier_detector, now_s))
        now_s += rests[-1]
    assert rests == [2, 4, 8, 16, 32, 64, 64, 2]


def test_weight_rises_after_a_return_or_a_restart():
    outlier_detector = in_service()
    outlier_detector.eject("hangs", 10)
    back_s = 10 + rest_s(outlier_detector, 10)
    assert [outlier_detector.weight(back_s + share * SLOW_START_S) for share in (0, 0.5, 1, 9)] == [
        0.1,
        0.5,
        1,
        1,
    ]
    outlier_detector.restarted(500)
    assert (outlier_detector.up, outlier_detector.weight(500)) == (True, 0.1)


def test_after_failed_calls_only_a_trial_brings_it_back():
    outlier_detector = in_service()
    outlier_detector.eject("hangs", 0)
    outlier_detector.served(1)
    outlier_detector.check_passed(1)
    assert not outlier_detector.wants_trial(1)
    outlier_detector.check_passed(50)
    assert not outlier_detector.up and outlier_detector.wants_trial(50)
    outlier_detector.trial_failed("still", 50)
    assert rest_s(outlier_detector, 50) == 4


def test_failures_that_may_be_the_requests_only_ask_for_a_trial():
    outlier_detector = in_service()
    for _ in range(100):
        outlier_detector.failed()
    assert outlier_detector.up and outlier_detector.wants_trial(1)
    outlier_detector.trial_passed(1)
    assert outlier_detector.up and not outlier_detector.wants_trial(1)


def test_three_failures_in_a_row_that_others_made_good_eject_it():
    outlier_detector = in_service()
    for now_s in (1, 2):
        outlier_detector.blamed("500", now_s, now_s)
    outlier_detector.served(3)
    # The first failed before that answer.
    for failed_s in (2.5, 4, 5):
        outlier_detector.blamed("500", failed_s, 5)
    assert outlier_detector.up
    outlier_detector.blamed("500", 6, 6)
    assert (outlier_detector.up, outlier_detector.fault) == (False, "500")
