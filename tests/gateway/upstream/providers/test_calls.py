"""Conversations with a hosted model, through a real gateway."""

import itertools
import json
import random

import pytest

from tests.support.messages import assistant, prose, system, tool_round, user
from tests.support.providers import FakeAnthropic, FakeOpenAI
from tests.support.talk import TOOLS, Talk, miss_in, shuffled_tools

RULES = prose(6000, "rules")
AGENT = {"x-warmline-policy": "agent"}


def read(path):
    return {"calls": [("read", {"path": path})]}


def answer_of(client, messages, stream, **fields):
    """The reply as the SDK would have it sent back, and the usage."""
    request = {"model": "far", "messages": messages, **fields}
    if stream:
        with client.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            reply = events.get_final_completion()
    else:
        reply = client.chat.completions.create(**request)
    assert reply.model == "far"
    return reply.choices[0].message.model_dump(), reply.usage


def results_for(message):
    return [
        {"role": "tool", "tool_call_id": c["id"], "content": prose(900, c["id"])}
        for c in message["tool_calls"]
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_stays_cached_and_the_ledger_has_the_totals(host, sdk, kind, stream):
    gateway, provider = host(kind())
    provider.answers += [read("a") | {"text": "Looking."}, {"calls": [("read", {"path": "é"}), ("book", {})]}]
    provider.answers += [read("c"), {"text": "It is in c."}, {"text": "You are welcome."}]
    client, messages, usages, rng = sdk(gateway), [system(RULES), user("Find it.")], [], random.Random(1)
    for _ in range(5):
        message, usage = answer_of(client, messages, stream, tools=shuffled_tools(TOOLS, rng), max_tokens=50)
        messages += [message, *(results_for(message) if message["tool_calls"] else [user("Thanks.")])]
        usages.append(usage)

    assert messages[2]["content"] == "Looking." and messages[-2]["content"] == "You are welcome."
    assert [json.loads(c["function"]["arguments"]) for c in messages[4]["tool_calls"]] == [{"path": "é"}, {}]
    rows = gateway.rows(5)
    assert [row.cached_tokens for row in rows] == [0, *(row.input_tokens for row in rows[:-1])]
    for row, usage in zip(rows, usages, strict=True):
        details = usage.prompt_tokens_details
        assert (row.input_tokens, row.output_tokens, row.estimated) == (usage.prompt_tokens, 7, False)
        assert (row.cached_tokens, row.cache_write_tokens) == (
            details.cached_tokens,
            details.cache_write_tokens,
        )
        assert row.cached_tokens + row.cache_write_tokens == row.input_tokens > 1500
        assert (row.replica, row.conversation, row.prefill_s, row.saved_s) == (
            "hosted:far",
            rows[0].conversation,
            0,
            0,
        )
    assert [row.cause for row in rows] == ["cold", None, None, None, None]
    assert len(provider.bodies) == 5 and {body["model"] for body in provider.bodies} == {"theirs"}


@pytest.mark.parametrize(
    "provider", [FakeAnthropic, lambda: FakeOpenAI(breakpoints=True)], ids=["anthropic", "openai"]
)
def test_the_mark_is_before_the_closing_note(host, provider):
    gateway, provider = host(provider(), cache_marks=True)
    provider.answers += [read("a"), read("b"), {"text": "Found."}]
    talk = Talk(gateway, model="far", tools=TOOLS)
    talk.messages = [system(""), user(prose(900))]
    for step, say in enumerate([talk.say, talk.answer_calls, talk.answer_calls, talk.ask, talk.ask]):
        talk.messages[0] = system(f"{RULES} <volatile>step {step}</volatile>")
        say()
        note = provider.bodies[-1]["messages"][-1]["content"][-1]
        assert note.keys() == {"type", "text"} and f"step {step}" in note["text"] and len(note["text"]) < 80
    rows = gateway.rows(5)
    assert all(now.cached_tokens > before.input_tokens - 40 for before, now in itertools.pairwise(rows))
    assert not any(talk.misses())


def test_a_round_wider_than_the_lookback_still_finds_the_last_mark(host):
    gateway, provider = host(FakeAnthropic())
    provider.answers.append({"calls": [("read", {"path": str(n)}) for n in range(30)]})
    talk = Talk(gateway, RULES, model="far", tools=TOOLS)
    first, second = talk.ask(), talk.answer_calls("Empty.")
    assert gateway.row_of(second).cached_tokens == gateway.row_of(first).input_tokens


def test_misses_get_their_causes_and_a_prompt_too_short_to_cache_has_none(host, kind):
    gateway, provider = host(kind())
    assert not any(Talk(gateway, "Be brief.", "short", model="far").after(4, chars=900).misses())
    talk = Talk(gateway, RULES, model="far", tools=TOOLS).after(2)
    provider.caches.clear()
    assert miss_in(talk.ask())["cause"] == "evicted"
    provider.caches.clear()
    talk.fields["tool_choice"] = "required"
    assert miss_in(talk.ask()).items() >= {"cause": "parameters_changed", "place": "tool_choice"}.items()
    talk.messages[0] = system(prose(6000, "other"))
    assert miss_in(talk.ask())["cause"] == "system_changed"


def test_results_are_capped_and_the_history_is_cut(host, kind):
    gateway, provider = host(kind(context_tokens=8000), context_tokens=8000)
    talk = Talk(gateway, model="far", tools=TOOLS)
    talk.ask()
    assert "capped=1" in talk.say(user("Read."), *tool_round(prose(60_000))).headers["x-warmline-edits"]
    talk.after(12, chars=1500)
    assert "cuts=" in talk.responses[-1].headers["x-warmline-edits"] and set(talk.misses()) == {None, "cut"}
    # The count is an estimate, so the provider has the last word, once.
    assert len(provider.refusals) == 1 and len(gateway.rows(14, outcome="ok")) == 14


def test_a_context_that_is_set_under_the_providers_is_kept_to_from_the_first_call_over_it(host, kind):
    gateway, _ = host(kind(context_tokens=50_000), context_tokens=8000)
    talk = Talk(gateway, model="far").after(40, chars=1500)
    sizes = [response.json()["usage"]["prompt_tokens"] for response in talk.responses]
    first_cut = next(n for n, response in enumerate(talk.responses) if "warmline_removed" in response.json())
    assert [n for n, size in enumerate(sizes) if size > 7750] == [first_cut - 1]


def test_an_overflow_cuts_deeper_and_one_that_cannot_is_named(host, kind):
    gateway, provider = host(kind(context_tokens=3000), max_output_tokens=100)
    turns = [message for n in range(14) for message in (user(prose(500, n)), assistant(prose(500, -n)))]
    response = gateway.chat([*turns, user("And?")], model="far")
    assert response.is_success and "dropped=" in response.headers["x-warmline-edits"] and provider.refusals
    response = gateway.chat([user(prose(20_000))], model="far", stream=True)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "context_length_exceeded")


def test_a_wish_for_a_long_answer_cuts_no_history(host):
    gateway, provider = host(FakeAnthropic(context_tokens=8000), context_tokens=8000)
    response = gateway.chat([user("One."), assistant("Two."), user("Three.")], model="far", max_tokens=7999)
    assert response.headers["x-warmline-edits"] == "none"
    assert [body["max_tokens"] for body in provider.bodies] == [7999, 1000]


@pytest.mark.parametrize("stream", [False, True])
def test_a_guard_asks_for_text_and_then_rules_tools_out(host, kind, stream):
    gateway, provider = host(kind())
    provider.answers += [read("a"), {"text": "I could not find it."}]
    messages = [user("Find it."), *tool_round("No.") * 3]
    response = gateway.chat(messages, AGENT, model="far", tools=TOOLS, stream=stream)
    assert "I could not find it." in response.text and "tool_calls" not in response.text
    assert [body.get("tool_choice") for body in provider.bodies] in ([None, "none"], [None, {"type": "none"}])
    assert all("Do not call a tool again" in json.dumps(body["messages"][-1]) for body in provider.bodies)


@pytest.mark.parametrize("stream", [False, True])
def test_signed_thinking_goes_back_as_it_came(host, sdk, stream):
    gateway, provider = host(FakeAnthropic(binds_thinking=True))
    provider.answers += [read("a") | {"thinking": "Try a…", "redacted": "x1"}, read("b") | {"thinking": ""}]
    client, messages = sdk(gateway), [user("Find it.")]
    for _ in range(3):
        message, _ = answer_of(client, messages, stream, tools=TOOLS, reasoning_effort="high")
        messages += [message, *results_for(message)] if message["tool_calls"] else []
    assert messages[1]["reasoning"] == "Try a…" and not provider.refusals
    first, second = (turn["content"] for turn in provider.bodies[-1]["messages"][1::2])
    assert [block["type"] for block in first] == ["thinking", "redacted_thinking", "tool_use"]
    assert (first[0]["thinking"], first[1]["data"], second[0]["thinking"]) == ("Try a…", "x1", "")


def test_only_thinking_whose_prompt_has_changed_is_left_out(host):
    gateway, provider = host(FakeAnthropic(binds_thinking=True))
    provider.answers += [read(name) | {"thinking": f"About {name}."} for name in "abcd"]
    talk = Talk(gateway, RULES, model="far", tools=TOOLS)
    talk.ask()
    talk.messages[0] = system(RULES + " Be brief.")
    for _ in range(3):
        last = talk.answer_calls()
    sent = [
        block["thinking"]
        for turn in provider.bodies[-1]["messages"]
        for block in turn["content"]
        if "thinking" in block
    ]
    assert sent == ["About b.", "About c."] and len(provider.refusals) == 1
    assert not miss_in(last) and gateway.row_of(last).cached_tokens
