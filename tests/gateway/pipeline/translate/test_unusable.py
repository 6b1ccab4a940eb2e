"""What a model has no use for is left out and told, and is refused only where no answer could be right."""

import json

import pytest

from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL, decode
from tests.support.gateway import RunningGateway
from tests.support.messages import assistant, image, prose, system, user
from tests.support.talk import miss_in

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
PDF, PNG = "data:application/pdf;base64,JVBERi0=", image(2, 2)["image_url"]["url"]
SCHEMA = {"type": "object", "properties": {}}
READ = {
    CHAT: {"type": "function", "function": {"name": "read", "parameters": SCHEMA}},
    MESSAGES: {"name": "read", "input_schema": SCHEMA},
    RESPONSES: {"type": "function", "name": "read", "parameters": SCHEMA},
}
SEARCH = {
    CHAT: {"type": "web_search"},
    MESSAGES: {"type": "web_search_20260318", "name": "web_search"},
    RESPONSES: {"type": "web_search_preview"},
}
each_api = pytest.mark.parametrize("path", READ)


def source(kind, **fields):
    return {"type": kind, "source": fields}


each_part = pytest.mark.parametrize(
    ("path", "part", "noun"),
    [
        (CHAT, image(2, 2), "an image"),
        (CHAT, {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF}}, "a PDF"),
        (CHAT, {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}, "an audio clip"),
        (MESSAGES, source("image", type="url", url="https://example.com/a.png"), "an image"),
        (MESSAGES, source("document", type="base64", media_type="application/pdf", data="JVBERi0="), "a PDF"),
        (MESSAGES, source("document", type="file", file_id="f"), "a file that is given by its id"),
        (RESPONSES, {"type": "input_image", "image_url": PNG}, "an image"),
        (RESPONSES, {"type": "input_file", "filename": "a.pdf", "file_data": PDF}, "a PDF"),
        (RESPONSES, {"type": "input_file", "file_id": "f"}, "a file that is given by its id"),
    ],
)


@pytest.fixture(scope="module")
def stack(tmp_path_factory):
    with (
        FakeEngine(text_only=True, reply="Yes.") as engine,
        RunningGateway([engine.url], tmp_path_factory.mktemp("data")) as gateway,
    ):
        yield gateway.wait_for_replicas(), engine


def post(stack, path, history, **fields):
    body = {"input": history, "store": False} if path == RESPONSES else {"messages": history, "max_tokens": 9}
    return stack[0].http.post(path, json={"model": MODEL, **body, **fields})


def prompt_of(stack):
    return decode(stack[1].received[-1].prompt_ids)


def tool_round(path, result):
    if path == MESSAGES:
        use = {"type": "tool_use", "id": "c", "name": "read", "input": {}}
        return [assistant([use]), user([{"type": "tool_result", "tool_use_id": "c", "content": result}])]
    function = {"name": "read", "arguments": "{}"}
    if path == RESPONSES:
        output = {"type": "function_call_output", "call_id": "c", "output": result}
        return [{"type": "function_call", "call_id": "c", **function}, output]
    call = {"id": "c", "type": "function", "function": function}
    return [assistant("") | {"tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": result}]


def assert_told(stack, response, field, edit):
    """The client and the operator are, and neither is told of a cut."""
    assert response.is_success, response.text
    answer = response.json()
    assert {name: count for name, count in answer["warmline_removed"].items() if count} == {field: 1}
    assert answer.get("truncation") != "auto"
    assert "context_management" not in answer
    assert response.headers["x-warmline-edits"] == stack[0].row_of(response).edits == f"{edit}=1"


@each_part
def test_a_session_goes_on_after_a_result_that_cannot_be_read(stack, path, part, noun):
    history, earlier = [user(prose(200, noun)), *tool_round(path, [part])], ""
    for _ in range(2):
        assert_told(stack, post(stack, path, history), "unreadable_parts", "unreadable")
        assert f"<tool_response>\n[Left out here: {noun}" in prompt_of(stack)
        assert prompt_of(stack).startswith(earlier)
        history, earlier = [*history, assistant("Yes."), user("What is 2+2?")], prompt_of(stack)


@each_part
def test_an_attachment_is_refused_only_while_its_message_is_the_last(stack, path, part, noun):
    history = [user("Hello."), assistant("Yes."), user([{"type": "text", "text": "Read this."}, part])]
    refused = post(stack, path, history)
    place = f"{'input' if path == RESPONSES else 'messages'}[2].content[1]"
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "unsupported_parameter")
    words = {"an image": "Could not process image: ", "a PDF": "Could not process PDF: "}
    opening = words.get(noun, "") if path == MESSAGES else ""
    assert refused.json()["error"]["message"].startswith(f"{opening}`{place}` is {noun}")
    assert_told(stack, post(stack, path, [*history, user("Forget it.")]), "unreadable_parts", "unreadable")
    assert f"Read this.\n[Left out here: {noun}" in prompt_of(stack)


def test_an_attachment_beside_a_result_is_the_tools(stack):
    history = [user("Read it."), *tool_round(MESSAGES, "PDF file read.")]
    history[-1]["content"].append(source("document", type="base64", data="JVBERi0="))
    assert_told(stack, post(stack, MESSAGES, history), "unreadable_parts", "unreadable")


@pytest.mark.parametrize(
    ("path", "entry"),
    [
        (MESSAGES, assistant([{"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}}])),
        (RESPONSES, {"type": "web_search_call", "id": "ws", "status": "completed"}),
        (RESPONSES, {"type": "compaction", "encrypted_content": "gAAAAB"}),
    ],
)
def test_what_a_provider_wrote_into_the_history_becomes_a_notice(stack, path, entry):
    response = post(stack, path, [user("Search."), entry, user("Go on.")])
    assert_told(stack, response, "unreadable_parts", "unreadable")
    assert "[Left out here: an item of type" in prompt_of(stack)


@each_api
@pytest.mark.parametrize("head", [[], [system("Be brief.")]])
def test_a_hosted_tool_beside_the_clients_is_left_out(stack, path, head):
    response = post(stack, path, [*head, user("Hello.")], tools=[SEARCH[path], READ[path]])
    assert_told(stack, response, "hosted_tools", "hosted_tools")
    assert response.headers["x-warmline-ignored"] == "tools.web_search"
    sent = stack[1].received[-1].body
    assert sent["tools"] == [READ[CHAT]]
    assert [message["role"] for message in sent["messages"]] == ["system", "user"]
    assert sent["messages"][0]["content"].startswith("Be brief." if head else "[")
    assert "not available here: `web_search`" in sent["messages"][0]["content"]


def test_chat_asks_for_a_search_with_a_field_too(stack):
    response = post(stack, CHAT, [user("Hello.")], tools=[READ[CHAT]], web_search_options={})
    assert_told(stack, response, "hosted_tools", "hosted_tools")
    assert "web_search_options" not in stack[1].received[-1].body
    assert post(stack, CHAT, [user("Hello.")], web_search_options={}).status_code == 400


@each_api
def test_a_hosted_tool_that_stands_alone_or_is_required_is_refused(stack, path):
    choice = {"type": "tool", "name": "web_search"} if path == MESSAGES else SEARCH[path]
    for place, fields in (
        ("tools[0]", {"tools": [SEARCH[path]]}),
        ("tool_choice", {"tools": [READ[path], SEARCH[path]], "tool_choice": choice}),
    ):
        response = post(stack, path, [user("Hello.")], **fields)
        assert response.status_code == 400
        assert response.json()["error"]["message"].startswith(
            f"`{place}`: this gateway does not serve the hosted tool `web_search`."
        )


@each_api
@pytest.mark.parametrize(("edited", "place"), [("question", "[2]"), ('"read"', "tools[1]")])
def test_a_miss_is_placed_as_if_nothing_had_been_left_out(stack, path, edited, place):
    history = [
        user(prose(99, path + edited)),
        assistant("a"),
        user("A question"),
        assistant("b"),
        user(prose(300)),
    ]
    body = {"history": history, "tools": [SEARCH[path], READ[path]]}
    post(stack, path, **body)
    history += [assistant("Yes."), user("Go on.")]
    response = post(stack, path, **json.loads(json.dumps(body).replace(edited, edited.upper())))
    assert miss_in(response)["place"].endswith(place)
