import json

import pytest

from gateway.protocol.message import parse_message
from tests.support.messages import assistant, system, user


def digest(message):
    return parse_message(json.dumps(message)).digest()


def calling(arguments, name="look", **fields):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call], **fields}


def image(url):
    return user([{"type": "image_url", "image_url": {"url": url}}])


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (user("hi"), {"content": "hi", "role": "user"}),
        (user("hi"), user([{"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}])),
        (
            assistant("ok"),
            assistant("ok") | {"refusal": None, "parsed": None, "tool_calls": [], "annotations": []},
        ),
        (assistant("ok"), assistant("ok\n") | {"reasoning": "thought"}),
        (calling("{}", content=None), calling("{}", content="")),
        (calling("{}", content=None), calling("")),
        (calling('{"a": 1.50, "b": [2.0]}'), calling('{"b":[2],"a":1.5}')),
        (calling('{"city": "K\\u00f6ln"}'), calling({"city": "Köln"})),
        (user("hi"), user([{"type": "input_text", "text": "hi"}])),
        (assistant("no"), assistant([{"type": "output_text", "text": "no", "annotations": []}])),
        (assistant("no"), assistant([{"type": "refusal", "refusal": "no"}])),
        (system("rules"), {"role": "developer", "content": "rules"}),
    ],
)
def test_the_same_meaning_has_the_same_digest(one, other):
    assert digest(one) == digest(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (user("hi"), assistant("hi")),
        (user("hi"), user("Hi")),
        (user("hi") | {"name": "a"}, user("hi") | {"name": "b"}),
        (image("data:,a"), image("data:,b")),
        (calling('{"a": 1}'), calling('{"a": 2}')),
        (calling('{"a": 1}'), calling('{"a": 1}', name="book")),
        (calling("{broken"), calling("{also broken")),
    ],
)
def test_another_meaning_has_another_digest(one, other):
    assert digest(one) != digest(other)
