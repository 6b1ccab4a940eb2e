"""Usage and counts, against what the real frontend reports."""

import json

import pytest

from tests.support.messages import image, user


def events(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


@pytest.mark.parametrize(("name", "asked"), [("r1-distill", False), ("glm-5_3", False), ("lfm2_5", True)])
def test_running_usage_is_asked_only_of_a_replica_with_no_reasoning_parser(gateway, frontends, name, asked):
    frontends[name].script("So it is.</think>Yes.")
    body = {"model": name, "messages": [user("Is it?")], "max_tokens": 99, "stream": True}
    response = gateway.http.post("/v1/messages", json=body)
    *_, end, _ = events(response)
    row = gateway.row_of(response)
    assert frontends[name].post("/last_stream_options", {}).json()["continuous_usage_stats"] == asked
    input_tokens = end["usage"]["input_tokens"] + end["usage"]["cache_read_input_tokens"]
    assert (input_tokens, end["usage"]["output_tokens"]) == (row.input_tokens, row.output_tokens)
    assert row.output_tokens > 0 and not row.estimated


@pytest.mark.parametrize(("width", "height"), [(64, 64), (900, 100)])
def test_an_image_counts_as_it_does_in_the_engine(gateway, frontends, width, height):
    part = image(width, height)
    whole = gateway.chat([user([part, {"type": "text", "text": "What is it?"}])], model="vision").json()
    content = [{"type": "input_image", "image_url": part["image_url"]["url"]}]
    content.append({"type": "input_text", "text": "What is it?"})
    count = gateway.http.post(
        "/v1/responses/input_tokens", json={"model": "vision", "input": [user(content)]}
    )
    assert abs(whole["usage"]["prompt_tokens_details"]["multimodal_tokens"]["image"] - 1000) > 50
    assert count.json()["input_tokens"] == pytest.approx(whole["usage"]["prompt_tokens"], abs=5)
