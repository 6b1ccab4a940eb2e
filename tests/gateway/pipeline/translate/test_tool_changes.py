"""Tools that a history loads, adds and removes, and the items that agents send each other."""

import secrets
from dataclasses import replace

import pytest

from tests.fakes.template import MODEL, decode
from tests.support.dialects import Messages, Responses, call
from tests.support.messages import assistant, prose, system, user
from tests.support.talk import miss_in

SCHEMA = {"type": "object", "properties": {"day": {"type": "integer"}}}
DESCRIPTION = "Lists a day's events."
READ, CALENDAR = {"name": "read"}, {"name": "calendar", "description": DESCRIPTION}
DEFERRED = {"defer_loading": True}
SEARCH = {"type": "tool_search", "execution": "client", "description": "Finds tools.", "parameters": SCHEMA}


def tool(fields):
    return fields | {"input_schema": SCHEMA}


def function(fields):
    return fields | {"type": "function", "parameters": SCHEMA}


def reference(name):
    return {"type": "tool_reference", "name": name}


def update(**tools):
    return {"type": "configuration_update", "tools": tools}


FOUND = [
    {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"day": 1}},
    {"type": "tool_search_output", "call_id": "s", "tools": [function(CALENDAR | DEFERRED)]},
]
LOADED = {"type": "tool_reference", "tool_name": "calendar"}
REFERRED = [
    assistant([{"type": "tool_use", "id": "s", "name": "read", "input": {}}]),
    user([{"type": "tool_result", "tool_use_id": "s", "content": [LOADED]}]),
]
DEFINED = {"type": "tool_definition", "definition": tool(CALENDAR)}
# The API, `tools` at the first call and from the second on, what adds the tool, and where it is defined.
ADDITIONS = [
    (Messages, [tool(READ)], [tool(CALENDAR | DEFERRED), tool(READ)], REFERRED, "tools[0]"),
    (
        Messages,
        [tool(READ), tool(CALENDAR | DEFERRED)],
        None,
        [system([{"type": "tool_addition", "tool": reference("calendar")}])],
        "tools[1]",
    ),
    (
        Messages,
        [tool(READ)],
        None,
        [system([{"type": "tool_addition", "tool": DEFINED}])],
        "messages[3].content[0].tool.definition",
    ),
    (Responses, [function(READ), SEARCH], None, FOUND, "input[4].tools[0]"),
    (Responses, [function(READ), SEARCH, function(CALENDAR | DEFERRED)], None, FOUND, "input[4].tools[0]"),
    (
        Responses,
        [function(READ)],
        None,
        [{"type": "additional_tools", "role": "developer", "tools": [function(CALENDAR)]}],
        "input[3].tools[0]",
    ),
    (Responses, [function(READ)], None, [update(add=[function(CALENDAR)])], "input[3].tools.add[0]"),
]
each_addition = pytest.mark.parametrize(("api", "tools", "later_tools", "addition", "place"), ADDITIONS)


def converse(gateway, engine, api, tools, later_tools, entries):
    """Gives the second of two calls' response, and both prompts."""
    engine.reply, field = "Yes.", "messages" if api is Messages else "input"
    # An earlier case may have left the later tools cached.
    engine.evict()
    history = [user(prose(400, secrets.token_hex(8)))]
    api(gateway).create(tools=tools, **{field: history})
    history += [assistant("Yes."), user("Go on."), *entries]
    response = api(gateway).post(tools=later_tools or tools, **{field: history})
    assert response.is_success, response.text
    return response, *(decode(each.prompt_ids) for each in engine.received[-2:])


def names(engine):
    return [each["function"]["name"] for each in engine.received[-1].body.get("tools", ())]


@each_addition
def test_a_later_tool_is_defined_in_place_and_can_be_called(
    gateway, engine, api, tools, later_tools, addition, place
):
    response, before, after = converse(gateway, engine, api, tools, later_tools, addition)
    assert DESCRIPTION not in before
    assert after.startswith(before)
    assert after.count(DESCRIPTION) == 1
    assert names(engine)[-1] == "calendar"
    assert not miss_in(response)


@each_addition
def test_where_the_engine_needs_it_at_the_front_the_miss_names_it(
    gateway, engine, monkeypatch, api, tools, later_tools, addition, place
):
    model = gateway.app._fleet.models[MODEL]
    monkeypatch.setattr(model, "capabilities", replace(model.capabilities, takes_later_tools=False))
    response, _, after = converse(gateway, engine, api, tools, later_tools, addition)
    assert after.count(DESCRIPTION) == 1
    assert after.index(DESCRIPTION) < after.index("</tools>") < after.index("`calendar` is available")
    assert "chat_template_kwargs" not in engine.received[-1].body
    assert miss_in(response).items() >= {"cause": "tools_changed", "place": place}.items()


@pytest.mark.parametrize(
    ("api", "entry", "told"),
    [
        (
            Messages,
            system([{"type": "tool_removal", "tool": reference("calendar")}]),
            "`calendar` is no longer",
        ),
        (Responses, update(remove=[{"type": "function", "name": "calendar"}]), "`calendar` is no longer"),
        (
            Responses,
            update(replace=[{"reference": {"type": "function", "name": "read"}}]),
            "tools are no longer",
        ),
    ],
)
def test_a_removed_tool_stays_at_the_front_and_leaves_the_parser(gateway, engine, api, entry, told):
    tools = list(map(tool if api is Messages else function, (READ, CALENDAR)))
    _, before, after = converse(gateway, engine, api, tools, None, [entry])
    assert told in after.removeprefix(before) != after
    assert names(engine) == ["read"]


def test_tools_in_a_leading_item_give_the_prompt_that_the_field_gives(gateway, engine):
    namespace = {"type": "namespace", "name": "functions", "description": "", "tools": [function(READ)]}
    engine.reply = {"tool_calls": [call("read", "{}")]}
    item = {"type": "additional_tools", "role": "developer", "tools": [namespace]}
    [made] = Responses(gateway).create(input=[item, system("Be brief."), user("Hi.")], tools=None)["output"]
    assert (made["name"], made["namespace"]) == ("read", "functions")
    Responses(gateway).create(input=[system("Be brief."), user("Hi.")], tools=[function(READ)])
    assert engine.received[0].prompt_ids == engine.received[1].prompt_ids


def test_a_search_goes_to_the_client_and_what_it_finds_is_kept_with_the_response(gateway, engine):
    speaker, tools = Responses(gateway), [SEARCH]
    engine.reply = {"tool_calls": [call("tool_search", '{"day": 1}', "s")]}
    events = speaker.stream(tools=tools)
    first = events[-1]["response"]
    assert [event["item"] for event in events if event["type"] == "response.output_item.done"] == first[
        "output"
    ]
    assert (
        first["output"][0].items()
        >= {"type": "tool_search_call", "execution": "client", "arguments": {"day": 1}}.items()
    )
    found = [{"type": "namespace", "name": "work", "description": "", "tools": [function(CALENDAR)]}]
    output = FOUND[1] | {"call_id": first["output"][0]["call_id"], "tools": found}
    engine.reply = "Found."
    second = speaker.create(tools=tools, previous_response_id=first["id"], input=[output])
    engine.reply = {"tool_calls": [call("work__calendar", "{}")]}
    choice = {"type": "function", "name": "calendar", "namespace": "work"}
    [made] = speaker.create(tools=tools, previous_response_id=second["id"], tool_choice=choice)["output"]
    assert made.items() >= {"type": "function_call", "name": "calendar", "namespace": "work"}.items()


@pytest.mark.parametrize(
    ("api", "fields"),
    [
        (Responses, {"tools": [function(READ), function(CALENDAR | DEFERRED)]}),
        (Responses, {"tools": [{"type": "tool_search"}, function(CALENDAR | DEFERRED)]}),
        (
            Messages,
            {"tools": [{"type": "tool_search_tool_bm25_20251119"}, tool(READ), tool(CALENDAR | DEFERRED)]},
        ),
        (
            Messages,
            {
                "tools": [tool(READ), tool(CALENDAR | DEFERRED)],
                "tool_choice": {"type": "tool", "name": "calendar"},
            },
        ),
    ],
)
def test_a_deferred_tool_is_shown_if_nothing_can_load_it_or_it_is_chosen(gateway, engine, api, fields):
    api(gateway).create(**fields)
    assert DESCRIPTION in decode(engine.received[-1].prompt_ids)


def test_an_item_sets_the_effort_and_the_format_for_later_calls(gateway, engine):
    text = {"format": {"type": "json_schema", "name": "day", "schema": SCHEMA}}
    item = {"type": "configuration_update", "reasoning": {"effort": "high"}, "text": text}
    Responses(gateway).create(input=[user("Hi."), item], reasoning={"effort": "low"})
    sent = engine.received[-1].body
    assert (sent["reasoning_effort"], sent["response_format"]["json_schema"]["schema"]) == ("high", SCHEMA)


@pytest.mark.parametrize(
    ("part", "read"),
    [
        ({"type": "input_text", "text": "Count them."}, "Count them."),
        ({"type": "encrypted_content", "encrypted_content": "Count them."}, "Count them."),
        ({"type": "encrypted_content", "encrypted_content": "gAAAAABp-x_1=="}, "[Left out here"),
    ],
)
def test_a_message_between_agents_is_a_users_under_their_names(gateway, engine, part, read):
    Responses(gateway).create(
        input=[{"type": "agent_message", "author": "a", "recipient": "b", "content": [part]}]
    )
    assert f"user\nMessage from the agent `a` to `b`:\n{read}" in decode(engine.received[-1].prompt_ids)


def test_a_request_that_is_translated_again_in_a_thread_has_one_system_prompt(gateway, engine):
    padded = user("Hi.") | {"id": secrets.token_hex(100_000)}
    Messages(gateway).create(system="Be brief.", messages=[padded])
    assert engine.received[-1].body["messages"] == [system("Be brief."), user("Hi.")]
