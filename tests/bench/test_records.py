"""Other projects' files as they publish them, and a gateway's own transcripts."""

import gzip
import json

import pytest
from msgspec import Raw

from bench.errors import BenchError
from bench.simulate.workload import read_workload
from bench.workloads.files import read_file
from tests.bench.benching import source
from tests.support import ledger as ledgers
from tests.support.messages import assistant, is_well_formed, system, user


def calls_in(path):
    [workload] = read_file(path)(source())
    return sorted((list(workload.calls(n)) for n in range(workload.size)), key=len)


def saved(path, value, spell=str.encode):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(spell(json.dumps(value, indent=2)))
    return path


def calling(name, arguments="{}", call_id="1"):
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def schema(name):
    return {"type": "function", "function": {"name": name, "description": f"The {name} tool."}}


TAU = [
    system("Policy"),
    user("Move my flight."),
    calling("rebook"),
    {"role": "tool", "tool_call_id": "1", "name": "rebook", "content": "Done"},
    assistant("It is moved."),
]
TAU_RESULTS = [
    {"task_id": 0, "reward": 1.0, "traj": [{"content": None, "function_call": None} | each for each in TAU]},
    {"task_id": 1, "reward": 0.0, "info": {"error": "timeout"}, "traj": []},
]


@pytest.fixture
def clone(tmp_path):
    for domain, names in {"airline": ["think", "rebook"], "retail": ["think", "refund"]}.items():
        (folder := tmp_path / "tau_bench" / "envs" / domain / "tools").mkdir(parents=True)
        (folder / "__init__.py").write_text("raise SystemExit")
        for name in names:
            code = f"class Tool:\n  @staticmethod\n  def get_info():\n    return {schema(name)}"
            (folder / f"{name}.py").write_text(code)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "spell"),
    [
        ("runs.json", str.encode),
        ("runs.json", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("runs.json.gz", lambda text: gzip.compress(text.encode())),
    ],
)
def test_tau_bench_gets_its_domains_tools_from_the_clone(clone, name, spell):
    path = saved(clone / "historical_trajectories" / name, TAU_RESULTS, spell)
    [[first, second]] = calls_in(path)
    assert (first.messages, second.messages, second.reply) == (TAU[:2], TAU[:4], TAU[4])
    assert first.tools == [schema("rebook"), schema("think")]
    assert [len(script) for script in read_workload(path, 8192, 16).scripts] == [2]


def test_tau_bench_is_not_played_without_its_tools(tmp_path):
    with pytest.raises(BenchError, match="inside a clone"):
        read_file(saved(tmp_path / "runs.json", TAU_RESULTS))


def test_a_tool_whose_schema_is_computed_is_refused(clone):
    (clone / "tau_bench/envs/airline/tools/odd.py").write_text("def get_info():\n  return exit(1)")
    with pytest.raises(BenchError, match=r"schema from .*odd\.py"):
        read_file(saved(clone / "runs.json", TAU_RESULTS))


def trajectory(*messages, version="1"):
    said = [system("Rules"), user("Fix it."), *messages]
    return {"info": {}, "messages": said, "trajectory_format": f"mini-swe-agent-{version}"}


def test_mini_swe_agents_folder_is_played_as_tool_loops(tmp_path):
    twice = assistant("```bash\nls\n```\n```bash\npwd\n```")
    once = assistant("THOUGHT: Look.\n\n```bash\ncat é.py\n```") | {"extra": {"response": {}}}
    result = {"role": "tool", "tool_call_id": "1", "content": "a.py"}
    left = {"role": "exit", "content": "diff"}
    saved(tmp_path / "preds.json", {"a": {}})
    saved(tmp_path / "logs/a/report.json", {"a": {}})
    saved(tmp_path / "trajs/a/a.traj.json", trajectory(twice, user("One, please."), once, user("x = 1")))
    saved(
        tmp_path / "trajs/b/b.traj.json",
        trajectory(calling("bash"), result | {"extra": {"returncode": 0}}, left, version="1.1"),
    )
    with_calls, in_text = calls_in(tmp_path)

    assert with_calls[-1].messages[2:] == [calling("bash"), result]
    assert in_text[-1].messages[2:] == [
        twice,
        user("One, please."),
        calling("bash", '{"command": "cat é.py"}', "call00004") | {"content": "THOUGHT: Look."},
        {"role": "tool", "tool_call_id": "call00004", "content": "x = 1"},
    ]
    assert is_well_formed(in_text[-1].messages) and in_text[0].tools[0]["function"]["name"] == "bash"


def test_a_run_on_the_responses_api_is_refused(tmp_path):
    path = saved(tmp_path / "a.traj.json", trajectory({"object": "response", "output": []}, version="1.1"))
    with pytest.raises(BenchError, match=r"a\.traj\.json: .*Responses API"):
        read_file(path)


def test_a_data_folder_gives_every_tenants_transcripts(tmp_path):
    chats = {"a": [user("1")], "b": [user("1"), assistant("x"), user("2")]}
    with ledgers.run(ledgers.new_ledger(tmp_path, transcripts=True)) as ledger:
        with pytest.raises(BenchError, match="only while `transcripts` is on"):
            read_file(tmp_path)
        for tenant, messages in chats.items():
            entry = ledgers.call(tenant=tenant, conversation=f"of-{tenant}")
            ledger.record(entry)
            ledger.transcribe(entry, [], {}, [Raw(json.dumps(each)) for each in messages], [])
        assert ledger.flush()
        assert [calls[-1].messages for calls in calls_in(tmp_path)] == list(chats.values())


def test_a_folder_with_nothing_to_read_says_so(tmp_path):
    with pytest.raises(BenchError, match="holds no JSON file"):
        read_file(tmp_path)
    (tmp_path / "uses-postgresql").touch()
    with pytest.raises(BenchError, match="warmline explain --transcript"):
        read_file(tmp_path)
