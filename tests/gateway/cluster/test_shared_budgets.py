import time
from types import SimpleNamespace

import pytest

from gateway.cluster import budgets
from gateway.cluster.quotas import Quotas
from gateway.tenants.limits import charged_tokens
from tests.fakes.background import wait_until
from tests.support.messages import user

HI = [user("hi")]


@pytest.fixture(autouse=True)
def _no_midnight(monkeypatch):
    now_s = time.time()
    monkeypatch.setattr(budgets, "time", SimpleNamespace(time=lambda: now_s))


def used(gateway):
    return [each["used"] for each in gateway.http.get("/v1/usage").json()["budgets"]]


@pytest.mark.usefixtures("patient_handover")
def test_a_budget_spent_at_one_gateway_stops_the_next_call_at_any(several, lasting, monkeypatch):
    async def store_nothing(*_):
        return True

    def close_late(*arguments):
        time.sleep(0.2)
        close(*arguments)

    # With no help from the store, and though a client has its answer before its gateway has charged it.
    close = Quotas.close
    monkeypatch.setattr(budgets.Budgets, "flush", store_nothing)
    gateways, engine = several(
        settings={"tenant_defaults": {"tokens_per_day": 3, "gpu_seconds_per_day": 9000}}
    )
    gateways.wait_until_all_have_met()
    first, second = (each for each in gateways.gateways if each is not gateways.leader)
    in_progress = lasting.start(second, engine, [user("slow")])
    with monkeypatch.context() as patch:
        patch.setattr(Quotas, "close", close_late)
        assert [each.chat(HI).status_code for each in (first, second)] == [200, 402]
    assert {each.chat(HI).status_code for each in gateways.gateways} == {402}

    gateways.remove(gateways.leader)
    gateways.wait_until_all_have_met()
    lasting.finish()
    assert in_progress.result().status_code == 200
    total = sum(map(charged_tokens, gateways.rows(2, outcome="ok")))
    gateways.catch_up()
    assert [(each.chat(HI).status_code, used(each)[0]) for each in (first, second)] == [(402, total)] * 2
    assert used(first)[1] == used(second)[1] > 0


def test_a_gateway_that_is_told_nothing_reads_what_the_others_have_spent(several, monkeypatch):
    monkeypatch.setattr(budgets, "_LONGEST_PAUSE_S", 0.25)
    gateways, _ = several(gateways=1)
    limited = gateways.add(tenant_defaults={"tokens_per_month": 1000, "gpu_seconds_per_month": 1e-6})
    row = gateways.row_of(gateways.leader.chat(HI))
    wait_until(lambda: used(limited) == pytest.approx([charged_tokens(row), row.gpu_s], abs=1e-5))
    assert "`gpu_seconds_per_month`" in limited.chat(HI).json()["error"]["message"]
