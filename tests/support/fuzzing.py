"""Requests and streams that use every part of their dialect, and ways to damage them."""

import json

from hypothesis import strategies as st

from tests.support.messages import assistant, system, tool_round, user
from tests.support.sockets import CHAT, COMPLETIONS, MESSAGES, RESPONSES, request_for

_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
_TEXT, _URL = {"type": "text", "text": "a"}, "data:image/png;base64,AAAA"
_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
_USE = {"type": "tool_use", "id": "c", "name": "f", "input": {"path": "a"}}
_FUNCTION = {"type": "function", "name": "f", "description": "d", "parameters": _SCHEMA, "strict": True}
_SHARED = {"stream": True, "temperature": 1, "prompt_cache_key": "k", "cache_salt": "s", "n": 1}

REQUESTS = {
    CHAT: request_for(
        CHAT,
        [
            system("s"),
            user([_TEXT, {"type": "image_url", "image_url": {"url": _URL}, "uuid": "u"}]),
            *tool_round("[1]"),
            assistant("a") | {"reasoning": "r", "reasoning_signature": "wl1.e30=."},
            user("b"),
        ],
        tools=[{"type": "function", "function": {"name": "f", "parameters": _SCHEMA}}],
        tool_choice={"type": "function", "function": {"name": "f"}},
        stream_options={"include_usage": True},
        prompt_cache_options={"comparison_response_id": "r"},
        response_format={"type": "json_schema", "json_schema": {"name": "o", "schema": _SCHEMA}},
        stop=["x"],
        **_SHARED,
    ),
    COMPLETIONS: request_for(COMPLETIONS, stream_options={}, max_tokens=5, **_SHARED),
    RESPONSES: request_for(
        RESPONSES,
        [
            {"role": "developer", "content": "d"},
            user(
                [
                    {"type": "input_text", "text": "a"},
                    {"type": "input_image", "image_url": _URL, "detail": "auto"},
                ]
            ),
            {"type": "reasoning", "summary": [{"text": "r"}], "encrypted_content": "e"},
            {
                "type": "message",
                "role": "assistant",
                "id": "m",
                "content": [{"type": "refusal", "refusal": "no"}],
            },
            {"type": "function_call", "call_id": "c", "name": "f", "namespace": "n", "arguments": "{}"},
            {"type": "custom_tool_call", "call_id": "d", "name": "g", "input": "i"},
            {"type": "function_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "o"}]},
            {"type": "custom_tool_call_output", "call_id": "d", "output": "o"},
            {"type": "tool_search_call", "call_id": "s", "arguments": {"query": "q"}},
            {"type": "tool_search_output", "call_id": "s", "tools": [_FUNCTION | {"name": "h"}]},
            {"type": "additional_tools", "tools": [_FUNCTION | {"name": "i"}]},
            {
                "type": "configuration_update",
                "tools": {
                    "add": [{"reference": {"type": "namespace", "name": "n"}}],
                    "remove": [_FUNCTION | {"name": "i"}],
                },
                "reasoning": {"effort": "low"},
            },
            {
                "type": "agent_message",
                "author": "a",
                "recipient": "b",
                "content": [{"type": "input_file", "file_id": "f"}],
            },
        ],
        instructions="i",
        tools=[
            _FUNCTION,
            {"type": "custom", "name": "g", "format": {"syntax": "lark", "definition": "x"}},
            {"type": "namespace", "name": "n", "description": "d", "tools": [_FUNCTION]},
            {"type": "tool_search", "execution": "client", "parameters": _SCHEMA},
            {"type": "web_search"},
        ],
        tool_choice={"type": "allowed_tools", "mode": "auto", "tools": [{"name": "f"}]},
        text={"format": {"type": "json_schema", "name": "o", "schema": _SCHEMA}},
        reasoning={"effort": "low", "summary": "auto"},
        metadata={"a": "b"},
        max_tokens=5,
        **_SHARED,
    ),
    MESSAGES: request_for(
        MESSAGES,
        [
            user(
                [
                    _IMAGE,
                    {"type": "document", "title": "t", "source": {"type": "content", "content": [_TEXT]}},
                ]
            ),
            assistant(
                [{"type": "thinking", "thinking": "t", "signature": "s"}, _TEXT, _USE, _USE | {"id": "d"}]
            ),
            user([{"type": "tool_result", "tool_use_id": "d", "is_error": True, "content": [_IMAGE]}]),
            user(
                [
                    {
                        "type": "tool_result",
                        "tool_use_id": "c",
                        "is_error": True,
                        "content": [{"type": "document", "source": {"type": "content", "content": [_TEXT]}}],
                    }
                ]
            ),
            user([{"type": "search_result", "source": "s", "title": "t", "content": [_TEXT]}]),
            system("s") | {"clear_at": "never"},
            system([{"type": "tool_addition", "tool": {"type": "tool_reference", "name": "g"}}]),
        ],
        system=[_TEXT],
        tools=[
            {"name": "f", "input_schema": _SCHEMA, "input_examples": [{}]},
            {"name": "g", "input_schema": _SCHEMA, "defer_loading": True},
            {"type": "web_search_20260318", "name": "web_search"},
        ],
        tool_choice={"type": "tool", "name": "f", "disable_parallel_tool_use": True},
        thinking={"type": "enabled", "budget_tokens": 1024},
        output_config={"effort": "low", "format": {"type": "json_schema", "schema": _SCHEMA}},
        context_management={"edits": [{"type": "clear_thinking_1", "keep": "all"}]},
        stop_sequences=["x"],
        chat_template_kwargs={},
        **_SHARED,
    ),
}

_USAGE = {"prompt_tokens": 9, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 4}}
_DELTAS = [
    {"role": "assistant", "reasoning": "r", "reasoning_signature": "s"},
    {"content": "a", "refusal": None},
    {"tool_calls": [{"index": 0, "id": "c", "function": {"name": "f", "arguments": '{"a":'}}]},
    {"tool_calls": [{"index": 1, "id": "d", "function": {"name": "g", "arguments": '{"input": "i"}'}}]},
    {"tool_calls": [{"index": 0, "function": {"arguments": "1}"}}]},
]
CHUNKS = [
    *({"id": "i", "choices": [{"index": 0, "delta": delta}]} for delta in _DELTAS),
    {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop", "stop_reason": "x"}], "error": None},
    {"choices": [], "usage": _USAGE | {"completion_tokens_details": {"reasoning_tokens": 1}}},
]
ANTHROPIC_EVENTS = [
    {
        "type": "message_start",
        "message": {"id": "m", "usage": {"input_tokens": 9, "cache_read_input_tokens": 1}},
    },
    {"type": "content_block_start", "content_block": {"type": "thinking", "thinking": ""}},
    {"type": "content_block_delta", "delta": {"thinking": "t", "signature": "s"}},
    {"type": "content_block_stop"},
    {"type": "content_block_start", "content_block": _USE},
    {"type": "content_block_delta", "delta": {"partial_json": "{}"}},
    {"type": "content_block_stop"},
    {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 3}},
    {"type": "message_stop"},
    {"type": "error", "error": {"type": "overloaded_error", "message": "m"}},
]

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a,"\\[]{}é\n🙂', max_size=12),
    lambda inner: (
        st.lists(inner, max_size=4) | st.dictionaries(st.text('a,"\\', max_size=3), inner, max_size=4)
    ),
    max_leaves=12,
)
_JUNK = [
    None,
    True,
    -1,
    0,
    0.5,
    2**70,
    "",
    "\x00",
    "\ud83d",
    "text",
    [],
    [None],
    [[]],
    [{}],
    {},
    {"a": {}},
    "HUGE",
]
_SPLINTERS = [b"", b'"', b"\\", b"[", b"]", b"{", b"}", b",", b"\n", b"\xff", b"\\ud83d", b"1e999", b"\x00"]


def _places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from _places(value[key])


@st.composite
def garbled(draw, text):
    """Often as it was, or else with a few bytes put in or taken out."""
    for _ in range(draw(st.sampled_from([0, 0, 0, 0, 1, 3]))):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + draw(st.sampled_from(_SPLINTERS)) + text[at + draw(st.integers(0, 2)) :]
    return text


@st.composite
def damaged(draw, value):
    """JSON text, with up to three values removed, replaced by junk or copied from elsewhere in it."""
    value = json.loads(json.dumps(value))
    for _ in range(draw(st.sampled_from([1, 1, 2, 3]))):
        if places := list(_places(value)):
            holder, key = draw(st.sampled_from(places))
            others = st.sampled_from(places).map(lambda place: place[0][place[1]])
            holder[key] = json.loads(json.dumps(draw(st.sampled_from(_JUNK) | others)))
            if draw(st.integers(0, 3)) == 3:
                del holder[key]
    return draw(garbled(json.dumps(value).replace('"HUGE"', "1e999").encode()))
