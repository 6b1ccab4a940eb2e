"""Nothing is taken from a request that fits, and whatever is taken is told, in every API."""

import json
import random
import re

import anthropic
import pytest
from anthropic.types.beta import BetaMessage, BetaRawMessageDeltaEvent

from gateway.upstream import fleet, model
from tests.fakes.background import wait_until
from tests.fakes.template import MODEL, render, text_of
from tests.support.messages import assistant, prose, system, tool_round, user

CONTEXT_TOKENS, FIT_TOKENS = 8192, 8192 - 256
CLEAR = {"type": "clear_tool_uses_20250919"}
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
ASKS_FOR_A_CUT = {
    "chat": {},
    "responses": {"truncation": "auto"},
    "messages": {"context_management": {"edits": [CLEAR]}},
}
every_api = pytest.mark.parametrize("api", PATHS)


def as_item(message):
    if message["role"] == "tool":
        return {
            "type": "function_call_output",
            "call_id": message["tool_call_id"],
            "output": message["content"],
        }
    calls = message.get("tool_calls")
    return {"type": "function_call", "call_id": calls[0]["id"], **calls[0]["function"]} if calls else message


def as_turn(message):
    if message["role"] == "tool":
        return user(
            [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": message["content"]}]
        )
    if calls := message.get("tool_calls"):
        name, arguments = calls[0]["function"].values()
        return assistant(
            [{"type": "tool_use", "id": calls[0]["id"], "name": name, "input": json.loads(arguments)}]
        )
    return message


def send(gateway, api, messages, policy="default", **fields):
    body = {
        "chat": {"messages": messages},
        "responses": {"input": list(map(as_item, messages)), "store": False},
        "messages": {"messages": list(map(as_turn, messages)), "max_tokens": 4000},
    }[api]
    return gateway.http.post(
        PATHS[api], json={"model": MODEL, **body, **fields}, headers={"x-warmline-policy": policy}
    )


def bodies(response):
    if response.headers["content-type"] == "application/json":
        return [response.json()]
    events = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
    return [event.get("response", event) for event in events]


def told(response):
    return next((body["warmline_removed"] for body in bodies(response) if "warmline_removed" in body), None)


def sent_to(engine):
    """Without the gateway's own calls, which warm a cut."""
    return [call for call in engine.received if call.body.get("max_tokens") != 1]


def filler(tokens, mark):
    return f"@{mark}@" + " word" * max(0, tokens)


def conversation(rng, tokens):
    """Turns, documents and results of very uneven sizes, whose prompt has exactly this many tokens."""
    messages = [user(None)]
    for number in range(rng.randint(1, 12)):
        messages += rng.choice([tool_round(None, tag=f"r{number}"), [assistant(None), user(None)]])
    spoken = [message for message in messages if "tool_calls" not in message]
    weights = [rng.paretovariate(0.7) for _ in spoken]
    for number, message in enumerate(spoken):
        message["content"] = filler(0, f"{rng.getrandbits(24)}-{number}")
    left = tokens - len(render(messages))
    for message, weight in zip(spoken, weights, strict=True):
        message["content"] += " word" * int(left * weight / sum(weights))
    spoken[0]["content"] += " word" * (tokens - len(render(messages)))
    return messages


def agent(results, tokens):
    rounds = (tool_round(filler(tokens, f"result{n}"), tag=f"r{n}") for n in range(results))
    return [user(f"Read {results} files."), *(message for step in rounds for message in step)]


@every_api
def test_all_of_a_request_that_fits_reaches_the_model(gateway, engine, api):
    for seed in range(25):
        rng = random.Random(seed)
        messages = conversation(rng, rng.choice([FIT_TOKENS, rng.randint(3000, FIT_TOKENS)]))
        fields = rng.choice([{}, ASKS_FOR_A_CUT[api]]) | {"stream": rng.random() < 0.5}
        response = send(gateway, api, messages, **fields)
        assert sent_to(engine)[-1].prompt_ids == render(messages), seed
        assert (response.headers["x-warmline-edits"], told(response)) == ("none", None)


@every_api
def test_whatever_is_removed_is_told_to_the_model_the_client_and_the_operator(gateway, engine, api):
    cut_calls = 0
    for seed in range(25):
        rng = random.Random(seed)
        messages = conversation(rng, rng.randint(3000, 3 * CONTEXT_TOKENS))
        policy, stream = rng.choice(["default", "chat", "agent"]), rng.random() < 0.5
        response = send(gateway, api, messages, policy, stream=stream, **ASKS_FOR_A_CUT[api])
        if "context_length_exceeded" in response.text:
            assert "No cut makes it fit" in response.text
            assert sum(len(render([m])) for m in messages if m["role"] == "user") > 0.85 * CONTEXT_TOKENS
            continue
        prompt = "\n".join(map(text_of, sent_to(engine)[-1].body["messages"]))
        lost = [message for message in messages if text_of(message) not in prompt]
        removed, row = told(response), gateway.row_of(response)
        assert bool(lost) == bool(removed) == bool(row.capped_tokens + row.cut_tokens), seed
        if lost:
            cut_calls += 1
            assert removed["tokens"] == row.capped_tokens + row.cut_tokens
            assert prompt.count("were left out") == removed["capped_results"] + removed["shortened_messages"]
            assert prompt.count("characters were removed") == removed["cleared_results"]
            dropped = removed["dropped_messages"]
            assert (f"\n{dropped} earlier messages were removed" in prompt) == bool(dropped)
            assert len(lost) <= dropped + prompt.count("characters were")
    assert cut_calls >= 10


@every_api
def test_a_request_that_leaves_less_than_a_thirty_second_is_cut(gateway, engine, api):
    messages = agent(8, 900)
    messages[-1]["content"] += " word" * (FIT_TOKENS + 40 - len(render(messages)))
    assert told(send(gateway, api, messages, **ASKS_FOR_A_CUT[api]))["cleared_results"] > 1


@pytest.mark.parametrize(
    ("api", "policy", "fields", "advice"),
    [
        ("responses", "default", {}, 'The `agent` policy, or `default` with `truncation: "auto"`, would'),
        ("messages", "default", {}, "or `default` with a `clear_tool_uses_20250919` edit"),
        ("chat", "stable", {}, "The `default` policy would cut it to fit."),
        *[(api, "agent", {"truncation": "disabled"}, 'without `truncation: "disabled"`') for api in PATHS],
    ],
)
def test_an_overflow_comes_from_the_engine_and_names_what_would_let_it_through(
    gateway, engine, api, policy, fields, advice
):
    messages = agent(3, 3000)
    error = send(gateway, api, messages, policy, **fields).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert "maximum context length" in error["message"] and advice in error["message"]
    assert bool(re.match(r"prompt is too long: 9\d+ tokens > 8192 maximum", error["message"])) == (
        api == "messages"
    )
    assert [[text_of(m) for m in call.body["messages"]] for call in sent_to(engine)] == [
        list(map(text_of, messages))
    ]


@every_api
def test_chat_and_agent_act_ahead_of_need_unless_truncation_is_disabled(gateway, engine, api):
    for policy in ("chat", "agent"):
        assert told(send(gateway, api, agent(1, 4000), policy))["capped_results"] == 1
        assert told(send(gateway, api, agent(1, 4000), policy, truncation="disabled")) is None


@every_api
def test_a_document_that_cannot_stay_whole_is_refused(gateway, api):
    messages = [user("hi"), assistant("hello"), user(filler(8300, "doc")), assistant("ok"), user("And?")]
    for policy in ("default", "agent", "stable"):
        error = send(gateway, api, messages, policy, **ASKS_FOR_A_CUT[api]).json()["error"]
        assert error["code"] == "context_length_exceeded" and "No cut makes it fit" in error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_messages_answers_with_applied_edits_and_spares_excluded_tools(gateway, engine, stream):
    messages = agent(9, 1000)
    messages[1]["tool_calls"][0]["function"]["name"] = "memory"
    edit = CLEAR | {"exclude_tools": ["memory"], "trigger": {"type": "input_tokens", "value": 100}}
    fields = {"context_management": {"edits": [edit]}, "stream": stream}

    def applied(response):
        (body,) = (body for body in bodies(response) if "context_management" in body)
        answer = (BetaRawMessageDeltaEvent if stream else BetaMessage).model_validate(body)
        return answer.context_management.applied_edits

    assert applied(send(gateway, "messages", messages[:5], **fields)) == []
    response = send(gateway, "messages", messages, **fields)
    (edit,), results = applied(response), sent_to(engine)[-1].body["messages"][2::2]
    assert results[0]["content"] == messages[2]["content"]
    assert edit.cleared_tool_uses == sum("were removed" in result["content"] for result in results) > 0
    assert edit.cleared_input_tokens == pytest.approx(1000 * edit.cleared_tool_uses, rel=0.05)
    assert response.headers["x-warmline-ignored"] == "context_management.edits.trigger"


def test_the_sdks_stream_helpers_keep_what_was_removed(gateway, sdk, running):
    messages, headers = agent(1, 4000), {"x-warmline-policy": "agent"}
    with sdk(gateway).chat.completions.stream(model=MODEL, messages=messages, extra_headers=headers) as chat:
        assert chat.get_final_completion().warmline_removed["capped_results"] == 1
    client = running(anthropic.Anthropic(base_url=gateway.url, api_key="unused", default_headers=headers))
    with client.messages.stream(model=MODEL, max_tokens=9, messages=list(map(as_turn, messages))) as stream:
        assert stream.get_final_message().warmline_removed["capped_results"] == 1


def test_a_policy_without_caps_is_told_of_one_that_has_them(start):
    gateway, _ = start(context_tokens=4096, settings={"policies": {"own": {"result_cap": 0, "round_cap": 0}}})
    assert "The `default` policy would cut" in send(gateway, "chat", agent(1, 5000), "own").text


def test_a_cut_that_cannot_fit_is_not_warmed(start):
    gateway, engine = start(context_tokens=1024, reply="word " * 30)
    gateway.row_of(gateway.chat([user(filler(990, "doc"))]))
    wait_until(gateway.has_no_background_work)
    assert len(engine.received) == 1


def test_a_response_says_whether_it_was_truncated(gateway):
    assert send(gateway, "responses", agent(1, 4000)).json()["truncation"] == "disabled"
    assert send(gateway, "responses", agent(1, 4000), "agent").json()["truncation"] == "auto"


@pytest.mark.parametrize("tokenizes", [True, False])
def test_a_count_that_is_too_high_cuts_nothing_that_the_engine_takes(start, tmp_path, tokenizes):
    gateway, engine = start(context_tokens=CONTEXT_TOKENS, root=str(tmp_path))
    engine.tokenizes = tokenizes
    messages, calls = [system(prose(500)), *agent(12, 900)], []
    for end in range(4, len(messages) + 1, 2):
        response = gateway.chat(messages[:end])
        assert response.headers["x-warmline-token-counts"] == "estimate"
        calls.append((told(response) is None, len(render(messages[:end])) <= FIT_TOKENS))
    assert calls == [(True, True)] * 8 + [(False, False)] * 4
    # An engine that cannot count is asked once, by sending it the whole prompt.
    assert len(sent_to(engine)) == 12 + (not tokenizes)


def test_a_server_that_states_no_context_gets_all_that_it_takes(start, monkeypatch):
    monkeypatch.setattr(model, "ASSUMED_CONTEXT_TOKENS", 2048)
    monkeypatch.setattr(model, "context_lengths", lambda *_: [])
    monkeypatch.setattr(fleet, "context_lengths", lambda *_: [])
    gateway, _ = start(context_tokens=CONTEXT_TOKENS)
    assert [bool(told(gateway.chat(agent(results, 900)))) for results in (3, 8, 10)] == [False, False, True]


def test_reasoning_that_the_template_leaves_out_does_not_count(start):
    gateway, engine = start(context_tokens=CONTEXT_TOKENS, template="strips_reasoning")
    turns = ([user(f"Q{n}"), assistant(f"A{n}") | {"reasoning": filler(3000, n)}] for n in range(9))
    messages = [*(message for turn in turns for message in turn), user("And?")]
    assert told(gateway.chat(messages)) is None
    assert len(sent_to(engine)[-1].body["messages"]) == len(messages)
