import gzip
import json
import re

import pytest

from bench.errors import BenchError
from bench.simulate.workload import draw, floor_tokens, read_workload, within


def read(path, records, context_tokens=100_000):
    path.write_text("\n".join(map(json.dumps, records)))
    return read_workload(path, context_tokens, 16)


def mooncake(at_s, *ids):
    return {"timestamp": at_s * 1000, "input_length": 512 * len(ids) - 9, "output_length": 7, "hash_ids": ids}


MOONCAKE = [mooncake(0, 0, 1, 2, 3), mooncake(5, 0, 4, 5), mooncake(30, 0, 1, 2, 6, 7)]


def weka(packed):
    def entry(t, blocks, stop, **more):
        ids = {"hash_runs": [[1, blocks]]} if packed else {"hash_ids": list(range(1, blocks + 1))}
        return {"t": t, "in": blocks * 64 + 5, "out": 9, "stop": stop, **ids, **more}

    child = {"t": 0, "in": 2048, "out": 5, "stop": "end_turn", "hash_ids": list(range(900, 932))}
    requests = [
        entry(0, 40, "tool_use", api_time=3),
        entry(10, 50, "", output_types=["tool_use"]),
        {"t": 12, "type": "subagent", "tool_tokens": 1024, "requests": [child]},
        entry(60, 64, "end_turn", think_time=4),
    ]
    return {"block_size": 64, "tool_tokens": 500, "system_tokens": 100, "requests": requests}


def test_mooncake_calls_are_grouped_by_what_they_share_beyond_a_head(tmp_path):
    (first, second), (other,) = read(tmp_path / "trace.jsonl", MOONCAKE).scripts
    assert (second.parent, second.warm_tokens, second.pause_s) == (0, 1536, 30)
    assert (other.parent, other.head_tokens, other.blocks[0]) == (None, 512, first.blocks[0])


def test_weka_reads_the_same_packed_or_not_and_as_a_folder(tmp_path):
    (script,) = read(tmp_path / "runs.jsonl", [weka(packed=True)]).scripts
    assert [(c.parent, c.warm_tokens, c.pause_s, c.calls_tool, c.head_tokens) for c in script] == [
        (None, 0, 0, True, 512),
        (0, 2560, 7, True, 512),
        (None, 0, 0, False, 1024),
        (1, 3072, 4, False, 512),
    ]
    (tmp_path / "runs.jsonl").unlink()
    for name in "ab":
        (tmp_path / f"{name}.json").write_text(json.dumps(weka(packed=False), indent=2))
    one, other = read_workload(tmp_path, 100_000, 16).scripts
    assert one == script
    assert not set(one[0].blocks) & set(other[0].blocks)


def test_a_file_with_a_bom_crlf_and_blank_lines_reads_like_a_clean_one(tmp_path):
    text = "\r\n\r\n".join(map(json.dumps, MOONCAKE)) + "\r\n"
    (tmp_path / "saved.jsonl.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    assert read_workload(tmp_path / "saved.jsonl.gz", 100_000, 16) == read(tmp_path / "clean.jsonl", MOONCAKE)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("array.json", json.dumps(MOONCAKE, indent=2)),
        ("array.jsonl", "\n" + json.dumps(MOONCAKE)),
        ("lines.json", "\n".join(map(json.dumps, MOONCAKE))),
        ("LOUD.JSONL.GZ", "\n".join(map(json.dumps, MOONCAKE))),
        ("cut-emoji.jsonl", "\n".join(json.dumps(each | {"note": "\ud83d"}) for each in MOONCAKE)),
    ],
)
def test_the_layout_is_told_from_the_content(tmp_path, name, text):
    (folder := tmp_path / "folder").mkdir()
    (folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith("GZ") else text.encode())
    clean = read(tmp_path / "clean.jsonl", MOONCAKE)
    assert read_workload(folder / name, 100_000, 16) == read_workload(folder, 100_000, 16) == clean


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.jsonl", json.dumps(MOONCAKE[0]) + "\n\n{", "line 3"),
        ("a.jsonl", json.dumps(MOONCAKE[0] | {"output_length": -1}), "line 1: Expected `int` >= 0"),
        ("a.jsonl", '{"requests": [{"t": 4}]}', "line 1: the request at t=4"),
        ("a.jsonl", '{"messages": [{"role": "robot"}]}', "line 1: Invalid enum value 'robot'"),
        ("a.jsonl", '{"messages": [], "tools": 3}', "line 1"),
        ("a.jsonl", '{"prompt": "hi"}', "expected `messages`"),
        ("a.jsonl", "[1]", "item 1: Expected `object`"),
        ("a.jsonl", '{"input_length": 5\n{}', "line 1"),
        ("a.jsonl", "\n", "is empty"),
        ("a.jsonl.gz", "not gzip", "cannot read"),
    ],
)
def test_bad_input_is_named(tmp_path, name, content, complaint):
    (tmp_path / name).write_text(content)
    with pytest.raises(BenchError, match=re.escape(complaint)):
        read_workload(tmp_path / name, 100_000, 16)


def test_a_conversation_goes_through_the_gateways_window(tmp_path):
    messages = [{"role": "system", "content": "Be brief. " * 30}]
    for turn in range(40):
        messages += [{"role": role, "content": f"{role} {turn} " * 30} for role in ("user", "assistant")]
    (script,) = read(tmp_path / "chats.jsonl", [{"messages": messages}], context_tokens=4096).scripts
    assert [call.parent for call in script] == [None, *range(39)]
    assert max(call.prompt_tokens for call in script) < 4096
    cuts = [call for call in script[2:] if call.warm_tokens < call.prompt_tokens / 3]
    assert 1 <= len(cuts) <= 6


def test_copies_of_a_conversation_share_only_its_head(tmp_path):
    scripts = within(read(tmp_path / "runs.jsonl", [weka(packed=True)]).scripts, 3000)
    assert [floor_tokens(draw(scripts, copies, 0, 0), 512) for copies in (1, 2)] == [2565, 2 * 2565 - 512]
