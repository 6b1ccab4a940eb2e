"""Each report against the same figure worked out from the entries themselves."""

import math
import time
from collections import Counter, defaultdict
from datetime import UTC, datetime

import pytest

from gateway.ledger.reports.explain import BadQuery, NotFound
from gateway.ledger.reports.questions import report
from gateway.misses.causes import CAUSES
from gateway.store.ledger_tables import DAY_S, GPU_SECONDS, HOUR_S, MEASURES, is_fractional
from gateway.store.ledger_tables import misses as misses_table
from tests.support.ledger import call, random_entries, store_all


def day_of(entry):
    return datetime.fromtimestamp(entry.at_s, UTC).date().isoformat()


def grouped(entries, key):
    groups = defaultdict(list)
    for entry in entries:
        groups[key(entry)].append(entry)
    return groups


def total(entries, name):
    return len(entries) if name == "calls" else sum(getattr(entry, name) or 0 for entry in entries)


def assert_sums(figures, entries):
    for name in set(MEASURES) & set(figures):
        expected = total(entries, name)
        is_unknown = name in GPU_SECONDS and all(entry.gpu_s is None for entry in entries)
        is_unpriced = name == "cost" and all(entry.cost is None for entry in entries)
        if entries and (is_unknown or is_unpriced):
            assert figures[name] is None, name
        else:
            assert figures[name] == pytest.approx(expected, abs=1e-5), name
            assert isinstance(figures[name], float if is_fractional(name) else int)


def rank(values, share):
    return sorted(values)[math.ceil(share * len(values)) - 1] if values else None


def latest(entries):
    return max(entries, key=lambda entry: entry.at_s)


@pytest.fixture
def entries(ledger):
    entries = list(random_entries(900))
    for start in range(0, 900, 150):
        store_all(ledger, entries[start : start + 150])
    return entries


def scopes(entries):
    second, third = sorted({day_of(entry) for entry in entries})[1:3]
    yield {}, lambda e: True
    yield {"tenant": "a"}, lambda e: e.tenant == "a"
    yield {"model": "m1", "since": third}, lambda e: e.model == "m1" and day_of(e) >= third
    yield {"since": second, "until": second}, lambda e: day_of(e) == second
    yield {"tenant": "nobody\0"}, lambda e: False


def test_costs_by_tenant_key_model_and_month_leave_out_no_call(ledger, entries):
    asked = {"by": "tenant, key,model,month"}
    groups = grouped(entries, lambda e: (e.tenant, e.key, e.model, day_of(e)[:7]))
    found = report(ledger.database, "usage", asked)["groups"]
    assert Counter(tuple(row.values())[:4] for row in found) == Counter(groups.keys())
    for row in found:
        assert_sums(row, groups[tuple(row.values())[:4]])
    repriced = report(ledger.database, "usage", asked | {"gpu_hour_price": "7200"})
    assert sum(row["cost"] or 0 for row in repriced["groups"]) == pytest.approx(2 * total(entries, "gpu_s"))
    assert repriced["total"]["unpriced_gpu_s"] == 0


def test_usage_is_exact_in_every_grouping_and_scope(ledger, entries):
    of_clients = (e for e in entries if e.kind == "client" and e.conversation)
    all_turns = grouped(of_clients, lambda e: (e.tenant, e.conversation, e.turn)).values()
    for scope, within in scopes(entries):
        chosen, turns = list(filter(within, entries)), [t for t in all_turns if within(latest(t))]
        for by in ("tenant", "model", "day", "cause"):
            key = day_of if by == "day" else lambda e, by=by: getattr(e, by)
            usage, groups = report(ledger.database, "usage", scope | {"by": by}), grouped(chosen, key)
            assert Counter(group[by] for group in usage["groups"]) == Counter(groups.keys())
            for figures in [usage["total"], *usage["groups"]]:
                own = groups[figures[by]] if by in figures else chosen
                assert_sums(figures, own)
                if "cause" not in figures:
                    own_turns = [t for t in turns if by not in figures or key(latest(t)) == figures[by]]
                    rounds = [max(e.round for e in turn) for turn in own_turns]
                    assert figures["turns"] == len(rounds)
                    metered = sum(any(e.gpu_s is not None for e in turn) for turn in own_turns)
                    per_turn_s = total(own, "gpu_s") / metered if metered else None
                    assert figures["gpu_s_per_turn"] == pytest.approx(per_turn_s, abs=1e-5)
                    assert figures["rounds_median"] == rank(rounds, 0.5)
                    assert figures["rounds_p95"] == rank(rounds, 0.95)
                    assert figures["own_calls"] == sum(e.kind != "client" for e in own)
                    assert figures["estimated_calls"] == sum(e.estimated for e in own)
                    assert figures["guarded_calls"] == sum(bool(e.guard) for e in own)
                    assert figures["shortened_calls"] == sum(e.capped_tokens + e.cut_tokens > 0 for e in own)
        shortened = grouped((e for e in chosen if e.capped_tokens or e.cut_tokens), lambda e: e.policy)
        assert usage["shortened"].keys() == shortened.keys()
        for policy, own in shortened.items():
            assert_sums(usage["shortened"][policy], own)
        for kind in ("summary", "warm"):
            assert_sums(usage["own_work"][kind], [e for e in chosen if e.kind == kind])
        assert_sums(usage["estimated"], [e for e in chosen if e.estimated])
        assert_sums(usage["observed"], [e for e in chosen if e.would_save_tokens is not None])
        assert usage["guards"] == Counter(e.guard for e in chosen if e.guard)
        assert usage["outcomes"] == Counter(e.outcome for e in chosen if e.outcome != "ok")
        failed = Counter((e.outcome, e.tenant) for e in chosen if e.outcome == "503")
        assert {(row["outcome"], row["tenant"]): row["calls"] for row in usage["failures"]} == failed
        weights = sorted((total(turn, "input_tokens") for turn in turns), reverse=True)
        assert [turn["input_tokens"] for turn in usage["heaviest_turns"]] == weights[:5]
        heads = grouped(chosen, lambda e: (e.head, e.tenant, e.model)).values()
        shares = sorted(
            (total(h, "head_tokens") / total(chosen, "input_tokens") for h in heads), reverse=True
        )
        assert [head["share"] for head in usage["largest_heads"]] == shares[:5]


def test_the_consoles_reports_are_exact_in_every_scope(ledger, entries):
    all_conversations = grouped((e for e in entries if e.conversation), lambda e: (e.tenant, e.conversation))
    for scope, within in scopes(entries):
        chosen = list(filter(within, entries))
        for step, step_s in (("hour", HOUR_S), ("day", DAY_S)):
            points = report(ledger.database, "series", scope | {"step": step})["points"]
            periods = grouped(chosen, lambda e, step_s=step_s: e.at_s // step_s * step_s)
            assert [point["at_s"] for point in points] == sorted(periods)
            for point in points:
                assert_sums(point, periods[point["at_s"]])

        kinds = grouped((e for e in chosen if e.lost_tokens), lambda e: (e.cause, e.place))
        misses = report(ledger.database, "misses", scope)["misses"]
        ranked = sorted(kinds, key=lambda kind: -total(kinds[kind], "lost_s"))
        assert [(miss["cause"], miss["place"]) for miss in misses] == ranked[:10]
        for miss, kind in zip(misses, ranked, strict=False):
            assert_sums(miss, kinds[kind])
            assert (miss["party"], miss["remedy"]) == CAUSES[miss["cause"]]
            tenants = grouped(kinds[kind], lambda e: e.tenant)
            worst = sorted(tenants.values(), key=lambda own: -total(own, "lost_s"))
            assert miss["tenants"] == len(tenants)
            for example, own in zip(miss["examples"], worst, strict=True):
                assert example["tenant"] == own[0].tenant
                costliest = max((e for e in own if e.conversation), key=lambda e: e.lost_s, default=call())
                assert example["conversation"] == costliest.conversation
                assert_sums(example, own)

        conversations = {key: c for key, c in all_conversations.items() if within(latest(c))}
        orders = {"recent": lambda c: latest(c).at_s, "heaviest": lambda c: total(c, "input_tokens")}
        for order, weight in orders.items():
            listed = report(ledger.database, "conversations", scope | {"order": order})["conversations"]
            ranked = sorted(conversations, key=lambda key, weight=weight: -weight(conversations[key]))
            assert [(row["tenant"], row["conversation"]) for row in listed] == ranked[:10]
            for row, key in zip(listed, ranked, strict=False):
                assert_sums(row, conversations[key])


def test_a_later_and_smaller_miss_does_not_become_the_example(ledger):
    def example():
        [miss] = report(ledger.database, "misses", {})["misses"]
        return miss["examples"][0]["conversation"], miss["last_s"]

    day_s = time.time() // DAY_S * DAY_S
    for n, (name, lost) in enumerate({"early": 5, "worst": 900, "late": 7}.items()):
        store_all(ledger, [call(at_s=day_s + n, conversation=name, cause="evicted", lost_tokens=lost)])
    assert example() == ("worst", day_s + 2)

    # As a gateway of an older release leaves its rows.
    with ledger.database.begin() as connection:
        connection.execute(misses_table.update().values(worst="", worst_s=0, worst_tokens=0))
    assert example() == ("late", day_s + 2)


def test_replica_usage_covers_the_last_hour(ledger):
    ages_s = {10: "r1", 3000: "r1", 20: "r2", 30: None, 4000: "r1"}
    store_all(ledger, [call(at_s=time.time() - age, replica=r, cached_tokens=4) for age, r in ages_s.items()])
    assert report(ledger.database, "replica-usage", {})["replicas"] == [
        {"replica": "r1", "calls": 2, "input_tokens": 20, "cached_tokens": 8},
        {"replica": "r2", "calls": 1, "input_tokens": 10, "cached_tokens": 4},
    ]


def test_tries_and_the_gateways_own_calls_add_no_rounds(ledger):
    turn = {"conversation": "c", "turn": 1}
    store_all(ledger, [call(**turn, round=1), call(**turn, round=2, outcome="retried")])
    store_all(ledger, [call(**turn, round=2), call(**turn, round=3, kind="warm")])
    figures = report(ledger.database, "usage", {})["total"]
    assert (figures["calls"], figures["turns"], figures["rounds_p95"]) == (4, 1, 2)


def test_a_steady_head_stands_out_among_heads_that_are_used_once(ledger):
    store_all(ledger, [call(head=f"clock{n}", head_tokens=8) for n in range(300)])
    store_all(ledger, [call(head="steady", head_tokens=5)] * 20)
    [head] = report(ledger.database, "usage", {})["largest_heads"]
    assert (head["head"], head["size_tokens"], head["calls"], head["share"]) == ("steady", 5, 20, 100 / 3200)


def test_a_conversation_is_found_by_its_id_or_any_of_its_names(ledger):
    miss = {"cause": "tools_changed", "place": "tools[1]", "character": 0, "lost_tokens": 7}
    store_all(ledger, [call(conversation="1", name="shared"), call(conversation="1", name="resumed", **miss)])
    store_all(
        ledger, [call(conversation="2", name="shared"), call(conversation="1", tenant="b", name="shared")]
    )
    store_all(ledger, [call(conversation="3", name="2")])

    def found(conversation, **more):
        answer = report(ledger.database, "explain", {"conversation": conversation} | more)
        return answer["matches"], [
            (c["tenant"], c["conversation"], len(c["calls"])) for c in answer["conversations"]
        ]

    assert found("shared") == (3, [("b", "1", 1), ("a", "2", 1), ("a", "1", 2)])
    assert found("shared", tenant="a", limit=1) == (2, [("a", "2", 1)])
    assert found("resumed") == found("1", tenant="a") == (1, [("a", "1", 2)])
    assert found("2") == (1, [("a", "2", 1)])
    with pytest.raises(NotFound):
        found("resumed", tenant="b")
    last = report(ledger.database, "explain", {"conversation": "resumed"})["conversations"][0]["calls"][-1]
    assert last.items() >= (miss | CAUSES["tools_changed"]._asdict()).items()


@pytest.mark.parametrize(
    ("parameters", "complaint"),
    [
        ({"by": "colour"}, "^`by` must be one of tenant, key, model, day, month, cause, or several"),
        ({"by": "key,cause"}, "not both"),
        ({"gpu_hour_price": "-1"}, "^`gpu_hour_price` must be a number"),
        ({"gpu_hour_price": "nan"}, "^`gpu_hour_price` must be a number"),
        ({"since": "yesterday"}, "`since` must be a day"),
        ({"until": "2027-02-30"}, "`until` must be a day"),
        ({"since": "1d", "until": "2d"}, "later than"),
        ({"limit": "0"}, "^`limit` must be a whole number from 1 to 100$"),
        ({"limit": "many"}, "^`limit` must be a whole number from 1 to 100$"),
        ({"tenannt": "a"}, "^`tenannt` is not a parameter here; it takes tenant, model, "),
    ],
)
def test_a_bad_question_is_refused_with_its_cause(parameters, complaint):
    with pytest.raises(BadQuery, match=complaint):
        report(None, "usage", parameters)


def test_a_missing_parameter_is_named():
    with pytest.raises(BadQuery, match=r"^`conversation` is required$"):
        report(None, "explain", {})
