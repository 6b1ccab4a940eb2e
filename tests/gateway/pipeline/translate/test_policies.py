"""What the gateway does to a chat call, it does in every dialect."""

import json

import pytest

from tests.fakes.background import wait_until
from tests.fakes.template import MODEL
from tests.support.dialects import Messages, Responses, call
from tests.support.messages import assistant, prose, user

SCHEMA = {"type": "object"}


def in_messages(rules, tools, results):
    turns = [user(f"Messages {rules[-9:]}")]
    for result in results:
        turns.append(assistant([{"type": "tool_use", "id": "c", "name": "read", "input": {}}]))
        turns.append(user([{"type": "tool_result", "tool_use_id": "c", "content": result}]))
    tools = [{"name": name, "input_schema": SCHEMA} for name in tools]
    return {"system": [{"type": "text", "text": rules}], "tools": tools, "messages": turns}


def in_responses(rules, tools, results):
    items = [user(f"Responses {rules[-9:]}")]
    for result in results:
        items.append({"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": "c", "output": result})
    tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in tools]
    return {"instructions": rules, "tools": tools, "input": items}


pytestmark = pytest.mark.parametrize(
    ("speaker", "written"), [(Messages, in_messages), (Responses, in_responses)]
)


def test_repairs_and_caps_apply(gateway, engine, speaker, written):
    api = speaker(gateway, {"x-warmline-policy": "chat"})
    rules = "x-anthropic-billing-header: cc_version=2; cch={};\n" + prose(900)
    engine.reply = {"tool_calls": [call("read", "{}")]}
    api.create(**written(rules.format("1a"), ["read", "write"], []))
    response = api.post(**written(rules.format("2b"), ["write", "read"], [prose(30_000)]))
    edits = {edit.partition("=")[0] for edit in response.headers["x-warmline-edits"].split(", ")}
    assert edits == {"billing_removed", "tools_reordered", "capped", "tokens_removed"}
    before, after = engine.received
    assert after.prompt_ids[: before.prompt_tokens] == before.prompt_ids
    assert gateway.row_of(response).capped_tokens > 0


@pytest.mark.parametrize("stream", [False, True])
def test_a_guard_turns_a_call_into_text(gateway, engine, speaker, written, stream):
    api = speaker(gateway, {"x-warmline-policy": "agent"})
    engine.reply = {"content": "Once more.", "tool_calls": [call("read", "{}")]}
    said = json.dumps((api.stream if stream else api.create)(**written("Rules.", ["read"], ["same"] * 3)))
    assert "I will stop using tools" in said and "tool_use" not in said and "function_call" not in said


def test_a_client_that_leaves_stops_the_engine(start, speaker, written):
    gateway, engine = start(reply="word " * 99, token_s=0.05, settings={"aliases": {"alias": MODEL}})
    body = speaker(gateway).defaults | {"model": "alias", "stream": True}
    with gateway.http.stream("POST", speaker.path, json=body) as response:
        assert '"model":"alias"' in next(line for line in response.iter_lines() if line.startswith("data"))
    wait_until(lambda: engine.received[-1].aborted)
    assert gateway.row_of(response).input_tokens == engine.received[-1].prompt_tokens
