"""A tool that a history adds, and media that a model cannot read, against each model's real rendering."""

import json

import pytest

from tests.frontend.models import MODELS
from tests.frontend.test_calls import NEW_ANSWER
from tests.support.messages import assistant, image, prose, user
from tests.support.talk import miss_in

SCHEMA = {"type": "object", "properties": {"query": {"type": "string"}}}
TOOLS = [
    {"type": "function", "name": "read", "description": "Read.", "parameters": SCHEMA},
    {"type": "tool_search", "execution": "client", "description": "Find tools.", "parameters": SCHEMA},
]
LOOK_UP = {"type": "function", "name": "look_up", "description": "Looks words up.", "parameters": SCHEMA}
SEARCH = {"type": "tool_search_call", "call_id": "search001", "arguments": {"query": "a"}}
FOUND = {"type": "tool_search_output", "call_id": "search001", "tools": [LOOK_UP]}
AT_THE_FRONT = {"gpt-oss", *(name for name in MODELS if name.startswith("mistral"))}


@pytest.mark.parametrize("name", [name for name, model in MODELS.items() if model.call])
def test_a_found_tool_is_called_and_the_front_is_kept_or_the_miss_is_named(gateway, frontends, name):
    frontend, history = frontends[name], [user(f"Hello, {name}."), assistant("Yes."), user(prose(900))]

    def ask(items, output):
        frontend.script(output)
        response = gateway.http.post("/v1/responses", json={"model": name, "tools": TOOLS, "input": items})
        assert response.is_success, response.text
        return response, frontend.script()[-1]

    first, before = ask(history, NEW_ANSWER.get(name, "") + "Easy.")
    history += [*first.json()["output"], user("Go on."), SEARCH, FOUND]
    response, after = ask(history, MODELS[name].call)
    call = response.json()["output"][-1]
    assert (call["name"], json.loads(call["arguments"])) == ("look_up", {"query": "Lisbon"})
    assert after.count(LOOK_UP["description"]) == 1
    asked = before[: before.index(prose(900))]
    assert after.startswith(asked) == (name not in AT_THE_FRONT)
    if name in AT_THE_FRONT:
        place = f"input[{len(history) - 1}].tools[0]"
        assert miss_in(response).items() >= {"cause": "tools_changed", "place": place}.items()


@pytest.mark.parametrize(("name", "notices"), [("qwen3", 2), ("mistral-nemo", 2), ("vision", 1)])
def test_only_what_the_model_cannot_read_becomes_a_notice(gateway, name, notices):
    clip = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}
    response = gateway.chat([user([image(64, 64), clip]), assistant("Yes."), user("Go on.")], model=name)
    assert response.json()["warmline_removed"]["unreadable_parts"] == notices
