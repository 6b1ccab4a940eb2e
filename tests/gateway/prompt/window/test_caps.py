from math import inf

import pytest

from gateway.prompt.window.caps import result_allowances
from gateway.prompt.window.limits import limits_for
from tests.support.messages import prose, system, tool_round, user
from tests.support.shaping import POLICIES, Shaping


@pytest.mark.parametrize(
    ("policy", "head_tokens", "result_tokens", "round_tokens"),
    [
        ("default", 8032, inf, inf),
        ("chat", 8032, 5000, 8000),
        ("agent", 8032, 2000, 4000),
        ("stable", 8032, inf, inf),
        ("chat", 32_000, 1000, 1000),
        ("agent", 40_000, 1000, 1000),
    ],
)
def test_caps_are_shares_of_the_room_and_never_under_1000_tokens(
    policy, head_tokens, result_tokens, round_tokens
):
    # 32,768 less an eighth, the allowances of 640 and a head of 8,032 leave a room of 20,000.
    limits = limits_for(POLICIES[policy], 32_768, 0.125, head_tokens)
    assert (limits.result_tokens, limits.round_tokens) == (result_tokens, round_tokens)


@pytest.mark.parametrize(
    ("sizes", "kept"),
    [
        ([5000], [5000]),
        ([5001], [5000]),
        ([4000, 4000], [4000, 4000]),
        ([30_000, 100], [5000, 100]),
        ([30_000, 2000, 9000], [3000, 2000, 3000]),
        ([9000] * 8 + [80], [990] * 8 + [80]),
        ([300] * 200, [100] * 200),
    ],
)
def test_small_results_stay_whole_and_large_ones_share_the_rest(sizes, kept):
    history = Shaping(32_768).read([user("go"), *tool_round(*("abc" * size for size in sizes))]).history
    allowances = result_allowances(history, limits_for(POLICIES["chat"], 32_768, 0.125, 8032))
    assert [allowances.get(index, size) for index, size in enumerate(sizes, 2)] == kept


def test_what_a_cap_removed_is_counted_from_the_text_that_it_left():
    shape, result = Shaping(policy="agent"), "\n".join(prose(700, n) for n in range(20))
    shaped = shape([user("go"), *tool_round(result)])
    removed_tokens = shape.counter.text(result) - shape.counter.text(shaped.messages[-1]["content"])
    assert shaped.edits.tokens_removed == shaped.prompt.capped_tokens == removed_tokens


def test_a_capped_result_keeps_its_other_fields_and_its_images():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    call, result = tool_round([{"type": "text", "text": prose(90_000)}, image])
    sent = Shaping()([system("rules"), user("go"), call, result | {"vendor": {"n": 1}}]).messages[-1]
    assert sent | {"content": None} == result | {"content": None, "vendor": {"n": 1}}
    assert "Ask more narrowly" in sent["content"][0]["text"]
    assert sent["content"][1] == image
