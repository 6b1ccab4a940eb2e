import pytest

from serving.cpu.choice import Step
from serving.cpu.replies import ChatReply
from serving.cpu.schema import ChatRequest
from tests.contract.client import QUESTION

CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Tromsø"}}\n</tool_call>'
FUNCTION = {"name": "weather", "arguments": '{"city": "Tromsø"}'}


@pytest.mark.parametrize(
    ("written", "ended_by", "fields", "content", "calls", "reason"),
    [
        (CALL, "stop", {}, "", 1, "tool_calls"),
        (f"Checking.{CALL}\n{CALL}", "stop", {}, "Checking.", 2, "tool_calls"),
        (f"{CALL}\n{CALL}", "stop", {"parallel_tool_calls": False}, "", 1, "tool_calls"),
        (CALL, "stop", {"tool_choice": "none"}, CALL, 0, "stop"),
        (CALL, "stop", {"tools": None}, CALL, 0, "stop"),
        (CALL[:30], "length", {}, CALL[:30], 0, "length"),
        ("1 <tool", "stop", {}, "1 <tool", 0, "stop"),
    ],
    ids=["one", "text-and-two", "not-parallel", "choice-none", "no-tools", "cut-short", "almost-a-tag"],
)
def test_whole_and_streamed_replies_agree_on_calls(written, ended_by, fields, content, calls, reason):
    request = ChatRequest(**{"messages": QUESTION, "tools": [{"function": {"name": "weather"}}]} | fields)
    steps = [Step(0, character, count, 0) for count, character in enumerate(written, 1)]
    steps.append(Step(0, "", len(steps) + 1, 0, ended_by))

    [whole] = ChatReply(request, "model", 10).body(steps)["choices"]
    assert (whole["message"]["content"], whole["finish_reason"]) == (content or None, reason)
    assert [call["function"] for call in whole["message"].get("tool_calls", [])] == [FUNCTION] * calls

    reply = ChatReply(request, "model", 10)
    pieces = [chunk["choices"][0] for step in steps for chunk in reply.chunks(step)]
    streamed = [call for piece in pieces for call in piece["delta"].get("tool_calls", [])]
    assert "".join(piece["delta"]["content"] for piece in pieces) == content
    assert [(call["index"], call["function"]) for call in streamed] == list(enumerate([FUNCTION] * calls))
    assert pieces[-1]["finish_reason"] == reason
