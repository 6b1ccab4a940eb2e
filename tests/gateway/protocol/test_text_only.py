import json

import pytest

from gateway.protocol.text_only import TextAnswer

CALL = '{"name": "read", "arguments": {"path": "a"}}'


def answer(content, **more):
    body = {"choices": [{"index": 0, "message": {"content": content, **more}, "finish_reason": "tool_calls"}]}
    answer = TextAnswer(json.dumps(body).encode(), ["read", "a.b"])
    return json.loads(answer.messages()[0]), answer.is_whole


@pytest.mark.parametrize(
    "markup",
    [
        f"<tool_call>\n{CALL}\n</tool_call>",
        "<tool_call>\n<function=read>",
        "<function=read>{}</function>",
        '<function_calls><invoke name="read">',
        f"<|python_tag|>{CALL}",
        f"[TOOL_CALLS][{CALL}]",
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>read",
        "<|tool_calls_section_begin|>",
        "<minimax:tool_call>",
        "<|channel|>commentary to=functions.read",
        "```tool_code\nread(path='a')",
        CALL,
        f"```json\n[{CALL}]\n```",
        "[read(path='a')]",
        "<tool_ca",
    ],
)
def test_markup_never_reaches_the_client(markup):
    assert answer(f"Let me look.\n{markup}") == ({"role": "assistant", "content": "Let me look."}, False)
    assert answer(markup)[0]["content"].startswith("I had to stop")


@pytest.mark.parametrize(
    "text",
    [
        "I could not read(path) it.",
        'It holds {"name": "Lisbon"}.',
        "Use <b>read</b> if a < function of b.",
        "[aXb(1)]",
    ],
)
def test_an_answer_stays_as_it_is(text):
    assert answer(text, tool_calls=[]) == ({"role": "assistant", "content": text}, True)
