import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.protocol.request import ENGINE_FIELDS
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, prose, system, tool_round, user

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with (
        FakeEngine(context_tokens=2048) as engine,
        RunningGateway([engine.url], tmp_path_factory.mktemp("data"), max_body_mb=1) as gateway,
    ):
        yield gateway.wait_for_replicas()


def error_of(response, status):
    assert response.status_code == status
    error = response.json()["error"]
    assert list(error) == ["message", "type", "param", "code"]
    assert error["type"] == "invalid_request_error" and isinstance(error["code"], str | None)
    return error


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "JSON"),
        (b'{"model": ', "truncated"),
        (b"[1]", "got `array`"),
        (b'{"temperature": NaN}', "malformed"),
        (b'{"model": "caf\xe9"}', "UTF-8"),
        ('{"model": "m"}'.encode("utf-16"), "UTF-8"),
        (b'{"a": ' + b"[" * 50_000 + b"]" * 50_000 + b"}", "nested too deeply"),
        (b"{}", "`model` is required"),
        (b'{"model": "m"}', "`messages` is required"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_body_that_is_no_request(gateway, body, cause):
    assert cause in error_of(gateway.http.post(CHAT, content=body), 400)["message"]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"model": 7}, "model", "Expected `str`"),
        ({"messages": "hi"}, "messages", "Expected `array`"),
        ({"messages": []}, "messages", "length >= 1"),
        ({"messages": [user("a"), "b"]}, "messages[1]", "Expected `object`"),
        ({"messages": [{"content": "a"}]}, "messages[0]", "`role`"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0]", "`role` must be one of"),
        ({"messages": [user(7)]}, "messages[0]", "$.content"),
        ({"messages": [user([{"text": "a"}])]}, "messages[0]", "needs a `type`"),
        ({"messages": [user([{"type": "text", "text": 1}])]}, "messages[0]", "must be a string"),
        (
            {"messages": [user("a"), assistant("") | {"tool_calls": [{"id": "c"}]}]},
            "messages[1]",
            "`function`",
        ),
        ({"tools": {"name": "a"}}, "tools", "Expected `array"),
        ({"tools": [{"type": "function", "function": {}}]}, "tools", "`name`"),
        ({"stream": "yes"}, "stream", "Expected `bool"),
        ({"stream": True, "stream_options": 1}, "stream_options", "Expected `object"),
        ({"n": 0}, "n", ">= 1"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"tool_choice": "always"}, "tool_choice", "must be auto"),
        ({"tool_choice": 7}, "tool_choice", "Expected `object`"),
        ({"temperature": "hot"}, "temperature", "Expected `float"),
        ({"truncation": "never"}, "truncation", "never"),
        *(({name: 1}, name, "allow_fields") for name in ENGINE_FIELDS),
    ],
)
def test_a_bad_field_is_named(gateway, fields, param, cause):
    error = error_of(gateway.http.post(CHAT, json={"model": MODEL, "messages": [user("hi")]} | fields), 400)
    assert error["param"] == param
    assert cause in error["message"]


@pytest.mark.parametrize("fields", [{}, {"prompt": ""}, {"prompt": []}, {"prompt": 7}])
def test_a_bad_raw_prompt_is_named(gateway, fields):
    assert error_of(gateway.http.post(COMPLETIONS, json={"model": MODEL} | fields), 400)["param"] == "prompt"


def test_an_unknown_model_or_policy_lists_the_known_ones(gateway):
    assert MODEL in error_of(gateway.chat([user("hi")], model="gpt"), 404)["message"]
    assert "agent" in error_of(gateway.chat([user("hi")], {"x-warmline-policy": "fast"}), 400)["message"]


def test_a_wrong_route_or_method(gateway):
    assert CHAT in error_of(gateway.http.post("/chat/completions"), 404)["message"]
    assert "POST" in error_of(gateway.http.get(CHAT), 405)["message"]


@pytest.mark.parametrize(
    "content", [b" " * (2**20 + 1), iter([b" " * 2**19] * 3)], ids=["declared", "chunked"]
)
def test_a_body_over_the_limit(gateway, content):
    assert "1,048,576 bytes" in error_of(gateway.http.post(CHAT, content=content), 413)["message"]


def test_an_engine_field_passes_once_allowed(start):
    gateway, engine = start(settings={"allow_fields": ["priority"]})
    assert gateway.chat([user("hi")], priority=1).status_code == 200
    assert engine.received[0].body["priority"] == 1


def _places(value):
    for key in range(len(value)) if isinstance(value, list) else value if isinstance(value, dict) else ():
        yield value, key
        yield from _places(value[key])


junk = st.sampled_from(
    [None, True, -1, 1e300, 2**70, "", "tool", "\x00", "x" * 9000, [], [None], [[]], {}, {"a": {}}]
)


@given(st.data())
@settings(max_examples=300)
def test_no_damaged_request_gets_a_500(gateway, data):
    parts = [{"type": "text", "text": prose(3000)}, {"type": "image_url", "image_url": {"url": "data:,"}}]
    messages = [system("s"), user(parts), *tool_round(prose(9000), "[1]"), assistant("a"), user(prose(3000))]
    tools = [{"type": "function", "function": {"name": "read", "parameters": {}}}]
    body = {
        "model": MODEL,
        "messages": messages,
        "tools": tools,
        "stream": True,
        "stream_options": {},
        "n": 1,
    }
    body = json.loads(json.dumps(body))
    for _ in range(data.draw(st.integers(1, 2))):
        holder, key = data.draw(st.sampled_from(list(_places(body))))
        if data.draw(st.booleans()):
            holder[key] = json.loads(json.dumps(data.draw(junk)))
        else:
            del holder[key]
    response = gateway.http.post(CHAT, json=body)
    assert response.status_code in (200, 400, 404), response.text
