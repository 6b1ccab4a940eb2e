"""What the Messages and Responses APIs need of an engine."""

import pytest

from tests.contract.client import BLOCK_TOKENS, fresh_salt
from tests.support.dialects import Messages, Responses, call
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, prose, user

SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


@pytest.fixture
def gateway(engine, tmp_path):
    with RunningGateway([str(engine.base_url)], tmp_path, health_interval_s=2) as gateway:
        yield gateway.wait_for_replicas()


def test_a_prompt_of_one_dialect_is_cached_for_the_other(gateway):
    shared, rules = {"cache_salt": fresh_salt(), "temperature": 0}, prose(900)
    tools = [{"type": "function", "name": "read", "parameters": SCHEMA}]
    first = Responses(gateway).stream(instructions=rules, tools=tools, max_output_tokens=3, **shared)[-1]
    input_tokens = first["response"]["usage"]["input_tokens"]

    prompt = {"system": rules, "tools": [{"name": "read", "input_schema": SCHEMA}]}
    prompt["messages"] = [user("hi"), assistant("Well,")]
    usage = Messages(gateway).stream(**prompt, **shared, max_tokens=3)[-2]["usage"]
    assert usage["cache_read_input_tokens"] > input_tokens - BLOCK_TOKENS
    assert 0 < usage["output_tokens"] <= 3


def test_the_engine_takes_what_the_gateway_makes_of_requests_that_it_would_refuse(gateway):
    tools = [
        {"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in ("read", "list")
    ]
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": tools[:1]}}
    called = {"role": "assistant", "content": None, "tool_calls": [call("read", '{"path": "\\ud83d"}')]}
    history = [user("hi"), called, {"role": "tool", "tool_call_id": "c1", "content": None}]
    for fields in (
        {"tools": [], "tool_choice": "auto", "stream_options": {"include_usage": True}},
        {"tools": tools, "tool_choice": allowed, "messages": history},
        {"max_tokens": 10**6, "stop": list("eta ")},
    ):
        response = gateway.chat(**{"messages": [user("hi")], "max_tokens": 1} | fields)
        assert response.status_code == 200, response.text
