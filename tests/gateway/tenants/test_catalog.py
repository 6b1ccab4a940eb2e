from anthropic.types import ModelInfo

from tests.fakes.template import MODEL
from tests.support.messages import user
from tests.support.providers import FakeOpenAI, hosting


def test_a_model_that_the_list_hides_is_in_no_card_or_refusal(start, running):
    settings = {"keys": [f"acme:{'k' * 20}"], "hosted": {"far-away": hosting(running(FakeOpenAI()))}}
    gateway, _ = start(settings=settings)
    gateway.http.headers["x-api-key"] = "k" * 20
    assert [card["id"] for card in gateway.http.get("/v1/models").json()["data"]] == [MODEL]
    assert gateway.http.get("/v1/models/far-away").status_code == 403
    assert gateway.chat([user("hi")], model="far-away").status_code == 403
    for refusal in (gateway.http.get("/v1/models/other"), gateway.chat([user("hi")], model="other")):
        assert refusal.json()["error"]["message"].endswith(f"Served: {MODEL}.")

    listing = gateway.http.get("/v1/models", headers={"anthropic-version": "2023-06-01"}).json()
    assert ModelInfo.model_validate(listing["data"][0]).display_name == MODEL
    assert (listing["has_more"], listing["last_id"]) == (False, MODEL)
