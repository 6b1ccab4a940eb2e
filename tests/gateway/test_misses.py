"""Misses that are not the client's doing, and how a miss is told."""

import json

import pytest
from openai.types.responses.response import PromptCacheDiagnostics
from pydantic import TypeAdapter

from bench.replay.causes import check_causes
from bench.replay.engine import Encoder
from gateway.misses.causes import CAUSES
from tests.bench.benching import recorded
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine, day
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, prose, system, tool_round, user
from tests.support.talk import RULES, TOOLS, Talk, calling, miss_in


def whole_blocks(call):
    return call.prompt_tokens // 16 * 16


def test_a_first_call_is_cold_and_a_warm_one_has_no_cause(start):
    gateway, engine = start()
    Talk(gateway).after(3)
    rows = gateway.rows(3)
    assert [(row.cause, row.lost_tokens) for row in rows] == [("cold", 0), (None, 0), (None, 0)]
    assert sum(row.distinct_tokens for row in rows) == engine.received[-1].prompt_tokens
    assert rows[0].saved_s == 0 < rows[1].saved_s


@pytest.mark.parametrize(
    ("cause", "strike"),
    [
        ("evicted", lambda gateway, engine: engine.evict()),
        ("replica_restarted", lambda gateway, engine: gateway.restart(engine)),
        ("date_changed", lambda gateway, engine: setattr(engine, "today", day(1))),
    ],
)
def test_the_engines_own_doing(start, cause, strike):
    gateway, engine = start(template="dated")
    talk = Talk(gateway).after(2)
    strike(gateway, engine)
    row = gateway.row_of(talk.ask())
    assert (row.cause, row.lost_tokens, row.place) == (cause, whole_blocks(engine.received[1]), None)
    assert 0 < row.lost_s < row.prefill_s
    assert gateway.row_of(talk.ask()).cause is None


def test_a_restart_between_two_health_checks_is_not_taken_for_an_eviction(start):
    gateway, engine = start(settings={"health_interval_s": 600})
    talk = Talk(gateway).after(2)
    engine.restart()
    assert gateway.row_of(talk.ask()).cause == "replica_restarted"


def test_a_conversation_that_lost_its_replica_has_moved_and_its_failed_try_has_a_row(start):
    gateway, *engines = start(2, settings={"health_interval_s": 600})
    talk = Talk(gateway).after(2)
    home = next(engine for engine in engines if engine.received)
    home.stop()
    response = talk.ask()
    home.start()
    rows = {row.outcome: row for row in gateway.rows(2, request_id=response.headers["x-request-id"])}
    assert (rows["retried"].replica, rows["retried"].input_tokens) == (home.url, 0)
    assert (rows["ok"].cause, rows["ok"].lost_tokens) == ("moved", whole_blocks(home.received[1]))


@pytest.mark.parametrize("template", ["strips_reasoning", "rewrites_tool_loop", "moves_tools"])
def test_a_template_that_renders_a_turn_anew_is_told_from_an_eviction(start, template):
    def reply(body):
        said = calling(path="a") if len(body["messages"]) % 6 else assistant("Done.")
        return said | {"reasoning": prose(300)}

    gateway, engine = start(template=template, reply=reply)
    talk = Talk(gateway, tools=TOOLS)
    for _ in range(2):
        talk.ask(), talk.answer_calls(), talk.answer_calls()
    assert talk.misses() == [None, None, None, "template_rewrote", None, None]
    talk.ask()
    engine.evict()
    assert gateway.row_of(talk.answer_calls()).cause == "evicted"


def test_a_small_edit_does_not_take_the_blame_for_an_eviction(start):
    gateway, engine = start()
    talk = Talk(gateway).after(5)
    talk.messages[-2]["content"] += " Thanks."
    engine.evict()
    assert gateway.row_of(talk.ask()).cause == "evicted"


def test_a_conversation_that_changes_model_and_back_returns_to_its_replica(running, tmp_path):
    engines = [running(FakeEngine(model=model)) for model in (MODEL, MODEL, MODEL, "other")]
    gateway = running(RunningGateway([engine.url for engine in engines], tmp_path)).wait_for_replicas()
    wait_until(lambda: len(gateway.http.get("/v1/models").json()["data"]) == 2)
    talk = Talk(gateway).after(2)
    for model in ("other", MODEL):
        talk.fields["model"] = model
        talk.ask()
    assert talk.misses() == [None, None, "model_changed", "model_changed"]
    assert sorted(len(engine.received) for engine in engines) == [0, 0, 1, 3]


@pytest.mark.parametrize("stream", [False, True])
def test_an_engine_that_reports_no_cached_tokens_is_accused_of_nothing(start, stream):
    gateway, _ = start(reports_cached=False)
    talk = Talk(gateway).after(2)
    response = gateway.chat([system(RULES.upper()), *talk.messages[1:], user("next")], stream=stream)
    assert talk.misses() == [None, None]
    assert miss_in(response)["cause"] == gateway.row_of(response).cause == "system_changed"
    assert "tokens_lost" not in miss_in(response)


def test_a_call_that_failed_left_nothing_to_lose(start):
    gateway, _ = start()
    talk = Talk(gateway).after(2)
    question = user(prose(3000))
    assert gateway.chat([*talk.messages, question], continue_final_message=True).status_code == 400
    assert not miss_in(talk.say(question))


def test_a_raw_prompt_is_explained_too(start):
    gateway, engine = start()
    for prompt in (RULES, RULES + " More."):
        engine.evict()
        response = gateway.http.post("/v1/completions", json={"model": MODEL, "prompt": prompt})
    assert gateway.row_of(response).cause == "evicted"


def test_injected_faults_of_every_cause_are_told_apart():
    def conversation(number):
        messages = [system(RULES)]
        for turn in range(7):
            seed = f"{number}.{turn}"
            messages += [
                user(prose(300, seed)),
                *tool_round(prose(600, seed), tag=seed),
                assistant(prose(200, seed)),
            ]
        return {"tools": TOOLS, "messages": messages}

    result = check_causes(recorded([conversation(n) for n in range(12)]), 12, Encoder(MODEL), 131_072)
    # The others are no loss of what the previous call prefilled.
    assert set(result.lost_tokens) == set(CAUSES) - {"cold", "head_differs", "reasoning_dropped"}
    assert result.right_tokens.total() >= 0.99 * result.lost_tokens.total(), result
    assert result.invented_tokens < 0.01 * result.lost_tokens.total(), result


class TestComparisonWithAResponse:
    @staticmethod
    def diagnose(talk, response_id, stream=False):
        options = {"prompt_cache_options": {"comparison_response_id": response_id}, "stream": stream}
        response = talk.gateway.chat([*talk.messages, user("next")], talk.headers, **talk.fields, **options)
        last = response.text.split("data: ")[-2] if stream else response.text
        diagnostics = json.loads(last)["prompt_cache_diagnostics"]
        TypeAdapter(PromptCacheDiagnostics).validate_python(diagnostics, strict=True)
        return diagnostics

    @pytest.mark.parametrize("stream", [False, True])
    @pytest.mark.parametrize(
        ("change", "reason"),
        [
            (lambda talk: talk.fields.update(tools=TOOLS[1:]), "tools_changed"),
            (lambda talk: talk.fields.update(reasoning_effort="high"), "reasoning_effort_changed"),
            (lambda talk: talk.messages[1].update(content="other"), "input_changed"),
            (lambda talk: talk.messages.__delitem__(slice(1, 3)), "context_compacted"),
        ],
    )
    def test_a_miss_has_openais_reason(self, start, stream, change, reason):
        gateway, engine = start(reports_cached="at the end")
        talk = Talk(gateway, tools=TOOLS).after(4)
        change(talk)
        told = self.diagnose(talk, talk.responses[-1].json()["id"], stream)
        before, after = engine.received[-2:]
        assert (told["type"], told["reason"]) == ("cache_miss", reason)
        assert told["comparison_reusable_tokens"] == before.prompt_tokens
        expected = min(before.prompt_tokens, after.prompt_tokens) - after.cached_tokens
        assert told["cache_missed_tokens"] == pytest.approx(expected, abs=32)

    def test_the_response_may_be_an_old_one_or_another_conversations(self, start):
        gateway, engine = start(reports_cached="at the end")
        talk, other = Talk(gateway).after(6), Talk(gateway, RULES.upper(), "other").after(1)
        assert self.diagnose(talk, talk.responses[0].json()["id"], stream=True) == {"type": "cache_hit"}
        stranger = Talk(gateway, RULES.title(), "stranger")
        assert self.diagnose(stranger, other.responses[0].json()["id"])["reason"] == "input_changed"
        assert self.diagnose(talk, "chatcmpl-unknown") == {"type": "comparison_response_not_found"}
        engine.evict()
        assert self.diagnose(talk, talk.responses[-1].json()["id"]) == {"type": "unavailable"}
        assert "prompt_cache_diagnostics" not in talk.ask().json()

    def test_another_tenants_response_is_not_found(self, start):
        keys = {name: f"{name}-key-0123456789abcdef0123" for name in ("one", "two")}
        gateway, _ = start(settings={"keys": [f"{name}:{key}" for name, key in keys.items()]})
        one, two = (Talk(gateway, headers={"x-api-key": key}).after(1) for key in keys.values())
        assert self.diagnose(two, one.responses[0].json()["id"]) == {"type": "comparison_response_not_found"}
