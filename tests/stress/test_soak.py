from types import SimpleNamespace

import pytest

from tests.stress.soak import Seen, audit

SEEN = [Seen("answered", "a", 7), Seen("left in the body")]


def row(request_id, outcome, output_tokens=0, input_tokens=10):
    tokens = {"input_tokens": input_tokens, "output_tokens": output_tokens}
    return SimpleNamespace(kind="client", request_id=request_id, outcome=outcome, **tokens)


@pytest.mark.parametrize(
    ("rows", "is_sound"),
    [
        ([row("a", "retried"), row("a", "ok", 7), row("b", "stopped")], True),
        ([row("a", "retried", 5), row("a", "ok", 3, 14), row("b", "stopped")], True),
        ([row("a", "retried", 5), row("a", "ok", 3, 15), row("b", "stopped")], False),
        ([row("a", "ok", 7)], False),
        ([row("c", "ok", 7), row("b", "stopped")], False),
        ([row("a", "ok", 6), row("b", "stopped")], False),
        ([row("a", "ok", 7), row("b", "stopped"), row("b", "stopped")], False),
        ([row("a", "ok", 7), row("b", "internal_error")], False),
    ],
)
def test_the_audit_finds_a_row_that_is_lost_doubled_or_wrong(rows, is_sound):
    assert (not list(audit(SEEN, rows))) == is_sound
