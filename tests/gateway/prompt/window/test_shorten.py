import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.prompt.tokens import estimate_tokens
from gateway.prompt.window.shorten import shorten_result
from tests.fakes.template import encode


def count(text):
    return len(encode(text))


def test_text_keeps_whole_lines_from_its_start_and_end_and_says_how_much_is_missing():
    lines = [f"line {n} of the log" for n in range(5000)]
    text = "\n".join(lines)
    start, missing, end = re.split(
        r"\n\[Too long: ([\d,]+) of .*narrowly.*\]\n", shorten_result(text, 500, count)
    )
    assert start.split("\n") == lines[: start.count("\n") + 1]
    assert end.split("\n") == lines[-end.count("\n") - 1 :]
    assert len(start) + int(missing.replace(",", "")) + len(end) == len(text)


@pytest.mark.parametrize(
    "text",
    [
        "x" * 100_000,
        "word " * 20_000,
        "👩‍👩‍👧" * 5000,
        "日本語の文章。" * 5000,
        "head\n" + "9f3a" * 20_000 + "\ntail",
        " " * 50_000 + "🙂" * 5000,
        json.dumps([{"id": n, "name": f"имя {n}"} for n in range(5000)]),
        json.dumps({f"key{n}": n for n in range(9000)}),
        json.dumps("long " * 20_000),
        "{not json " * 9000,
        "1" * 50_000,
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_most_of_the_allowance_is_used_and_never_more(text):
    assert 700 <= count(shorten_result(text, 1000, count)) <= 1000


def test_json_keeps_its_keys_its_small_values_and_its_leading_items():
    rows = [{"id": n, "note": "some words here"} for n in range(4000)]
    text = json.dumps(
        {"status": "ok", "rows": rows, "log": "a" * 9000 + "z" * 9000, "next": "page-2"}, indent=2
    )
    shortened = json.loads(shorten_result(text, 1000, count))
    *kept, marker = shortened["rows"]
    assert list(shortened) == ["status", "rows", "log", "next", "_warmline"]
    assert (shortened["status"], shortened["next"]) == ("ok", "page-2")
    assert len(kept) > 10 and kept == rows[: len(kept)]
    assert marker == f"[{4000 - len(kept):,} more items left out]"
    assert re.fullmatch(r"a+\[\.\.\. [\d,]+ characters left out \.\.\.\]z+", shortened["log"])
    assert "Ask more narrowly" in shortened["_warmline"]


def test_numbers_are_spelled_as_the_tool_wrote_them():
    row = '{"price":1.50,"id":123456789012345678901234567890,"tiny":1e-400}'
    assert shorten_result(f"[{','.join([row] * 3000)}]", 500, count).startswith(f"[{row},")


@pytest.mark.parametrize(
    "text",
    [
        "[" * 200 + json.dumps("a b " * 9000) + "]" * 200,
        '["\\ud83d cut in half", ' + json.dumps("a b " * 9000) + "]",
        "\ufeff" + json.dumps(list(range(9000))),
        json.dumps({"k" * 50_000: 1}),
        "[1," + " " * 90_000 + "2]",
    ],
    ids=["deep", "lone surrogate", "byte order mark", "giant key", "mostly layout"],
)
def test_awkward_json_stays_json(text):
    shortened = shorten_result(text, 300, estimate_tokens)
    assert estimate_tokens(shortened) <= 300
    assert isinstance(json.loads(shortened), list | dict)


values = st.recursive(
    st.none() | st.integers() | st.builds(str.__mul__, st.text(max_size=5), st.integers(0, 400)),
    lambda inner: (
        st.builds(list.__mul__, st.lists(inner, max_size=4), st.integers(1, 6))
        | st.dictionaries(st.text(max_size=20), inner, max_size=8)
    ),
    max_leaves=25,
)


@given(st.lists(values) | st.dictionaries(st.text(), values), st.integers(100, 1500), st.booleans())
def test_any_json_stays_json_of_its_kind_within_the_allowance(value, max_tokens, escaped):
    shortened = shorten_result(json.dumps(value, ensure_ascii=escaped), max_tokens, estimate_tokens)
    assert type(json.loads(shortened)) is type(value)
    assert estimate_tokens(shortened) <= max_tokens
