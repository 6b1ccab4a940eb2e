"""The context that caps and cuts derive from stays put."""

import pytest

from gateway.upstream import tokenizer
from gateway.upstream.replicas.context import HOLD_S, settled
from tests.fakes import template
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.support.gateway import RunningGateway
from tests.support.messages import user
from tests.support.talk import Talk


@pytest.mark.parametrize(
    ("fleets", "tokens"),
    [
        pytest.param([[40_000], [39_200], [41_000], [38_500]], 40_000, id="measured a little differently"),
        pytest.param([[40_000], [38_500], [37_000]], 37_000, id="a drift adds up"),
        pytest.param([[64_000], [64_000, 32_000]], 32_000, id="a small one joins"),
        pytest.param([[64_000, 32_000], [64_000], [63_500]], 32_000, id="a small one dies"),
        pytest.param([[64_000, 32_000], [64_000], HOLD_S, [64_000]], 64_000, id="and stays away"),
        pytest.param([[64_000, 32_000], [64_000], [64_000, 31_900]], 32_000, id="or comes back"),
        pytest.param(
            [[32_000] * 2, [32_000, 64_000], [64_000], [64_000] * 2], 64_000, id="a rollout raises it"
        ),
        pytest.param([[32_000] * 2, [64_000]], 64_000, id="a start with other flags"),
    ],
)
def test_when_the_context_moves(fleets, tokens):
    context, now_s = None, 0
    for step in fleets:
        if isinstance(step, list):
            context = settled(context, step, now_s)
        else:
            now_s += step
    assert context.tokens == tokens


def context_of(gateway):
    return gateway.http.get("/ready").json()["models"][0]["context_tokens"]


def test_a_cut_conversation_goes_on_after_all_restart_with_less_memory_and_without_the_small_one(
    running, tmp_path, database_url
):
    large, small = running(FakeEngine(context_tokens=8192)), running(FakeEngine(context_tokens=4096))
    with RunningGateway([large.url, small.url], tmp_path, database_url=database_url) as gateway:
        wait_until(lambda: gateway.wait_for_replicas() and context_of(gateway) == 4096)
        gateway.http.post("/admin/replicas/cordon", json={"url": small.url}).raise_for_status()
        talk = Talk(gateway).after(14, 1200)
        assert "cut" in talk.responses[-1].headers["x-warmline-edits"]
    for engine, context_tokens in ((large, 8000), (small, 4000)):
        engine.context_tokens = context_tokens
    for engines, offered_tokens in (([large], 4096), ([large, small], 4000)):
        with RunningGateway([each.url for each in engines], tmp_path, database_url=database_url) as gateway:
            talk.gateway = gateway.wait_for_replicas()
            assert gateway.row_of(talk.ask(40)).cause is None
            assert context_of(gateway) == 4096
            assert gateway.http.get("/v1/models").json()["data"][0]["max_model_len"] == offered_tokens


def test_a_tokenizer_that_failed_to_load_is_tried_again(start, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(tokenizer, "FIRST_RETRY_S", 0.01)
    gateway, _ = start(root=str(tmp_path))

    def counts():
        return gateway.chat([user("hi")]).headers.get("x-warmline-token-counts")

    assert counts() == "estimate"
    template.tokenizer().save(str(tmp_path / "tokenizer.json"))
    wait_until(lambda: counts() is None)
    assert caplog.text.count("estimating three bytes") == 1
