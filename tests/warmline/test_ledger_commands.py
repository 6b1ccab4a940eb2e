"""`usage`, `explain` and `forget`, on a folder and through the admin routes on a real socket."""

import csv
import json
import threading
import time
from unittest.mock import ANY

import httpx
import pytest
import uvicorn
from fastapi import FastAPI, Response
from msgspec import Raw
from typer.testing import CliRunner

from gateway.http.admin import add_admin_routes
from gateway.ledger.reports.table import utc_time
from gateway.misses.causes import CAUSES
from gateway.store.ledger_tables import DAY_S, days
from tests.fakes.background import free_port, wait_until
from tests.support.ledger import call, new_ledger, run, store_all
from tests.support.postgres import PASSWORD
from warmline.cli import app

ODD = '=1+1,"[bold]\x1b[2J\x9b\u202e\n表'
MESSAGE = {"role": "user", "content": "Hello"}


def warmline(*words, code=0, **environment):
    result = CliRunner().invoke(app, [*map(str, words)], env=environment, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.stdout if code == 0 else result.stderr


def filled(ledger):
    turn = {"conversation": "c1", "name": "chat/1?", "turn": 1, "head": "h", "head_tokens": 600}
    first = call(**turn, round=1, input_tokens=1000, distinct_tokens=1000, output_tokens=5, cause="cold")
    ledger.transcribe(first, [], {}, [Raw(json.dumps(MESSAGE))], [])
    miss = {
        "cause": "system_changed",
        "place": "messages[0]",
        "character": 12,
        "lost_tokens": 990,
        "lost_s": 0.5,
    }
    second = call(**turn, **miss, round=2, input_tokens=1400, cached_tokens=10, distinct_tokens=400)
    second.policy, second.capped_tokens, second.cut_tokens = "agent", 2000, 500
    names = dict.fromkeys(
        ("tenant", "model", "name", "conversation", "head", "place", "guard", "outcome", "policy"), ODD
    )
    odd = call(**names, turn=1, head_tokens=5, cause="cut", would_save_tokens=-30, estimated=True)
    odd.would_remove_tokens, odd.cut_tokens = 900, 7
    store_all(ledger, [first, second, odd, call(kind="summary", input_tokens=590)])
    return ledger


@pytest.fixture
def folder(tmp_path):
    with run(new_ledger(tmp_path, transcripts=True)) as ledger:
        filled(ledger)
    return tmp_path


@pytest.fixture
def served(tmp_path, database_url):
    with run(new_ledger(tmp_path, database_url, transcripts=True)) as ledger:
        api, port = FastAPI(), free_port()
        add_admin_routes(api, filled(ledger))

        @api.middleware("http")
        async def gate(request, proceed):
            allowed = request.headers.get("authorization") == "Bearer admin"
            return await proceed(request) if allowed else Response(status_code=401)

        server = uvicorn.Server(uvicorn.Config(api, host="127.0.0.1", port=port, log_config=None))
        thread = threading.Thread(target=server.run, daemon=True)
        thread.start()
        wait_until(lambda: server.started)
        yield ledger, f"http://127.0.0.1:{port}"
        server.should_exit = True
        thread.join()


def test_usage_states_its_findings(folder):
    total = json.loads(warmline("usage", "--data-dir", folder, "--json"))["total"]
    assert (
        total.items() >= {"calls": 4, "input_tokens": 3000, "cached_tokens": 10, "output_tokens": 5}.items()
    )
    text = warmline("usage", "--data-dir", folder)
    for finding in (
        "3,000, of which 1,400 were distinct",
        "median 1, 95th percentile 2, over 2 turns",
        "Written summaries: 1 call, 590 input",
        "not counted by an engine: 1 call, 10 input",
        "0.00 s saved by the cache",
        "Text removed from prompts: 2,507 tokens, 2,000 by caps and 507 by cuts",
        "Under agent: 2,500 tokens, from 1 call.",
        "the cache would have saved 30 fewer tokens",
        "would have removed 900 tokens",
        "40.0%",
    ):
        assert finding in text
    assert "no calls that match" in warmline("usage", "--data-dir", folder, "--until", "2d")


def test_usage_by_cause_leads_to_a_conversation_and_says_when_it_last_missed(tmp_path):
    miss = {"cause": "system_changed", "place": "messages[0]", "lost_tokens": 500}
    noon_s = time.time() // DAY_S * DAY_S - DAY_S / 2
    with run(new_ledger(tmp_path)) as ledger:
        earlier = [
            call(conversation="c1", at_s=noon_s - DAY_S, **miss),
            call(conversation="c2", at_s=noon_s, **miss),
        ]
        store_all(ledger, [*earlier, call(conversation="c2", at_s=noon_s + 60)])
    text = warmline("usage", "--data-dir", tmp_path, "--by", "cause")
    assert f"system_changed at messages[0]: 1,000 tokens lost in 2 calls, last at {utc_time(noon_s)}" in text
    assert "a lost 1,000. See: warmline explain c2" in text
    assert CAUSES["system_changed"].remedy in text


def test_each_tenant_has_its_cost_per_turn(tmp_path):
    turns = [("a", 1, 3.0), ("a", 2, 5.0), ("b", 1, 36.0)]
    with run(new_ledger(tmp_path)) as ledger:
        store_all(
            ledger,
            [
                call(tenant=t, conversation=t, turn=n, round=1, gpu_s=s, gpu_prefill_s=0.0, gpu_decode_s=s)
                for t, n, s in turns
            ],
        )
    asked = ["usage", "--data-dir", tmp_path, "--json"]
    for price, costs in (([], [None, None]), (["--gpu-hour-price", 1800], [2, 18])):
        assert [row["cost_per_turn"] for row in json.loads(warmline(*asked, *price))["groups"]] == costs


def test_a_key_for_a_tenant_that_the_settings_do_not_name_says_so(tmp_path):
    (config := tmp_path / "settings.yaml").write_text("tenants: {support: {policy: chat}}")
    made = CliRunner().invoke(
        app, ["keys", "create", "suport", f"--data-dir={tmp_path}", f"--config={config}"]
    )
    assert "so it gets `tenant_defaults`; did you mean support?" in made.stderr


@pytest.mark.parametrize("words", [["budgets"], ["replicas", "list"]])
def test_without_a_url_the_gateway_is_sought_where_its_settings_put_it(tmp_path, words):
    (config := tmp_path / "settings.yaml").write_text(f"port: {(port := free_port())}")
    assert f"cannot ask the gateway at http://127.0.0.1:{port}" in warmline(
        *words, "--config", config, code=1
    )


def test_text_that_a_release_removed_is_shown_though_its_calls_were_not_counted(tmp_path):
    with run(new_ledger(tmp_path)) as ledger:
        store_all(ledger, [call(cut_tokens=40, policy="chat"), call(tenant="b")])
        with ledger.database.begin() as connection:
            connection.execute(days.delete().where(days.c.facet == "shortened"))
        store_all(ledger, [call(cut_tokens=2, policy="chat")])
    text = warmline("usage", "--data-dir", tmp_path)
    assert "Under chat: 2 tokens, from 1 call." in text and "did not count the calls: 40 tokens." in text
    assert "Text removed from prompts: none." in warmline("usage", "--data-dir", tmp_path, "--tenant", "b")


def test_explain_gives_each_miss_its_cause_party_place_and_remedy(folder):
    text = warmline("explain", "chat/1?", "--data-dir", folder)
    assert "Miss (client): system_changed at messages[0], character 12. Lost 990 tokens, 0.50 s." in text
    assert CAUSES["system_changed"].remedy in text
    assert text.count("Miss (") == 1
    assert "Text removed from prompts: 2,500 tokens, from 1 call." in text and "2,500 removed" in text
    line = warmline("explain", "c1", "--transcript", "--data-dir", folder)
    assert json.loads(line) == {"tools": [], "warmline_conversation": ANY, "messages": [MESSAGE]}


def test_without_a_conversation_explain_prints_every_transcript_or_a_tenants(folder):
    words = ["explain", "--data-dir", folder]
    assert warmline(*words, "--transcript") == warmline(*words, "c1", "--transcript")
    assert "no transcripts of tenant 'b'" in warmline(*words, "--transcript", "--tenant", "b", code=1)
    assert "id or name" in warmline(*words, code=2)


@pytest.mark.parametrize(
    "words",
    [["usage"], ["usage", "--csv"], ["usage", "--json"], ["explain", ODD], ["explain", ODD, "--json"]],
)
def test_names_cannot_drive_the_terminal(folder, words):
    text = warmline(*words, "--data-dir", folder)
    assert "[bold]" in text
    assert text.replace("\n", "").isprintable()
    assert "\n表" not in text


def test_csv_has_a_row_for_each_group_and_no_formula(folder):
    rows = list(csv.DictReader(warmline("usage", "--data-dir", folder, "--csv").splitlines()))
    assert [(row["tenant"][:5], row["calls"], row["would_save_tokens"]) for row in rows] == [
        ("a", "3", "0"),
        ("'=1+1", "1", "-30"),
    ]


def test_a_gateway_answers_as_its_database_does(served, tmp_path, database_url):
    ledger, url = served
    (tmp_path / "config.yaml").write_text(
        json.dumps(
            {
                "data_dir": str(tmp_path),
            }
            | ({"database_url": database_url} if database_url else {})
        )
    )
    ledger.record(call())
    for words in (
        ["usage", "--json", "--by", "cause"],
        ["usage", "--tenant", ODD, "--since", "1d"],
        ["explain", "chat/1?", "--json"],
        ["explain", "c1", "--transcript"],
        ["explain", "--transcript", "--tenant", "a"],
    ):
        remote = warmline(*words, "--url", f"{url}/v1/", WARMLINE_ADMIN_KEY="admin\n")
        assert remote == warmline(*words, "--config", tmp_path / "config.yaml", WARMLINE_ADMIN_KEY="admin")
    assert "wants an admin key" in warmline("usage", "--url", url, "--key", "wrong", code=1)
    assert "no conversation" in warmline("explain", "absent", "--url", url, "--key", "admin", code=1)
    assert "must be a day" in warmline("usage", "--since", "x", "--url", url, "--key", "admin", code=1)
    assert "not as a Warmline" in warmline("usage", "--url", f"{url}/other", "--key", "admin", code=1)


def test_the_consoles_routes_answer_and_an_outage_is_a_503(served, request, database_url):
    with httpx.Client(base_url=served[1], headers={"authorization": "Bearer admin"}, trust_env=False) as http:
        assert sum(point["calls"] for point in http.get("/admin/series?step=hour").json()["points"]) == 4
        [example] = http.get("/admin/misses").json()["misses"][0]["examples"]
        assert (example["tenant"], example["conversation"]) == ("a", "c1")
        assert len(http.get("/admin/conversations?order=heaviest&limit=1").json()["conversations"]) == 1
        assert http.get("/admin/replica-usage").json()["replicas"] == []
        assert [http.get(f"/admin/explain{query}").status_code for query in ("", "?conversation=%00")] == [
            400,
            404,
        ]
        if database_url:
            request.getfixturevalue("postgres").stop()
            refusal = http.get("/admin/usage")
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (503, "store_unavailable")
            assert PASSWORD not in refusal.text


def test_forget_deletes_one_tenant(folder):
    assert "Deleted 3 from ledger_calls." in warmline("forget", "--tenant", "a", "--data-dir", folder)
    assert "Nothing was stored" in warmline("forget", "--tenant", "a", "--data-dir", folder)
    assert json.loads(warmline("usage", "--json", WARMLINE_DATA_DIR=str(folder)))["total"]["calls"] == 1


@pytest.mark.parametrize("words", [["usage"], ["explain", "c1"], ["forget", "--tenant", "a"]])
def test_a_wrong_folder_is_named_and_not_created(tmp_path, words):
    assert f"{tmp_path}/typo holds no warmline.db" in warmline(
        *words, "--data-dir", tmp_path / "typo", code=1
    )
    assert list(tmp_path.iterdir()) == []


def test_bad_options_are_refused(folder):
    assert "it is blank" in warmline("usage", "--data-dir", "", code=2)
    assert "not both" in warmline("usage", "--json", "--csv", "--data-dir", folder, code=2)
    assert "must be a day" in warmline("usage", "--since", "soon", "--data-dir", folder, code=2)
    assert "cannot ask the gateway" in warmline("usage", "--url", "no-scheme", code=1)
