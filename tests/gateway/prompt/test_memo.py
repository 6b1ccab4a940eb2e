import pytest

from gateway.prompt.effort import TooMuchWork, within
from gateway.prompt.memo import Memo


def test_a_memo_keeps_what_is_in_use_and_no_more_than_its_bytes():
    memo, computed = Memo(100_000, len), []

    def get(key):
        return memo.get(key, lambda: computed.append(key) or b"x" * 650, 0)

    for number in range(1000):
        get("in use")
        get(number)
    assert computed.count("in use") == 1
    computed.clear()
    for number in reversed(range(1000)):
        get(number)
    assert 900 <= len(computed) < 1000


def test_only_new_work_counts_against_an_effort():
    memo = Memo(100_000, len)

    def read():
        return [memo.get(key, key.upper, 600) for key in "abc"]

    with pytest.raises(TooMuchWork):
        within(1500, read)
    assert memo.recent("abc") == ["A", "B", None]
    assert within(600, read) == ["A", "B", "C"]
    assert memo.get("d", str, 10**9) == ""
