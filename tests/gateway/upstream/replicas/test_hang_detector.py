"""Hangs against slow work, on a clock of the test's own."""

import pytest

from gateway.upstream.replicas.hang_detector import HangDetector, OpenCall


def first_verdict(
    tokens=100,
    streamed=True,
    began=False,
    counters="still",
    answers_trials=False,
    busy_calls=1,
    passes_checks=True,
    tokens_per_s=10_000,
    held=False,
    hang_detector=None,
):
    """What becomes of a call that stays silent for an hour, and at which second."""
    hang_detector, flight = hang_detector or HangDetector(), OpenCall(tokens, streamed, 0, print, held=held)
    hang_detector.open_calls = {flight}
    if tokens_per_s:
        hang_detector.prefilled(tokens_per_s, 1)
    if began:
        hang_detector.heard(flight, 0)
    for now_s in range(3600):
        hang_detector.counted({"none": (), "still": (7,), "moving": (7 + now_s,)}[counters], now_s)
        if hang_detector.take_hung(now_s, passes_checks) == [flight]:
            return "hung", now_s
        if hang_detector.lost(now_s, busy_calls) == [flight]:
            return "lost", now_s
        if hang_detector.is_quiet(now_s):
            hang_detector.asked(now_s)
            if answers_trials:
                hang_detector.answered(now_s, now_s)
    return None


CASES = {
    "a long queue or prefill": ({"counters": "moving"}, None),
    "a long answer that is not streamed": ({"counters": "moving", "streamed": False}, None),
    "the same without counters": ({"counters": "none", "streamed": False, "answers_trials": True}, None),
    "the same on a server with one slot": ({"counters": "none", "streamed": False}, ("hung", 605)),
    "a call that the engine counts as running": ({"answers_trials": True}, None),
    "a client that does not read": ({"began": True, "held": True}, None),
    "an engine that hangs": ({"tokens": 0}, ("hung", 25)),
    "a hang in mid-stream": ({"tokens": 100_000, "began": True}, ("hung", 25)),
    "one step may prefill all": ({"tokens": 100_000}, ("hung", 125)),
    "at a speed not yet known": ({"tokens": 4000, "tokens_per_s": None}, ("hung", 225)),
    "a hang without counters": ({"tokens": 0, "counters": "none"}, ("hung", 65)),
    "a frozen process": ({"tokens": 100_000, "passes_checks": False}, ("hung", 25)),
    "a stream that an idle engine dropped": ({"began": True, "answers_trials": True}, ("lost", 16)),
    "a call that an idle engine dropped": ({"answers_trials": True, "busy_calls": 0}, ("lost", 60)),
    "a stream that a busy engine dropped": ({"began": True, "counters": "moving"}, ("lost", 600)),
}


@pytest.mark.parametrize("case", CASES)
def test_verdicts(case):
    facts, verdict = CASES[case]
    assert first_verdict(**facts) == verdict


def test_a_hang_that_no_restart_confirms_earns_more_patience():
    def after(hangs, restarts):
        hang_detector = HangDetector()
        for _ in range(hangs):
            hang_detector.asked(-1000)
            assert hang_detector.take_hung(-1, True) == []
        if restarts:
            hang_detector.restarted()
        return first_verdict(tokens=0, hang_detector=hang_detector)[1]

    assert [after(1, False), after(2, False), after(9, False), after(2, True)] == [45, 85, 85, 25]


def test_clients_that_give_up_early_do_not_hide_a_hang():
    hang_detector = HangDetector()
    hang_detector.counted((7,), 0)
    hang_detector.asked(5)
    hang_detector.open_calls = {latest := OpenCall(0, True, 24, print)}
    assert (hang_detector.take_hung(24, True), hang_detector.take_hung(25, True)) == (None, [latest])


def given_up_s(passed_s=0, streamed=True, hidden_tokens=0, tokens=0, queued_until_s=0, token_s=0.02):
    """When a call with no output is given up on a busy replica. Later calls are served from `passed_s` on."""
    hang_detector = HangDetector()
    hang_detector.prefilled(10_000, 1)
    hang_detector.open_calls = {OpenCall(tokens, streamed, -10, print, hidden_tokens=hidden_tokens)}
    for now_s in range(3600):
        hang_detector.heard(OpenCall(0, True, now_s if now_s >= passed_s else -11, print), now_s)
        if hang_detector.passed_over(now_s, int(now_s < queued_until_s), token_s):
            return now_s
    return None


PASSED = {
    "a stream that later calls pass": ({}, 60),
    "one that waits its turn for an hour": ({"passed_s": 3600}, None),
    "time in the queue does not count": ({"passed_s": 1000}, 1060),
    "a long prefill": ({"tokens": 100_000}, 160),
    "an engine that never has an empty queue": ({"queued_until_s": 3600}, 600),
    "a tool call that a parser holds back": ({"hidden_tokens": 100_000}, 660),
    "a short answer that comes whole": ({"streamed": False, "hidden_tokens": 100}, 80),
    "the same at a speed not yet known": ({"streamed": False, "hidden_tokens": 100, "token_s": None}, 160),
    "a long one": ({"streamed": False, "hidden_tokens": 100_000}, None),
}


@pytest.mark.parametrize("case", PASSED)
def test_a_call_with_no_output_on_a_busy_replica(case):
    facts, at_s = PASSED[case]
    assert given_up_s(**facts) == (at_s and pytest.approx(at_s, abs=1))
