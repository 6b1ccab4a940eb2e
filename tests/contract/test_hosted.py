"""vLLM's own Chat Completions and Messages routes, each standing for a provider."""

import json
from itertools import pairwise

import openai
import pytest

from tests.contract.client import BLOCK_TOKENS, CONTEXT_TOKENS, MODEL, fresh_salt
from tests.fakes.background import wait_until
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, prose, system, tool_round, user
from tests.support.talk import TOOLS

NOTE_TOKENS = 40


@pytest.fixture(params=["openai", "anthropic"])
def gateway(request, vllm, tmp_path):
    far = {"provider": request.param, "base_url": str(vllm.base_url), "model": MODEL}
    far |= {"api_version": "2023-06-01"} if request.param == "anthropic" else {}
    # The second claims more context than there is.
    hosted = {"far": far | {"context_tokens": CONTEXT_TOKENS}, "vast": far | {"context_tokens": 50_000}}
    with RunningGateway([], tmp_path, hosted=hosted) as gateway:
        yield gateway


def ask(gateway, messages, stream, **fields):
    request = {"model": "far", "messages": messages, "temperature": 0, "max_tokens": 4, **fields}
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="unused", max_retries=0) as client:
        if not stream:
            return client.chat.completions.create(**request).choices[0].message
        with client.chat.completions.stream(**request) as events:
            events.until_done()
            return events.current_completion_snapshot.choices[0].message


def test_a_conversation_stays_cached_and_the_ledger_agrees_with_the_engine(gateway, vllm):
    rules, history, before = f"{fresh_salt()} {prose(500)}", [], vllm.metrics()
    for turn in range(4):
        history.append(user(prose(200, turn)))
        message = ask(
            gateway, [system(f"{rules} <volatile>{turn}</volatile>"), *history], stream=turn % 2 == 1
        )
        history.append(assistant(message.content))
    rows = gateway.rows(4)
    assert [(row.cause, row.estimated) for row in rows] == [("cold", False), *[(None, False)] * 3]
    assert all(
        now.cached_tokens > last.input_tokens - BLOCK_TOKENS - NOTE_TOKENS for last, now in pairwise(rows)
    )
    assert all(
        0 <= row.input_tokens - row.cached_tokens - row.cache_write_tokens < BLOCK_TOKENS for row in rows
    )

    def counted():
        names, page = (
            ("prompt_tokens_total", "prompt_tokens_cached_total", "generation_tokens_total"),
            vllm.metrics(),
        )
        return [page.value(name) - before.value(name) for name in names]

    totals = [
        sum(getattr(row, name) for row in rows) for name in ("input_tokens", "cached_tokens", "output_tokens")
    ]
    wait_until(lambda: counted() == totals)


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_is_called_and_its_result_is_taken(gateway, stream):
    # This model's template shows no calls, so the history spells them out, and the model copies them.
    call, result = tool_round("Not found.")
    markup = f"<tool_call>\n{json.dumps({'name': 'read', 'arguments': {'path': 'a.txt'}})}\n</tool_call>"
    messages = [user("What is in a.txt?"), *[call | {"content": markup}, result] * 4]
    message = ask(gateway, messages, stream, tools=TOOLS, max_tokens=40)
    [call] = message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("read", {"path": "a.txt"})
    messages += [message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "Rome."}]
    ask(gateway, messages, stream, tools=TOOLS, max_tokens=1)
    first, second = gateway.rows(2, outcome="ok")
    assert (
        second.conversation == first.conversation and second.cached_tokens > first.input_tokens - BLOCK_TOKENS
    )


def test_an_answer_follows_its_schema(gateway):
    schema = {"type": "object", "properties": {"city": {"enum": ["Rome"]}}, "required": ["city"]}
    wanted = {
        "type": "json_schema",
        "json_schema": {"name": "c", "schema": schema | {"additionalProperties": False}},
    }
    message = ask(
        gateway, [user("The capital of Italy, in JSON?")], False, response_format=wanted, max_tokens=30
    )
    assert json.loads(message.content) == {"city": "Rome"}


def test_an_overflow_is_recognised(gateway):
    response = gateway.chat([user(prose(16_000))], model="vast", stream=True, max_tokens=4)
    assert response.json()["error"]["code"] == "context_length_exceeded"
    turns = [message for n in range(40) for message in (user(prose(500, n)), assistant("Yes."))]
    response = gateway.chat([*turns, user("And?")], model="vast", max_tokens=1)
    assert response.is_success and "dropped=" in response.headers["x-warmline-edits"]
