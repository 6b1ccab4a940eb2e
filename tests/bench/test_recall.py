"""That `bench recall` asks what a gateway would send, and marks the answers fairly."""

import pytest

from bench.errors import BenchError
from bench.recall.figures import as_text, verdict
from bench.recall.model import without_reasoning
from bench.recall.questions import Expected
from bench.recall.run import Options, recall
from serving.progress import Progress
from tests.fakes.engine import FakeEngine


def options(url, **changes):
    return Options(url, None, None, [], 6, 7, 500, "{}", 4)._replace(**changes)


def test_a_model_that_reads_only_its_last_message_gains_what_is_moved_there():
    with FakeEngine(reply=lambda body: body["messages"][-1]["content"]) as engine:
        result = recall(options(f"{engine.url}/v1"), Progress())
    assert {each.edit: each.verdict for each in result.results} == {
        "closing-note": "better",
        "system-end": "no clear change",
        "question": "better",
        "question-line": "better",
        "block": "better",
        "cleared-result": "no clear change",
    }
    assert ["closing-note", "default", *["0", "of", "6", "6", "of", "6"], "better"] in map(
        str.split, as_text(result).splitlines()
    )
    for trial in (trial for each in result.results for trial in each.trials):
        written, edited = trial.written.prompt, trial.edited.prompt
        assert written != edited and [m["role"] for m in written] == [m["role"] for m in edited]
        assert trial.truth in str(written) and trial.truth in str(edited)


@pytest.mark.parametrize(
    ("answer", "is_right"),
    [
        ("It is 42.", True),
        ("42, and not 72", True),
        ("You said 72, or 42", False),
        ("142 or 421", False),
        ("<think>72?</think> 42", True),
        ("<think>42, perhaps", False),
    ],
)
def test_an_answer_is_marked_by_its_first_value(answer, is_right):
    assert Expected("42", ["72"]).is_met_by(without_reasoning(answer)) == is_right


def test_a_difference_that_chance_could_explain_is_no_verdict():
    counts = [(0, 0), (5, 0), (13, 5), (6, 0), (5, 15)]
    assert [verdict(*each) for each in counts] == [*["no clear change"] * 3, "better", "worse"]


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({"edits": ["moved"]}, "not one of closing-note"),
        ({"extra_body": "{"}, "not JSON"),
        ({"extra_body": "[]"}, "a JSON object"),
        ({}, "answered 404"),
    ],
)
def test_wrong_options_are_named(engines, changes, refusal):
    with pytest.raises(BenchError, match=refusal):
        recall(options(f"{engines[0].url}/elsewhere", **changes), Progress())
