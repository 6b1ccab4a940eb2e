"""What the gateway learns from an engine before it sends a call."""

import pytest

from tests.contract.client import CHAT, COMPLETIONS, CONTEXT_TOKENS, MODEL, QUESTION

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "description": "Today's weather in a city.",
            "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
        },
    }
]


def tool_round(arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "user", "content": "Is it raining in Oslo?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain, 4 °C"},
    ]


def test_health_is_an_empty_200(engine):
    response = engine.get("/health")
    assert (response.status_code, response.content) == (200, b"")


def test_version_is_a_string(engine):
    assert isinstance(engine.get("/version").json()["version"], str)


def test_the_model_card_names_the_tokenizer_and_the_context(engine):
    listing = engine.get("/v1/models").json()
    [card] = listing["data"]
    assert (listing["object"], card["object"]) == ("list", "model")
    assert (card["id"], card["root"], card["max_model_len"]) == (MODEL, MODEL, CONTEXT_TOKENS)


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        pytest.param(COMPLETIONS, {"prompt": "Grüße aus 東京 🙂"}, id="text"),
        pytest.param(CHAT, {"messages": QUESTION}, id="question"),
        pytest.param(
            CHAT, {"messages": [{"role": "system", "content": "Be brief."}, *QUESTION]}, id="system"
        ),
        pytest.param(CHAT, {"messages": tool_round('{"city": "Oslo"}'), "tools": TOOLS}, id="tool-round"),
        pytest.param(CHAT, {"messages": tool_round('{"city": "Os'), "tools": TOOLS}, id="broken-arguments"),
    ],
)
def test_tokenize_counts_what_a_call_is_charged(engine, path, fields):
    counted = engine.tokenize(**fields)
    assert counted["count"] == len(counted["tokens"]) == engine.call(path, **fields)["usage"]["prompt_tokens"]
    assert counted["max_model_len"] == CONTEXT_TOKENS


def test_tokenize_accepts_a_prompt_longer_than_the_context(engine):
    assert engine.tokenize(prompt=" word" * 3000)["count"] == 3000


def test_detokenize_spells_a_prompt_with_its_special_tokens(engine):
    body = {"model": MODEL, "tokens": engine.tokenize(messages=QUESTION)["tokens"]}
    assert f"{QUESTION[0]['content']}<|im_end|>" in engine.post("/detokenize", json=body).json()["prompt"]


def test_a_tool_result_reaches_the_prompt(engine):
    *before, result = tool_round("{}")
    short = engine.tokenize(messages=[*before, result], tools=TOOLS)
    long = engine.tokenize(
        messages=[*before, result | {"content": result["content"] + " word" * 50}], tools=TOOLS
    )
    assert long["count"] == short["count"] + 50


def test_the_spacing_of_call_arguments_does_not_reach_the_prompt(engine):
    tight, loose = (tool_round(arguments) for arguments in ('{"city":"Oslo"}', '{ "city" : "Oslo" }'))
    assert engine.tokenize(messages=tight)["tokens"] == engine.tokenize(messages=loose)["tokens"]


def test_text_parts_are_joined_by_a_newline(engine):
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    as_parts, as_text = ([{"role": "user", "content": content}] for content in (parts, "One.\nTwo."))
    assert engine.tokenize(messages=as_parts)["tokens"] == engine.tokenize(messages=as_text)["tokens"]


@pytest.mark.parametrize("tool_choice", ["auto", "none"])
def test_a_tool_choice_leaves_the_prompt_as_it_is(engine, tool_choice):
    usage = engine.call(CHAT, tools=TOOLS, tool_choice=tool_choice)["usage"]
    assert usage["prompt_tokens"] == engine.tokenize(messages=QUESTION, tools=TOOLS)["count"]
