"""What a client, the ledger and the operator get when a provider fails."""

import json

import pytest

from tests.fakes.background import wait_until
from tests.support.messages import prose, user
from tests.support.providers import FakeAnthropic, FakeOpenAI

QUESTION = [user("Hello?")]
SECRET = "org-1234 sk-abc"
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": SECRET}}

# The provider's status and error, then the client's status and code, and how many tries were made.
FAILURES = [
    (429, {"type": "rate_limit_error", "message": SECRET}, 429, "provider_rate_limited", 1),
    (429, {"code": "insufficient_quota", "message": SECRET}, 502, "provider_refused", 1),
    (400, {"message": f"Your credit balance is too low. {SECRET}"}, 502, "provider_refused", 1),
    (401, {"message": SECRET}, 502, "provider_refused", 1),
    (404, {"message": SECRET}, 502, "provider_refused", 1),
    (307, None, 502, "provider_refused", 1),
    (500, "a page", 502, "provider_failed", 2),
    (529, OVERLOADED["error"], 502, "provider_failed", 2),
    (400, {"message": "Too many stops.", "param": "stop"}, 400, None, 1),
    (400, {"code": "context_length_exceeded", "message": "No."}, 400, "context_length_exceeded", 1),
]


def test_each_failure_has_its_status_and_keeps_the_account_secret(host, kind, caplog):
    gateway, provider = host(kind())
    for stream, (status, error, expected, code, tries) in enumerate(FAILURES):
        provider.bodies.clear()
        provider.failures += [(status, error, {"retry-after": "17", "location": "/elsewhere"})] * tries
        response = gateway.chat(QUESTION, model="far", stream=bool(stream % 2))
        assert (response.status_code, response.json()["error"]["code"]) == (expected, code), status
        assert len(provider.bodies) == tries and SECRET not in response.text + caplog.text
        assert response.headers.get("retry-after") == ("17" if expected == 429 else None)
        assert (gateway.row_of(response).outcome, gateway.row_of(response).input_tokens) == (code or "400", 0)
        assert code or response.json()["error"]["message"] == error["message"]


def test_the_fleet_report_has_the_state_of_the_latest_call(host):
    gateway, provider = host(FakeOpenAI())

    def state():
        [model] = gateway.loads()["hosted"]
        return model["state"], model["fault"], model["running_calls"]

    assert state() == ("unused", None, 0)
    provider.stop()
    assert gateway.chat(QUESTION, model="far").json()["error"]["code"] == "provider_failed"
    assert state() == ("down", "it could not be reached", 0)
    provider.start()
    assert gateway.chat(QUESTION, model="far").is_success and state() == ("up", None, 0)


def test_a_stream_is_tried_again_only_before_its_first_text(host, kind):
    gateway, provider = host(kind())
    provider.answers += [{"text": "Lost.", "breaks": OVERLOADED, "after": 1}, {"text": "abcd"}]
    response = gateway.chat(QUESTION, model="far", stream=True)
    assert (
        response.text.count('"role"') == 1
        and '"cd"' in response.text
        and response.text.endswith("[DONE]\n\n")
    )

    for breaks in (OVERLOADED, "close", {"type": "error", "error": 1}):
        provider.answers.append({"text": "abcd", "breaks": breaks})
        response = gateway.chat(QUESTION, model="far", stream=True)
        error = json.loads(response.text.rpartition("data: ")[2])["error"]
        assert (
            '"ab"' in response.text and error["code"] == "provider_failed" and "[DONE]" not in response.text
        )
    assert len(provider.bodies) == 5


def test_a_client_that_leaves_ends_the_call_and_is_still_counted(host, kind):
    gateway, provider = host(kind())
    provider.answers.append({"text": prose(600), "breaks": "hang"})
    body = {"model": "far", "messages": [user(prose(9000))], "stream": True}
    with gateway.http.stream("POST", "/v1/chat/completions", json=body) as response:
        next(response.iter_lines())
    wait_until(lambda: provider.open_calls == 0)
    [row] = gateway.rows(1)
    assert (
        (row.outcome, row.estimated) == ("stopped", True)
        and row.input_tokens > 2000
        and row.output_tokens > 50
    )


def test_a_silent_provider_is_given_up_and_not_paid_twice(host):
    gateway, provider = host(FakeAnthropic(), timeout_s=0.5)
    provider.answers.append({"text": "Never.", "breaks": "hang", "after": 1})
    response = gateway.chat(QUESTION, model="far", stream=True)
    assert "silent" in response.json()["error"]["message"] and len(provider.bodies) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_each_stop_reason_has_a_finish_or_is_an_error(host, stream):
    gateway, provider = host(FakeAnthropic())
    for stop, expected in {
        "max_tokens": '"finish_reason":"length"',
        "model_context_window_exceeded": '"finish_reason":"length"',
        "refusal": '"finish_reason":"content_filter"',
        "stop_sequence": '"finish_reason":"stop"',
        "schema_enforcement_failed": "provider_failed",
    }.items():
        provider.answers.append({"text": "Well", "stop": stop})
        assert expected in gateway.chat(QUESTION, model="far", stream=stream).text
