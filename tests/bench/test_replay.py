"""`warmline bench replay`: its definitions, and whole runs through a real gateway."""

import json

import pytest

from bench.errors import BenchError
from bench.replay.figures import as_json, as_text
from bench.replay.names import DEFINITIONS, names_lost, names_taken
from bench.replay.options import Options
from bench.replay.run import replay
from bench.workloads.model import Call, text_message
from tests.fakes.engine import FakeEngine
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, prose, system, user

ASK = text_message("user", "Go on.")


def call(argument):
    function = {"name": "run", "arguments": json.dumps({"command": argument})}
    return {"role": "assistant", "content": "", "tool_calls": [{"id": "call00001", "function": function}]}


def result(text):
    return {"role": "tool", "tool_call_id": "call00001", "content": text}


@pytest.mark.parametrize(
    ("kind", "held", "used", "names"),
    [
        ("identifiers", "order_1 HAT136 QuerySet", "order_1 HAT136 QuerySet", "order_1 HAT136 QuerySet"),
        ("identifiers", "a_b12 ordinary Capital CAPITALS", "a_b12 ordinary Capital CAPITALS", ""),
        ("identifiers", "order_12", "order_1 invented_name", ""),
        ("identifiers", "order_1", "first line\norder_1", "order_1"),
        ("paths", "./src/app.py:12: error", "cat src/app.py", "src/app.py"),
        ("paths", "See /repo/src/app.py.", "cat ./src/app.py", "src/app.py"),
        ("paths", "mysrc/app.py src/app.pyc", "cat src/app.py", ""),
        ("paths", "app.py and/or src/tests 1/2.5", "app.py and/or src/tests 1/2.5", ""),
        ("values", '{"origin": "JFK", "date": "2024-05-20"}', "JFK", "JFK"),
        ("values", "JFKX JF", "JFK", ""),
        ("values", "JFK", "fly JFK", ""),
        ("words", "settings user_id", "cat settings user_id", "settings"),
    ],
)
def test_a_name_is_what_a_call_takes_from_a_result(kind, held, used, names):
    taken = names_taken(Call([ASK, call("ls"), result(held)], [], 1, reply=call(used)), DEFINITIONS[kind])
    assert taken == set(names.split())


def test_a_name_counts_once_and_only_if_nothing_but_results_held_it():
    names = "by_system by_user by_answer by_schema by_result"
    messages = [
        text_message("system", "by_system"),
        text_message("user", "by_user"),
        call("ls") | {"content": "by_answer"},
        *[result(names), call(names)] * 2,
    ]
    tools = [{"function": {"name": "run", "description": "Such as\nby_schema"}}]
    calls = [Call(messages[:end], tools, 1, reply=messages[end]) for end in (4, 6)]
    assert [names_taken(each, DEFINITIONS["identifiers"]) for each in calls] == [{"by_result"}, set()]


def test_a_prompt_holds_a_name_anywhere_but_only_whole():
    prompt = [text_message("user", "Removed: order_1, order_23"), call("x\norder_3")]
    names = {"order_1", "order_2", "order_3", "order_4"}
    assert names_lost(names, prompt, DEFINITIONS["identifiers"]) == {"order_2", "order_4"}


def written(tmp_path, *conversations):
    path = tmp_path / "recorded.jsonl"
    path.write_text("\n".join(json.dumps({"messages": messages}) for messages in conversations))
    return path


def test_a_replay_judges_the_prompts_that_the_engine_got(tmp_path):
    # More names than a cap of 1,000 tokens could keep in any form, and the last call uses them all.
    names = [f"order_{n}" for n in range(1000, 1400)]
    orders = [ASK, call("ls"), result("\n".join(names)), call(" ".join(names))]
    too_long = [ASK, call("ls"), result("src/app.py" + " word" * 9000), call("cat src/app.py")]
    path = written(tmp_path, orders, too_long)
    policies, own = ["stable", "{base: mine, result_cap: 0.01}"], {"mine": {"base": "agent"}}
    played = replay(path, Options(policies=policies, own_policies=own, context_tokens=8192), print)
    whole, capped = played.results

    assert (whole.calls, whole.failures) == (4, {"context_length_exceeded": 1})
    assert (whole.excess_prefill, whole.removed_tokens, whole.shortened_calls) == (1, 0, 0)
    assert whole.names == capped.names == {"identifiers": 400, "paths": 1, "values": 0, "words": 0}
    assert whole.names_lost == {"identifiers": 0, "paths": 1, "values": 0, "words": 0}

    assert (capped.failures, capped.shortened_calls, capped.names_lost["paths"]) == ({}, 2, 0)
    assert 100 < capped.names_lost["identifiers"] < 400
    assert capped.removed_tokens > 9000 > 100 > capped.cached_tokens
    assert capped.request_tokens == capped.prefilled_tokens + capped.cached_tokens + capped.removed_tokens

    assert "Names lost: paths        100.0%, 1 of 1" in as_text(played)
    assert json.loads(as_json(played))["results"][0]["excess_prefill"] == 1


def chat(number):
    turns = ((user(prose(400, f"q{number}.{n}")), assistant(prose(400, f"a{number}.{n}"))) for n in range(5))
    return [system(prose(4000)), *(message for turn in turns for message in turn)]


def test_a_warm_up_teaches_launched_gateways_that_share_a_database(tmp_path, postgres):
    options = Options(
        faults=["clock"], warm_up=4, replicas=2, gateways=2, database_url=postgres.new_database()
    )
    played = replay(written(tmp_path, *map(chat, range(7))), options, print)
    [figures] = played.results
    assert (played.conversations, figures.calls, figures.edited_calls) == (3, 15, 15)
    assert (figures.untold_calls, figures.removed_tokens, figures.split_conversations) == (0, 0, 0)
    assert figures.ledger_prefilled_tokens == figures.prefilled_tokens < figures.request_tokens / 3
    assert "through 2 gateways in rotation on 2 replicas" in " ".join(as_text(played).split())


def test_a_running_gateway_starts_each_run_cold_and_names_the_causes(tmp_path, running):
    engine = running(FakeEngine())
    gateway = running(RunningGateway([engine.url], tmp_path / "data")).wait_for_replicas()
    urls = {"gateway_urls": [f"{gateway.url}/v1"], "replica_urls": [engine.url]}
    options = Options(policies=["observe"], faults=["none", "clock"], **urls)
    kept = []
    played = replay(written(tmp_path, chat(0)), options, print, lambda each: kept.append(len(each.results)))
    tidy, clock = played.results
    assert kept == [1, 2]
    assert (tidy.excess_prefill, tidy.misses) == (1, {"cold": 1})
    assert clock.excess_prefill > 3 and clock.misses["system_changed"] == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policies": ["agnet"]}, "agnet: it is not one of default"),
        ({"policies": ["{result_cap: 2}"]}, "result_cap"),
        ({"policies": ["{base: "]}, "--policy {base"),
        ({"policies": ["{summary_model: any}"]}, "no model to write summaries"),
        ({"faults": ["slow"]}, "'slow' is not one of"),
        ({"warm_up": 1}, "leaves none of the 1 conversations"),
        ({"gateway_urls": ["unused"]}, "--url needs a --replica"),
        ({"replicas": 2, "replica_urls": ["unused"]}, "not both"),
        ({"checks_causes": True, "faults": ["clock"]}, "--check-causes has its own"),
    ],
)
def test_what_cannot_be_replayed_is_refused_before_anything_starts(tmp_path, options, message):
    with pytest.raises(BenchError, match=message):
        replay(written(tmp_path, [ASK]), Options(**options), pytest.fail)


def test_a_trace_has_no_names_to_lose(tmp_path):
    (path := tmp_path / "trace.jsonl").write_text('{"input_length": 5}')
    with pytest.raises(BenchError, match="holds no text"):
        replay(path, Options(), pytest.fail)
