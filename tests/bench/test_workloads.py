import gzip
import json
from dataclasses import replace
from itertools import pairwise

import pytest

from bench.errors import BenchError
from bench.workloads import synthetic
from bench.workloads.faults import slid, with_fault
from bench.workloads.files import read_file
from bench.workloads.sizes import CPU_SIZES, GPU_SIZES
from bench.workloads.text import Filler, marker
from tests.bench.benching import source
from tests.fakes import template
from tests.support.messages import assistant, system, tool_round, user


def prompts(workload, number=0):
    return [template.render(call.messages, call.tools) for call in workload.calls(number)]


def shared_tokens(one, other):
    return next((n for n, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1]), len(one))


def built(name, **more):
    return synthetic.BUILT_IN[name](source(**more))


@pytest.mark.parametrize("name", synthetic.BUILT_IN)
def test_a_seed_fixes_the_calls_and_each_extends_the_last(name):
    for workload, again, other in zip(built(name), built(name), built(name, seed=1), strict=True):
        assert list(workload.calls(0)) == list(again.calls(0)) != list(other.calls(0))
        for earlier, later in pairwise(prompts(workload)):
            assert later[: len(earlier)] == earlier


@pytest.mark.parametrize(
    ("name", "growths"),
    [
        ("agent", [[800] + [200] * 9]),
        ("lookups", [[800, 600], [800, 200, 200, 200]]),
        ("big-result", [[800, 2000] + [200] * 8, [800] + [200] * 8 + [2000]]),
        ("chat", [[17] + [25] * 19, [17] + [25] * 59]),
        ("fleet", [[800] + [200] * 4 + [20] + [200] * 4]),
    ],
)
def test_prompts_grow_by_the_stated_sizes(name, growths):
    def words(call):
        return sum(len(message["content"].split()) for message in call.messages)

    for workload, expected in zip(built(name), growths, strict=True):
        assert [b - a for a, b in pairwise([0, *map(words, workload.calls(0))])] == expected


def test_agents_of_a_fleet_share_only_their_system_prompt_and_pause_for_tools_and_users():
    [fleet] = built("fleet")
    one, other = (list(fleet.calls(number)) for number in (0, 1))
    assert one[0].messages[0] == other[0].messages[0]
    assert one[0].messages[1] != other[0].messages[1]
    assert [call.ends_turn for call in one] == ([False] * 4 + [True]) * 2
    assert [0 if not call.pause_s else 0.5 if call.pause_s < 1 else 5 for call in one] == [
        0,
        *[0.5] * 4,
        5,
        *[0.5] * 4,
    ]


def test_text_is_sized_for_the_tokenizer_and_marks_have_one_length():
    assert len(Filler("seed", tokens_per_word=1.25).text(1000).split()) == 800
    marks = {marker() for _ in range(50)}
    assert len(marks) == 50
    assert len({(len(mark), len(template.encode(mark))) for mark in marks}) == 1


@pytest.mark.parametrize("context_tokens", [8192, 32_768])
@pytest.mark.parametrize("name", synthetic.BUILT_IN)
def test_workloads_shrink_to_fit_the_context(name, context_tokens):
    for workload in built(name, sizes=GPU_SIZES, context_tokens=context_tokens):
        *_, last = workload.calls(0)
        assert len(template.render(last.messages, last.tools)) <= context_tokens * 7 / 8


@pytest.mark.parametrize("fault", ["clock", "id-each-call", "shuffled-tools", "sliding-window"])
@pytest.mark.parametrize("name", ["agent", "chat"])
def test_a_fault_breaks_the_prefix_of_any_workload(name, fault):
    *_, earlier, later = prompts(with_fault(built(name)[0], fault))
    assert shared_tokens(earlier, later) < 0.7 * len(earlier)


LOOP = [user("task"), *tool_round("one", tag="a"), *tool_round("two", tag="b"), *tool_round("three", tag="c")]
CHAT = [user("1"), assistant("a"), user("2"), assistant("b"), user("3")]


@pytest.mark.parametrize(
    ("history", "window", "kept"),
    [
        (CHAT, 3, CHAT),
        (CHAT, 2, CHAT[2:]),
        (CHAT, 1, CHAT[4:]),
        (LOOP, 2, [LOOP[0], *LOOP[3:]]),
        (LOOP, 9, LOOP),
    ],
)
def test_a_sliding_window_keeps_the_system_prompt_the_task_and_whole_rounds(history, window, kept):
    assert slid([system("rules"), *history], window) == [system("rules"), *kept]


RECORDED = [
    {
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "model": "x",
        "messages": [*LOOP, assistant("é")],
    },
    {"messages": CHAT},
]
LINES = "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in RECORDED)


def calls_in(path, **more):
    [workload] = read_file(path)(source(**more))
    return sorted((list(workload.calls(n)) for n in range(workload.size)), key=len)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.jsonl", b"\xef\xbb\xbf\r\n" + LINES.replace("\n", "\r\n\r\n").encode()),
        ("a.jsonl.gz", gzip.compress(LINES.encode())),
        ("a.json", json.dumps(RECORDED, indent=2).encode()),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, content):
    (path := tmp_path / name).write_bytes(content)
    chat, agent = calls_in(path)
    assert [(call.messages, call.ends_turn) for call in chat] == [(CHAT[:n], True) for n in (1, 3, 5)]
    assert [(call.messages, call.ends_turn) for call in agent] == [(LOOP[:n], n == 7) for n in (1, 3, 5, 7)]
    assert agent[0].tools == RECORDED[0]["tools"]


def test_the_branches_of_a_transcript_are_one_conversation_whose_shared_calls_are_played_once(tmp_path):
    branches = [
        [system("09:00"), *CHAT[:4]],
        [system("09:00"), *CHAT[:3], assistant("regenerated")],
        [system("09:01"), *CHAT, assistant("c")],
    ]
    lines = (json.dumps({"warmline_conversation": "x", "messages": each}) for each in branches)
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    [calls] = calls_in(path)
    assert [call.messages for call in calls] == [branches[0][:2], *[branches[0][:4]] * 2, branches[2][:6]]


def test_a_reply_that_the_client_respelled_is_still_one_call(tmp_path):
    def reply(arguments, **more):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"role": "assistant", "tool_calls": [call | more]}

    result = {"role": "tool", "tool_call_id": "1", "content": "Done"}
    branches = [
        [system("09:00"), user("1"), reply('{"a": 1}', index=0)],
        [system("09:01"), user("1"), reply('{"a":1}'), result, assistant("b")],
    ]
    lines = (json.dumps({"warmline_conversation": "x", "messages": each}) for each in branches)
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    [calls] = calls_in(path)
    assert [call.messages for call in calls] == [branches[0][:2], branches[1][:4]]


def test_sharegpt_is_played_as_chat(tmp_path):
    said = [("gpt", "Welcome"), ("human", "1"), ("gpt", "a"), ("Human", "2"), ("gpt", "b")]
    items = [{"system": "rules", "conversations": [{"from": who, "value": text} for who, text in said]}]
    (path := tmp_path / "a.json").write_text(json.dumps([*items, {"conversations": []}]))
    [[first, second]] = calls_in(path)
    assert first.messages == [system("rules"), assistant("Welcome"), user("1")]
    assert second.messages == [*first.messages, *CHAT[1:3]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"messages": "\udce9"}', "line 4: .*not UTF-8"),
        ('{"messages": [', "line 4: .*truncated"),
        ('{"messages": [{"content": "x"}]}', "line 4: .*`role`"),
        ('{"messages": [{"role": "user", "content": 5}]}', r"line 4: .*messages\[0\].content"),
        ('{"conversations": [{"from": "robot", "value": ""}]}', "line 4: `from` is 'robot'"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, line, message):
    (path := tmp_path / "a.jsonl").write_text(f"{LINES}\n{line}\n", errors="surrogateescape")
    with pytest.raises(BenchError, match=message):
        read_file(path)


def test_a_mooncake_trace_keeps_its_lengths_and_its_shared_prefixes(tmp_path):
    ids = [[1, 2, 3, 4], [1, 2, 3, 4, 5, 6], [1, 7, 8, 9], list(range(100, 900))]
    lines = [
        {"timestamp": n, "input_length": 512 * len(each), "output_length": 50, "hash_ids": each}
        for n, each in enumerate(ids)
    ]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    [other], [first, second] = calls_in(path, sizes=replace(CPU_SIZES, trace_scale=0.25), context_tokens=8192)
    assert second.messages[:2] == first.messages
    other, first, second = (template.render(call.messages) for call in (other, first, second))
    assert [len(first), len(second), shared_tokens(other, first)] == pytest.approx([512, 768, 128], abs=30)


def test_a_weka_session_becomes_a_tool_loop(tmp_path):
    def entry(blocks, stop):
        return {"t": blocks, "in": 64 * blocks, "out": 100, "hash_ids": list(range(blocks)), "stop": stop}

    requests = [entry(16, "tool_use"), entry(32, "end_turn"), entry(40, "end_turn")]
    (path := tmp_path / "session.json").write_text(json.dumps({"system_tokens": 512, "requests": requests}))
    [calls] = calls_in(path)
    assert [message["role"] for message in calls[-1].messages] == [
        "system",
        "user",
        "assistant",
        "tool",
        "assistant",
        "user",
    ]
    assert [(call.ends_turn, call.output_tokens) for call in calls] == [(False, 4), (True, 4), (True, 4)]
