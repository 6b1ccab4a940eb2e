"""What the Messages and Responses APIs need of an engine."""

import pytest

from tests.contract.client import BLOCK_TOKENS, fresh_salt
from tests.support.dialects import Messages, Responses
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
