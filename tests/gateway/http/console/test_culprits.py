"""The console must lead an operator to the tenant and the call that cost most."""

import time
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from gateway.store.ledger_tables import DAY_S
from tests.fakes.engine import FakeEngine
from tests.support.gateway import RunningGateway
from tests.support.ledger import call, store_all
from tests.support.messages import prose, user

PHONE = {"width": 360, "height": 640}
MODELS = [f"a-research-lab/Large-Language-Model-{size}-Instruct-FP8-dynamic" for size in ("8B", "70B")]
EDIT = {"cause": "system_changed", "place": "messages[0]", "lost_tokens": 5}

expect.set_options(timeout=60_000)


def gpu(prefill_s, decode_s):
    gpu_s = prefill_s + decode_s
    return {"gpu_s": gpu_s, "gpu_prefill_s": prefill_s, "gpu_decode_s": decode_s, "cost": gpu_s / 10}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    """`big` lost most, but days ago and over several days. On each single day another tenant lost more.

    Rows without GPU seconds are as an earlier release wrote them.
    """
    now_s = time.time()
    entries = [
        *(call(tenant=f"small{n}", conversation=f"s{n}", lost_s=n, model=MODELS[0], **EDIT) for n in (1, 2)),
        call(tenant="spike", conversation="spike", lost_s=40.0, input_tokens=9000, model=MODELS[1], **EDIT),
        call(tenant="big", conversation="worst", at_s=now_s - 3 * DAY_S, cause="evicted", lost_s=0.5),
        *(
            call(tenant="big", conversation=name, at_s=now_s - ago * DAY_S + 1, lost_s=lost_s, **EDIT)
            for name, ago, lost_s in [("later", 2, 28.0), ("worst", 3, 30.0), ("earlier", 4, 29.0)]
        ),
        *(call(tenant="big", conversation="worst", at_s=now_s - 3 * DAY_S + n) for n in range(2, 30)),
        call(tenant="reader", conversation="r", turn=1, model="paid", **gpu(9.0, 1.0)),
        call(tenant="reader", conversation="r", turn=2, model="paid", outcome="retried", **gpu(2.0, 0.0)),
        call(tenant="reader", conversation="r", turn=2, model="paid", outcome="400", **gpu(0.0, 0.0)),
        call(tenant="writer", conversation="w", turn=1, model="paid", outcome="stopped", **gpu(4.0, 44.0)),
        *(call(tenant="shut-out", model="paid", outcome="model_not_allowed", **gpu(0.0, 0.0)),) * 3,
        call(tenant="small1", conversation="s1", **gpu(0.25, 0.25)),
    ]
    with FakeEngine() as engine, RunningGateway([engine.url], tmp_path_factory.mktemp("data")) as gateway:
        store_all(gateway.wait_for_replicas().app.ledger, entries)
        yield gateway


def column(console, panel, title):
    return [row[title] for row in console.drawn().rows(panel)]


def test_a_miss_names_the_tenants_that_lost_most_and_their_table_sorts(call_node, gateway):
    console = call_node(gateway).open()
    page = console.page
    assert page.locator("#misses .culprits").nth(1).locator("div").all_text_contents() == [
        "big 87.0 s · example",
        "spike 40.0 s · example",
        "small2 2.00 s · example",
        "and 1 more",
    ]
    orders = {
        "Failed": ["shut-out", "reader"],
        "GPU seconds": ["writer", "reader", "small1", "shut-out", "spike"],
        "Lost": ["big", "spike", "small2", "small1"],
    }
    for title, tenants in orders.items():
        page.locator("#tenants").get_by_role("link", name=title, exact=True).click()
        assert column(console, "#tenants", "Tenant")[: len(tenants)] == tenants
        assert console.text("#tenants [aria-sort]") == title
    assert page.url.endswith("?sort=lost")

    page.get_by_role("link", name="example").first.click()
    assert console.drawn().text("h1") == "worst"
    assert "Call 2" in console.text("#chosen") and "System changed" in console.text("#chosen")


def test_failed_calls_and_gpu_seconds_are_shown_and_what_is_unknown_is_never_0(call_node, gateway):
    console = call_node(gateway).open()
    assert console.tiles()["Failed calls"] == "4"
    assert [list(row.values()) for row in console.rows("#failures")] == [
        ["Model not allowed", "3", "shut-out 3 · 100.0% of its calls"],
        ["Status 400", "1", "reader 1 · 33.3% of its calls"],
    ]
    titles = ("GPU seconds", "GPU seconds per turn", "Cost", "Failed")
    tenants = {row["Tenant"]: [row[title] for title in titles] for row in console.rows("#tenants")}
    assert tenants["reader"] == ["12.0 s", "6.00 s", "1.20", "1"]
    assert tenants["big"] == ["unknown", "–", "unknown", "0"]
    assert tenants["small1"][0] == "≥\xa00.500 s"
    assert "unknown for 35 of 43 calls" in console.text("#gpu")
    assert column(console, "#gpu", "Time") == ["Prefill", "Decode", "All calls", "Idle"]

    console.page.get_by_label("Model", exact=True).select_option(label="paid")
    assert console.drawn().tiles()["GPU seconds per turn"] == "20.0 s"
    assert console.text("#gpu-seconds .legend") == "Decode 45.0 s Prefill 15.0 s"
    assert column(console, "#conversations", "GPU seconds") == ["48.0 s", "12.0 s"]
    console.page.locator("#tenants").get_by_role("link", name="reader").click()
    assert [list(row.values()) for row in console.drawn().rows("#gpu")] == [
        ["Prefill", "11.0 s", "91.7%", ""],
        ["Decode", "1.00 s", "8.3%", ""],
        ["All calls", "12.0 s", "100.0%", "1.20"],
    ]
    console.page.locator("#conversations td a").click()
    assert console.drawn().tiles().items() >= {"GPU seconds per turn": "6.00 s", "Failed calls": "1"}.items()
    assert "10.0 s, of which 9.00 s prefill and 1.00 s decode. Cost: 1.00." in console.text("#chosen")
    assert column(console, "#calls", "GPU prefill") == ["9.00 s", "2.00 s", "0.00 s"]

    console.open("?tenant=big")
    assert console.text("#gpu-seconds .legend") == "Decode unknown Prefill unknown"
    console.page.locator("#conversations td a").first.click()
    assert {*column(console, "#gpu", "GPU seconds"), *column(console, "#calls", "GPU decode")} == {"unknown"}


def test_typed_days_apply_only_when_submitted_and_in_order(call_node, gateway):
    today = datetime.now(UTC).date()
    console = call_node(gateway, locale="en-US")
    page = console.page
    page.clock.install()
    console.open(f"?since=2001-01-01&until={today}")
    before = page.url, console.tiles()
    page.get_by_label("Last day").press_sequentially("01022000")
    page.clock.fast_forward(16_000)
    page.keyboard.press("Enter")
    assert "before the first" in page.get_by_label("Last day").evaluate("input => input.validationMessage")
    assert (page.url, console.drawn().tiles()) == before
    page.get_by_label("First day").press_sequentially("01011999")
    assert page.url == before[0]
    page.keyboard.press("Enter")
    assert page.url.endswith("?since=1999-01-01&until=2000-01-02")


def test_on_a_phone_names_are_whole_and_a_chosen_call_is_on_screen(call_node, gateway):
    console = call_node(gateway, viewport=PHONE).open("?" + urlencode({"model": MODELS[1]}))
    page = console.page
    assert console.text(".facts") == f"Model {MODELS[1]}"
    is_cut = "n => n.scrollWidth > n.clientWidth || n.getBoundingClientRect().width > innerWidth"
    assert page.locator(".name").evaluate_all(f"names => names.filter({is_cut}).length") == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

    console.open("?conversation=worst&call=3")
    for choose, number in [
        (lambda: None, 3),
        (page.locator("#calls a").last.click, 30),
        (page.locator("#misses a").first.click, 2),
        (page.get_by_text("Previous miss").click, 1),
    ]:
        choose()
        expect(page.locator("#chosen b").first).to_have_text(f"Call {number}")
        expect(page.locator("#chosen")).to_be_in_viewport(ratio=0.99)

    page.set_viewport_size({"width": 1360, "height": 900})
    models = console.open().page.get_by_label("Model", exact=True)
    expect(models.locator("option")).to_have_count(5)
    text_px = """(list, text) => Object.assign(document.createElement("canvas").getContext("2d"),
        { font: getComputedStyle(list).font || "13px system-ui" }).measureText(text).width"""
    assert models.bounding_box()["width"] > models.evaluate(text_px, MODELS[1])


def test_a_hung_gateway_is_not_live_within_seconds_on_either_page(call_node, gateway):
    console = call_node(gateway)
    page = console.page
    page.clock.install(time=0)
    for address in ("", "?conversation=worst"):
        console.requests.clear()
        console.open(address)
        assert f"{gateway.url}/admin/fleet" in console.requests
        page.route("**/admin/**", lambda _: None)
        # The page's clock stands still but for these seconds, so no timeout of its own can pass the test.
        page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 3600)
        page.clock.run_for(6000)
        expect(page.locator("#live")).to_contain_text("Not live")
        assert "Figures date from" in console.text("#trouble")
        page.clock.resume()
        page.unroute_all()
        expect(page.locator("#live .state")).to_have_text("●Live")


def test_a_restarted_replica_shows_none_of_its_old_conversations(call_node, start):
    gateway, engine = start()
    gateway.chat([user(prose(2000))]).raise_for_status()
    console = call_node(gateway).open()
    conversations, tokens = (
        console.page.locator(f"#fleet [data-title='{title}']")
        for title in ("Conversations", "Resident tokens")
    )
    expect(conversations).to_have_text("1")
    gateway.restart(engine)
    assert "Up" in console.open().text("#fleet .state")
    assert (conversations.inner_text(), tokens.inner_text()) == ("0", "0")
