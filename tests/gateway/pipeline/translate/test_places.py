"""A miss is placed in the request that the client sent, and not in the chat request that it became."""

import json
import secrets

import pytest

from tests.fakes.engine import FakeEngine
from tests.support.dialects import Messages, Responses
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, prose, system, user
from tests.support.talk import miss_in

# Its first four characters are spelled with more in JSON. An edit changes the fifth.
OLD, NEW = 'é"\n\\OLD', 'é"\n\\NEW'
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def messages_body(at):
    thinking = {"type": "thinking", "thinking": at("thinking"), "signature": "s"}
    uses = [
        {"type": "tool_use", "id": "a", "name": "read", "input": {}},
        {"type": "tool_use", "id": "b", "name": "read", "input": {"at": [1, 2], "path": at("input")}},
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": at("result"), "is_error": True},
        {"type": "tool_result", "tool_use_id": "b", "content": [text("one"), text(at("result block"))]},
    ]
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": at("document")}}
    return {
        "system": [text("Be brief."), text(at("system"))],
        "tools": [
            {"name": "read", "input_schema": SCHEMA},
            {"input_schema": SCHEMA | {"title": at("schema")}, "name": "write", "description": at("tool")},
        ],
        "messages": [
            user(secrets.token_hex(8)),
            assistant("Yes."),
            user(at("string")),
            user([text("And"), text(at("block")), document, {**results[0], "content": "It comes first."}]),
            assistant([thinking, text("So"), text(at("answer")), *uses]),
            user(results),
            system(at("later system")),
        ],
    }


def responses_body(at):
    function = {"type": "function", "name": "read", "parameters": SCHEMA}
    members = [function | {"name": "find", "description": at("member")}, function]
    return {
        "instructions": at("instructions"),
        "tools": [
            {"type": "namespace", "name": "files", "description": "On disk.", "tools": members},
            function | {"description": at("tool")},
        ],
        "input": [
            {"role": "developer", "content": at("developer")},
            user(secrets.token_hex(8)),
            assistant("Yes."),
            user([text("And", "input_text"), text(at("part"), "input_text")]),
            {"type": "reasoning", "summary": [{"text": "First"}, {"text": at("reasoning")}]},
            assistant(at("answer")),
            {"type": "function_call", "call_id": "a", "name": "read", "arguments": compact([at("call")])},
            {"type": "custom_tool_call", "call_id": "b", "name": "patch", "input": at("custom")},
            {"type": "function_call_output", "call_id": "a", "output": at("output")},
            {"type": "custom_tool_call_output", "call_id": "b", "output": [text(at("parts"), "input_text")]},
        ],
    }


def in_json(*path):
    def position(body):
        for step in path:
            body = body[step]
        return (body if isinstance(body, str) else compact(body)).index("NEW")

    return position


CASES = [
    (Messages, "system", "system[1]", 4),
    (Messages, "string", "messages[2]", 4),
    (Messages, "block", "messages[3].content[1]", 4),
    (Messages, "document", "messages[3].content[2]", 4),
    (Messages, "thinking", "messages[4].content[0]", 4),
    (Messages, "answer", "messages[4].content[2]", 4),
    (Messages, "input", "messages[4].content[4]", in_json("messages", 4, "content", 4, "input")),
    (Messages, "result", "messages[5].content[0]", 4),
    (Messages, "result block", "messages[5].content[1].content[1]", 4),
    (Messages, "later system", "messages[6]", 4),
    (Messages, "tool", "tools[1]", in_json("tools", 1)),
    (Messages, "schema", "tools[1]", in_json("tools", 1)),
    (Responses, "instructions", "instructions", 4),
    (Responses, "developer", "input[0]", 4),
    (Responses, "part", "input[3].content[1]", 4),
    (Responses, "reasoning", "input[4].summary[1]", 4),
    (Responses, "answer", "input[5]", 4),
    (Responses, "call", "input[6]", in_json("input", 6, "arguments")),
    (Responses, "custom", "input[7]", 4),
    (Responses, "output", "input[8]", 4),
    (Responses, "parts", "input[9].output[0]", 4),
    (Responses, "member", "tools[0].tools[0]", in_json("tools", 0, "tools", 0)),
    (Responses, "tool", "tools[1]", in_json("tools", 1)),
]


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with (
        FakeEngine(template="strips_reasoning") as engine,
        RunningGateway([engine.url], tmp_path_factory.mktemp("data")) as gateway,
    ):
        yield gateway.wait_for_replicas()


def tool_round(api, result):
    """It goes on with the turn, whose reasoning the template therefore keeps."""
    if api is Messages:
        use = {"type": "tool_use", "id": "c", "name": "read", "input": {}}
        return [assistant([use]), user([{"type": "tool_result", "tool_use_id": "c", "content": result}])]
    call = {"type": "function_call", "call_id": "c", "name": "read", "arguments": "{}"}
    return [call, {"type": "function_call_output", "call_id": "c", "output": result}]


def missed(gateway, api, body, edit):
    """Where the next call misses once `edit` has changed its body. The header and the ledger must agree."""
    speaker, field = api(gateway), "messages" if api is Messages else "input"
    body[field] += tool_round(api, prose(600, secrets.token_hex(8)))
    answer = speaker.create(**body)
    body = edit(body)
    body[field] += [assistant(answer["content"])] if api is Messages else answer["output"]
    body[field] += [system("Go on.")]
    response = speaker.post(**body)
    miss, row = miss_in(response), gateway.row_of(response)
    assert (miss["place"], miss.get("character")) == (row.place, row.character)
    return row.place, row.character, body


@pytest.mark.parametrize(("api", "edited", "place", "character"), CASES)
def test_an_edit(gateway, api, edited, place, character):
    tag = secrets.token_hex(4)
    body = (messages_body if api is Messages else responses_body)(
        lambda name: f"{OLD} {tag}" if name == edited else name
    )
    *found, sent = missed(gateway, api, body, lambda old: json.loads(json.dumps(old).replace("OLD", "NEW")))
    assert found == [place, character(sent) if callable(character) else character]


@pytest.mark.parametrize(
    ("api", "before", "after", "place"),
    [
        (Messages, {"system": "Be brief."}, {"system": "Be long."}, ("system", 3)),
        (Messages, {"system": "Be brief."}, {"system": ...}, ("messages[0]", None)),
        (Messages, {}, {"thinking": {"type": "adaptive"}}, ("thinking", None)),
        (
            Messages,
            {"output_config": {"effort": "low"}},
            {"output_config": ...},
            ("output_config.effort", None),
        ),
        (Messages, {}, {"chat_template_kwargs": {"a": 1}}, ("chat_template_kwargs", None)),
        (Responses, {}, {"reasoning": {"effort": "high"}}, ("reasoning.effort", None)),
        (Responses, {}, {"tools": []}, ("tools[0]", None)),
    ],
)
def test_a_changed_field(gateway, api, before, after, place):
    body = (messages_body if api is Messages else responses_body)(str) | before
    assert missed(gateway, api, body, lambda old: old | after)[:2] == place


def test_an_item_of_an_earlier_response(gateway):
    """This template renders a turn's reasoning only until the user speaks again."""
    speaker, body = Responses(gateway), responses_body(lambda name: prose(400, name))
    first = speaker.create(**body)
    response = speaker.post(**body | {"input": "Go on.", "previous_response_id": first["id"]})
    assert miss_in(response).items() >= {"cause": "template_rewrote", "place": "previous_response_id"}.items()
