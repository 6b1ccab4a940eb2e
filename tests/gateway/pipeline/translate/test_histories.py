"""A history that is translated in remembered runs gives what it would give translated whole."""

import json
import random

import pytest
from msgspec import Raw

from gateway.pipeline.translate import histories
from gateway.protocol.chat import SIGNED, HistoryWriter, ModelSupport
from gateway.protocol.errors import ApiError
from gateway.protocol.messages.blocks import write_turns
from gateway.protocol.responses.items import write_items
from tests.support.messages import assistant, system, user

IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,"}}
PDF = {"type": "document", "source": {"type": "base64", "data": ""}}
TERMS = ModelSupport(takes_later_tools=True), {}
TURNS = [
    *(user("q"), assistant("a"), assistant(""), system("s")),
    *(turn | {"clear_at": "next_user_message"} for turn in (user("once"), assistant("once"), system("once"))),
    assistant(
        [{"type": "thinking", "thinking": "hm"}, {"type": "tool_use", "id": "c", "name": "f", "input": {}}]
    ),
    user([{"type": "tool_result", "tool_use_id": "c", "content": "r"}]),
    user([{"type": "tool_result", "tool_use_id": "c", "content": [IMAGE]}]),
    user(
        [
            {
                "type": "tool_result",
                "tool_use_id": "c",
                "content": [{"type": "tool_reference", "tool_name": "f"}, PDF],
            }
        ]
    ),
    system([{"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}]),
    user("q") | {"output_config": {"effort": "low"}},
]
ITEMS = [
    *(user("q"), assistant("a"), system("s")),
    *({"type": "reasoning", "encrypted_content": signature} for signature in (None, "foreign", f"{SIGNED}x")),
    {"type": "additional_tools", "tools": [{"type": "function", "name": "g"}]},
    {"type": "configuration_update", "reasoning": {"effort": "low"}},
    {"type": "web_search_call"},
    {"type": "reasoning", "summary": [{"text": "hm"}]},
    {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "r"},
    {
        "type": "function_call_output",
        "call_id": "c",
        "output": [{"type": "input_image", "image_url": "data:,"}],
    },
]


def raws(entries):
    return [Raw(json.dumps(entry).encode()) for entry in entries]


@pytest.mark.parametrize(("write", "kinds"), [(write_turns, TURNS), (write_items, ITEMS)])
def test_runs_change_nothing(monkeypatch, write, kinds):
    monkeypatch.setattr(histories, "RUN_ENTRIES", 3)
    for seed in range(300):
        entries = raws(random.Random(seed).choices(kinds, k=seed % 39 + 1))
        write(whole := HistoryWriter(*TERMS), entries, 0)
        in_runs = histories.TranslatedHistory("a", write, entries, 0, *TERMS)
        assert (in_runs.messages, in_runs.ignored) == (whole.messages(), whole.ignored)
        assert in_runs.unreadable_parts == whole.unreadable_parts(len(in_runs.messages))
        added = [
            [each for change in changes for each in getattr(change, "added", ())]
            for changes in (in_runs.changes, whole.changes)
        ]
        assert (len(in_runs.changes), list(map(in_runs.placed, added[0]))) == (len(whole.changes), added[1])
        assert list(map(in_runs.origin, range(len(in_runs.messages)))) == whole.origins()


def test_a_tenant_has_only_the_end_of_its_own_history_translated_again():
    entries, counts = raws(say(f"text {n}") for n in range(500) for say in (user, assistant)), []

    def write(history, some, start):
        counts.append(len(some))
        write_items(history, some, start)

    def translated(tenant, length):
        counts.clear()
        assert len(histories.TranslatedHistory(tenant, write, entries[:length], 0, *TERMS).messages) == length
        return sum(counts)

    assert translated("a", 998) >= 998
    assert translated("a", 1000) <= 2 * histories.RUN_ENTRIES
    assert translated("b", 1000) >= 1000


@pytest.mark.parametrize(("write", "name"), [(write_turns, "messages"), (write_items, "input")])
@pytest.mark.parametrize("place", [0, 60, 99])
def test_an_error_names_its_place_in_the_request(write, name, place):
    entries = [user("q"), assistant("a")] * 50
    entries[place] = {"role": "nobody", "content": ""}
    with pytest.raises(ApiError) as refusal:
        histories.TranslatedHistory("a", write, raws(entries), 0, *TERMS)
    assert refusal.value.param == f"{name}[{place}]"
