import copy
import json

import pytest

from serving.cpu.errors import ApiError
from serving.cpu.prompts import Prompts
from serving.cpu.schema import Chat
from tests.contract.client import QUESTION


@pytest.fixture(scope="module")
def render(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)

    def rendered(template, messages=QUESTION, **fields):
        tokenizer.chat_template = template
        return Prompts(tokenizer, 100, len(tokenizer)).render(Chat(messages=messages, **fields))

    return rendered


def test_tools_are_rebuilt_and_keep_the_order_of_their_parameters(render):
    tool = {"function": {"parameters": {"z": 1, "a": 2}, "name": "f", "unknown": 1}, "type": "function"}
    assert render("{{ tools | tojson }}", tools=[tool]) == (
        '[{"type": "function", "function": '
        '{"name": "f", "description": null, "parameters": {"z": 1, "a": 2}}}]'
    )


@pytest.mark.parametrize(
    ("arguments", "parsed"), [('{"z":1, "a" :2}', '{"z": 1, "a": 2}'), ("", "{}"), ("[1]", "{}"), ("{", "{}")]
)
def test_call_arguments_become_an_object(render, arguments, parsed):
    call = {"id": "1", "function": {"name": "f", "arguments": arguments}}
    template = "{{ messages[0].tool_calls[0].function.arguments | tojson }}"
    assert render(template, [{"role": "assistant", "tool_calls": [call]}]) == parsed


def test_a_message_keeps_only_what_its_role_can_have(render):
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [], "reasoning_content": "Hm.", "unknown": 1},
        {"role": "tool", "content": [{"type": "text", "text": "4"}], "tool_call_id": "1", "reasoning": "No."},
    ]
    assistant, tool = json.loads(render("{{ messages | tojson }}", messages))
    assert assistant.items() >= {"content": "", "reasoning": "Hm.", "reasoning_content": "Hm."}.items()
    assert assistant.keys().isdisjoint({"tool_calls", "unknown"})
    assert tool == {"role": "tool", "content": "4", "tool_call_id": "1"}


@pytest.mark.parametrize(
    ("mention", "expected"),
    [("", "system:A\n\nC|user:B|"), ("{# 'developer' #}", "system:A|user:B|developer:C|")],
)
def test_developer_messages_merge_at_the_front_unless_the_template_knows_them(render, mention, expected):
    messages = [
        {"role": r, "content": c} for r, c in zip(("system", "user", "developer"), "ABC", strict=True)
    ]
    template = mention + "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}"
    assert render(template, messages) == expected


def test_template_variables_come_from_the_request(render):
    template = "{{ enable_thinking }} {{ reasoning_effort }}"
    assert render(template, reasoning_effort="none") == "False none"
    assert render(template, reasoning_effort="low", chat_template_kwargs={"enable_thinking": 0}) == "0 low"


def test_a_templates_own_objection_is_passed_on(render):
    with pytest.raises(ApiError, match="roles must alternate"):
        render("{{ raise_exception('roles must alternate') }}")
