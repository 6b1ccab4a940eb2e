"""The console in Chromium, against a real gateway."""

import time
from base64 import b64encode
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from gateway.misses.causes import CAUSES
from gateway.store.ledger_tables import DAY_S
from tests.fakes.background import wait_until
from tests.fakes.blocks import BlockCache
from tests.support.ledger import call, random_entries, store_all
from tests.support.messages import assistant, prose, system, user

KEYS = {name: f"{name}-0123456789abcdef" for name in ("a", "b", "ops")}
KEYED = {"keys": f"a:{KEYS['a']},b:{KEYS['b']},ops:{KEYS['ops']}:admin"}

expect.set_options(timeout=60_000)


def total(entries, name):
    return sum(getattr(entry, name) for entry in entries)


def hit_rate(entries):
    return f"{total(entries, 'cached_tokens') / total(entries, 'input_tokens'):.1%}"


def seconds(value):
    return pytest.approx(value, rel=0.005, abs=0.01)


def number(text):
    return float(text.removeprefix("<").removesuffix(" s").replace(",", ""))


def grouped(entries, key):
    return {value: [e for e in entries if key(e) == value] for value in map(key, entries)}


def assert_to_scale(bars, values):
    scale = max(sum(bar.values()) for bar in bars) / max(sum(bar.values()) for bar in values)
    for bar, parts in zip(bars, values, strict=True):
        assert bar == pytest.approx({kind: n * scale for kind, n in parts.items() if n}, abs=0.05)


def let_refresh(console):
    """For a page whose clock is installed."""
    console.page.clock.fast_forward(16_000)


@pytest.fixture
def filled(start):
    """A gateway whose ledger has five days of every kind of row."""
    gateway, _ = start()
    store_all(gateway.app.ledger, entries := list(random_entries(400)))
    return gateway, entries


def test_the_tiers_panel_appears_once_tokens_were_reloaded(call_node, start):
    gateway, _ = start(kv_tokens=4000, ram_tokens=50_000, disk=BlockCache(16))
    gateway.row_of(gateway.chat([user("hi")]))
    wait_until(lambda: gateway.loads()["replicas"][0]["tiers"]["disk"])
    console = call_node(gateway).open()
    assert console.rows("#fleet")[0]["KV tokens"] == "GPU\xa04K, RAM\xa050K, disk"
    expect(console.page.locator("#tiers")).to_have_count(0)
    store_all(
        gateway.app.ledger, [call(input_tokens=2000, cached_tokens=1000, ram_tokens=300, disk_tokens=100)]
    )
    expect(console.open().page.locator("#tiers .value")).to_contain_text(["60.0%", "30.0%", "10.0%"])


def test_removed_text_is_shown_once_there_is_any_and_adds_to_no_saving(call_node, start):
    gateway, _ = start()
    store_all(gateway.app.ledger, [call(conversation="c", cached_tokens=5, saved_s=1.0)])
    console = call_node(gateway).open()
    expect(console.page.locator("#removed")).to_have_count(0)
    store_all(
        gateway.app.ledger, [call(conversation="c", policy="agent", capped_tokens=2000, cut_tokens=500)]
    )
    row = {"Policy": "agent", "Calls shortened": "1", "Tokens removed": "2,500", "By caps": "2,000"}
    assert console.open().rows("#tenants")[0]["Removed"] == "2.5K"
    for address in ("", "?conversation=c"):
        assert console.open(address).rows("#removed") == [row | {"By cuts": "500"}]
        assert (console.tiles()["Prefill time saved"], console.tiles()["Hit rate"]) == ("1.00 s", "25.0%")
    assert [row["Notes"] for row in console.rows("#calls")] == ["", "2,500 tokens removed"]


def test_real_calls_are_shown_as_their_engines_counted_them_and_a_miss_leads_to_its_call(call_node, start):
    gateway, *engines = start(2, KEYED, reply="Yes.")
    first, history = prose(1500), []
    for turn, instructions in enumerate([first, first, first[:700] + prose(800, 9).upper()]):
        history.append(user(prose(400, turn + 1)))
        headers = {"x-api-key": KEYS["a"], "x-session-id": "ticket-7"}
        reply = gateway.chat([system(instructions), *history], headers).raise_for_status()
        history.append(assistant("Yes."))
    gateway.chat([user(prose(900))], {"x-api-key": KEYS["b"]}).raise_for_status()
    wait_until(lambda: gateway.http.get("/admin/usage", auth=("", KEYS["ops"])).json()["total"]["calls"] == 4)
    miss = dict(field.split("=") for field in reply.headers["x-warmline-miss"].split(", "))
    console = call_node(gateway, KEYS["ops"]).open()

    for row, engine in zip(console.rows("#fleet"), engines, strict=True):
        calls = engine.received
        assert (row["Replica"], row["State"], row["Calls, 1 h"]) == (engine.url, "●Up", str(len(calls)))
        assert number(row["Resident tokens"]) == pytest.approx(calls[-1].prompt_tokens, rel=0.02)
        assert row["Hit rate, 1 h"] == f"{total(calls, 'cached_tokens') / total(calls, 'prompt_tokens'):.1%}"
    [row] = console.rows("#misses")
    assert (row["Cause and place"], row["Party"]) == ("System changed at messages[0]", "client")
    remedy = CAUSES["system_changed"].remedy.replace("`", "")
    assert (row["Tokens"], row["Remedy"]) == (miss["tokens_lost"], remedy)

    console.page.get_by_role("link", name="example").click()
    assert console.drawn().text("h1") == "ticket-7"
    calls = max((engine.received for engine in engines), key=len)
    lost = [0, 0, int(miss["tokens_lost"])]
    parts = [
        {"cached": c.cached_tokens, "lost": again, "prefilled": c.prompt_tokens - c.cached_tokens - again}
        for c, again in zip(calls, lost, strict=True)
    ]
    assert_to_scale(console.bars("#bars"), parts)
    assert [number(row["Cached"]) for row in console.rows("#calls")] == [c.cached_tokens for c in calls]
    for place in ("#chosen", "#calls .below"):
        assert "System changed at messages[0], character 700" in console.text(place)
        assert remedy in console.text(place)


def test_every_panel_has_the_sums_of_the_ledgers_rows(call_node, filled):
    gateway, entries = filled
    console = call_node(gateway).open("?since=29d")
    tiles = console.tiles()
    assert (tiles["Calls"], tiles["Hit rate"]) == ("400", hit_rate(entries))
    for label, name in {
        "Prefill time saved": "saved_s",
        "Prefill spent": "prefill_s",
        "Lost to misses": "lost_s",
    }.items():
        assert number(tiles[label]) == seconds(total(entries, name))

    by_day = grouped(entries, lambda e: e.at_s // DAY_S)
    days = [by_day.get(max(by_day) - ago, []) for ago in reversed(range(24))]
    cached, read = ([total(day, name) for day in days] for name in ("cached_tokens", "input_tokens"))
    # No call may have fallen on today.
    today = time.time() // DAY_S - max(by_day)
    tokens = [{"cached": c, "prefilled": r - c} for c, r in zip(cached, read, strict=True)]
    assert_to_scale(console.bars("#tokens"), tokens[int(today) :] + [{}] * int(today))
    assert f"Cached {sum(cached):,} Prefilled {sum(read) - sum(cached):,}" == console.text("#tokens .legend")
    saved, _, lost = map(number, console.page.locator("#seconds .legend b").all_text_contents())
    assert (saved, lost) == (seconds(total(entries, "saved_s")), seconds(total(entries, "lost_s")))
    console.page.locator("#tokens [role=slider]").press("ArrowLeft")
    if not today:
        expect(console.page.locator("#tokens .legend b").first).to_have_text(f"{cached[-1]:,}")

    kinds = grouped([e for e in entries if e.lost_tokens], lambda e: (e.cause, e.place))
    ranked = sorted(kinds.items(), key=lambda kind: -total(kind[1], "lost_s"))[:10]
    for row, ((cause, place), group) in zip(console.rows("#misses"), ranked, strict=True):
        assert row["Cause and place"].lower() == cause.replace("_", " ") + (f" at {place}" if place else "")
        assert (row["Party"], row["Remedy"]) == (CAUSES[cause].party, CAUSES[cause].remedy.replace("`", ""))
        assert number(row["Prefill lost"]) == seconds(total(group, "lost_s"))
        assert (number(row["Tokens"]), number(row["Calls"])) == (total(group, "lost_tokens"), len(group))

    tenants = grouped(entries, lambda e: e.tenant or "(none)")
    assert {row["Tenant"]: (number(row["Calls"]), row["Hit rate"]) for row in console.rows("#tenants")} == {
        tenant: (len(group), hit_rate(group)) for tenant, group in tenants.items()
    }

    shortened = grouped([e for e in entries if e.capped_tokens or e.cut_tokens], lambda e: e.policy)
    assert {row.pop("Policy"): list(map(number, row.values())) for row in console.rows("#removed")} == {
        policy: [
            len(group),
            sum(parts := [total(group, "capped_tokens"), total(group, "cut_tokens")]),
            *parts,
        ]
        for policy, group in shortened.items()
    }

    talks = grouped([e for e in entries if e.conversation], lambda e: (e.conversation, e.tenant)).values()
    orders = {"Recent": lambda g: max(e.at_s for e in g), "Heaviest": lambda g: total(g, "input_tokens")}
    for label, key in orders.items():
        console.page.get_by_role("link", name=label).click()
        shown = [(row["Conversation"], row["Hit rate"]) for row in console.drawn().rows("#conversations")]
        assert shown == [(group[0].name, hit_rate(group)) for group in sorted(talks, key=key)[:-11:-1]]


def test_filters_live_in_the_address_and_back_undoes_them(call_node, filled):
    gateway, entries = filled
    console = call_node(gateway).open()
    page, today = console.page, time.time() // DAY_S
    steps = [
        ("Tenant", "b", lambda e: e.tenant == "b"),
        ("Model", "m1", lambda e: e.model == "m1"),
        ("Time range", "Since yesterday", lambda e: e.at_s // DAY_S >= today - 1),
    ]
    counts = [len(entries)]
    for label, option, kept in steps:
        page.get_by_label(label, exact=True).select_option(label=option)
        counts.append(len(entries := list(filter(kept, entries))))
        assert number(console.drawn().tiles()["Calls"]) == counts[-1]
    assert page.url.endswith("?tenant=b&model=m1&since=1d")
    page.reload()
    assert number(console.drawn().tiles()["Calls"]) == counts.pop()
    while counts:
        page.go_back()
        expect(page.locator("#totals .value").last).to_have_text(str(counts.pop()))
    expect(page.get_by_label("Tenant", exact=True)).to_have_value("null")

    page.get_by_label("Time range").select_option(label="Choose days…")
    page.get_by_label("Last day").fill(datetime.fromtimestamp((today - 2) * DAY_S, UTC).date().isoformat())
    page.get_by_role("button", name="Apply").click()
    assert number(console.drawn().tiles()["Calls"]) == sum(e.at_s // DAY_S <= today - 2 for e in filled[1])

    page.get_by_label("Conversation id or name").fill(" n3 ")
    page.keyboard.press("Enter")
    named = {(e.conversation, e.tenant) for e in filled[1] if e.name == "n3"}
    assert console.drawn().text("#matches h2") == f"{len(named)} conversations have this name"
    page.locator("#matches a").first.click()
    assert console.drawn().bars("#bars")


def test_a_thousand_calls_can_be_walked_by_keyboard_and_the_gateways_own_are_told_apart(call_node, start):
    gateway, _ = start()
    start_s = time.time() - 2000
    entries = [
        call(conversation="long", at_s=start_s + n, input_tokens=100 * n, cached_tokens=100 * (n - 1))
        for n in range(1, 1001)
    ]
    entries[699].cause, entries[699].cached_tokens, entries[699].lost_tokens = "evicted", 0, 69_900
    entries[997].kind, entries[998].kind = "summary", "warm"
    store_all(gateway.app.ledger, entries)
    console = call_node(gateway).open("?conversation=long&call=1")
    page = console.page
    assert console.tiles()["Calls"] == "1,000"
    page.get_by_role("button", name="Next miss").press("Enter")
    assert "Call 700" in console.text("#chosen") and CAUSES["evicted"].remedy in console.text("#chosen")
    assert (console.text("#calls h2"), page.url[-8:]) == ("Calls 661 to 720 of 1,000", "call=700")
    for key, chosen in [("PageDown", 640), ("ArrowRight", 641), ("End", 1000), ("ArrowLeft", 999)]:
        page.get_by_role("slider").press(key)
        expect(page.get_by_role("slider")).to_have_attribute("aria-valuenow", str(chosen))
    assert page.locator(".bar.own .mark").all_text_contents() == ["S", "W"]
    assert [row["Notes"] for row in console.rows("#calls")[-3:]] == [
        "Gateway's summary",
        "Gateway's warming",
        "",
    ]
    page.locator(".strip").click()
    assert console.text("#calls h2") == "Calls 481 to 540 of 1,000"


def test_a_refresh_keeps_the_readers_focus_selection_and_position_and_can_be_paused(call_node, filled):
    gateway, _ = filled
    console = call_node(gateway, viewport={"width": 800, "height": 400})
    page = console.page
    page.clock.install()
    console.open()
    page.get_by_label("Conversation id or name").fill("half typed")
    page.locator("#conversations td a").nth(3).focus()
    page.locator("#misses td.prose").first.evaluate("cell => getSelection().selectAllChildren(cell)")
    page.locator("#misses .scroll").evaluate("table => table.scrollLeft = 40")
    place = """() => [document.activeElement.href, String(getSelection()), scrollY,
        document.querySelector("#misses .scroll").scrollLeft, document.querySelector("input").value]"""
    before = page.evaluate(place)
    assert all(before)

    store_all(gateway.app.ledger, [call(conversation="newest")])
    let_refresh(console)
    expect(page.locator("#conversations td").first).to_have_text("newest")
    expect(page.locator("#totals .value").last).to_have_text("401")
    assert page.evaluate(place) == before

    page.get_by_role("button", name="Pause").click()
    expect(page.locator("#live")).to_contain_text("Paused")
    asked = len(console.requests)
    page.clock.run_for(20_000)
    assert len(console.requests) == asked
    store_all(gateway.app.ledger, [call()])
    page.get_by_role("button", name="Resume").click()
    expect(page.locator("#totals .value").last).to_have_text("402")


def test_hostile_text_stays_text_and_fits_a_phone(call_node, start):
    gateway, _ = start()
    hostile = "\"'><img src=x onerror=alert(1)></option><script>alert(1)</script>&amp;#?\u202e" + "w" * 300
    texts = dict.fromkeys(["tenant", "model", "conversation", "name", "place", "replica"], hostile)
    store_all(gateway.app.ledger, [call(**texts, cause="history_edited", lost_tokens=5, character=0)])
    console = call_node(gateway, viewport={"width": 360, "height": 700}, color_scheme="dark")
    page = console.page

    def assert_inert():
        assert page.locator("img, script").count() == 2  # The icon and the program.
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

    console.open("?" + urlencode({"tenant": hostile, "model": hostile}))
    [row] = console.rows("#conversations")
    assert row["Conversation"] == row["Tenant"] == hostile
    assert console.rows("#misses")[0]["Cause and place"] == f"History edited at {hostile}"
    assert page.locator("option:checked").all_text_contents()[:2] == [hostile, hostile]
    assert_inert()
    page.locator("#conversations td a").click()
    assert console.drawn().page.locator("h1").text_content() == hostile
    assert "character 0" in console.text("#chosen")
    assert_inert()
    assert page.evaluate("() => { try { document.body.innerHTML = '<i>' } catch { return true } }")
    console.errors[:] = [error for error in console.errors if "TrustedHTML" not in error]


def test_empty_pages_say_why_they_are_empty(call_node, start):
    gateway, _ = start()
    console = call_node(gateway, failing=["404", "400"]).open()
    assert f"No calls yet. Point an OpenAI client at {gateway.url}/v1" in console.text("#empty")
    store_all(gateway.app.ledger, [call(at_s=time.time() - 40 * DAY_S)])
    assert "No calls match" in console.open().text("#empty")
    console.page.get_by_role("link", name="Show all calls").click()
    assert console.drawn().tiles()["Calls"] == "1"
    assert "No misses" in console.text("#misses")
    assert "no conversation with this id or name" in console.open("?conversation=absent").text("main")
    expect(console.page.get_by_role("alert")).to_be_empty()
    assert "`since` must be a day" in console.open("?since=soon").text("#trouble")
    console.page.get_by_role("link", name="Clear the filters").click()
    expect(console.drawn().page.get_by_role("alert")).to_be_empty()


def test_an_outage_keeps_the_last_figures_and_the_fleet_and_ends_by_itself(call_node, filled):
    gateway, _ = filled
    console = call_node(gateway, failing=["503"])
    console.page.clock.install()
    console.open()

    def rename(old, new):
        with gateway.app.ledger.database.begin() as connection:
            connection.exec_driver_sql(f"alter table {old} rename to {new}")

    rename("ledger_days", "hidden")
    let_refresh(console)
    expect(console.page.get_by_role("alert")).to_contain_text("Figures date from")
    assert "The ledger cannot be read" in console.text("#trouble") and "Not live" in console.text("#live")
    assert console.tiles()["Calls"] == "400"
    assert console.open().tiles()["Calls"] == "–"
    assert "Not available" in console.text("#tenants") and "1 of 1 up" in console.text("#fleet")
    rename("hidden", "ledger_days")
    let_refresh(console)
    expect(console.page.get_by_role("alert")).to_be_empty()
    assert console.tiles()["Calls"] == "400"


def test_a_browser_without_an_admin_key_is_told_why_and_how_to_sign_in(call_node, start):
    gateway, _ = start(settings=KEYED)
    # A headless browser cannot ask for a password. After a wrong one it cancels, as a person would.
    console = call_node(gateway, "wrong", failing=["401"])
    reasons = {KEYS["a"]: "This needs an admin key", "unknown-0123456789abcdef": "unknown or revoked"}
    for key, reason in reasons.items():
        console.page.set_extra_http_headers(
            {"authorization": f"Basic {b64encode(f':{key}'.encode()).decode()}"}
        )
        assert console.page.goto(console.url).status == 401
        assert reason in console.text("body") and "an admin key as the password" in console.text("body")
        assert console.page.locator("#search").count() == 0


def test_a_page_whose_key_is_revoked_says_so_and_stops_asking(call_node, start, tmp_path):
    (keys := tmp_path / "keys").write_text(f"ops:{KEYS['ops']}:admin")
    gateway, _ = start(settings={"keys_file": keys})
    console = call_node(gateway, KEYS["ops"], failing=["401"])
    console.page.clock.install()
    console.open()
    keys.write_text("")
    wait_until(lambda: gateway.http.get("/console", auth=("", KEYS["ops"])).status_code == 401)
    let_refresh(console)
    expect(console.page.get_by_role("alert")).to_contain_text("Reload the page to give an admin key")
    asked = len(console.requests)
    console.page.clock.run_for(20_000)
    assert len(console.requests) == asked
