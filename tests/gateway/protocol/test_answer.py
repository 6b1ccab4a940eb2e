"""However an engine splits and interleaves its answer, the blocks come whole and one at a time."""

import json

from hypothesis import given
from hypothesis import strategies as st

from gateway.protocol.answer import Answer
from gateway.protocol.reply import Reply

ARGUMENTS = st.lists(
    st.dictionaries(st.text("a}", max_size=2), st.text('{}" é', max_size=4)).map(json.dumps), max_size=3
)


@given(st.text("ab \n", max_size=6), ARGUMENTS, st.randoms(use_true_random=False))
def test_blocks_never_overlap_and_lose_nothing(text, arguments, rng):
    def pieces(whole):
        cuts = sorted(rng.sample(range(len(whole) + 1), min(3, len(whole))))
        return [whole[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]

    queues = [[{"content": piece} for piece in pieces(text)]]
    for index, spelled in enumerate(arguments):
        functions = [{"name": "to"}, {"name": f"ol{index}"}, *({"arguments": p} for p in pieces(spelled))]
        queues.append([{"tool_calls": [{"index": index, "function": function}]} for function in functions])
    reply, answer, steps = Reply("messages"), Answer(), []
    while queues := [queue for queue in queues if queue]:
        answer.add(reply.add(json.dumps({"choices": [{"delta": rng.choice(queues).pop(0)}]}))[0])
        steps += [(step, step.block.name) for step in answer.steps()]
    steps += [(step, step.block.name) for step in answer.steps(ended=True)]

    told, live = {}, None
    for step, name in steps:
        assert live == (None if step.what == "open" else step.block.index)
        live = None if step.what == "close" else step.block.index
        told[name] = told.get(name, "") + step.text
    assert live is None and told.pop("", "") == text
    assert told == {f"tool{index}": spelled for index, spelled in enumerate(arguments)}
    assert len({block.call_id for block in answer.blocks if block.kind == "call"}) == len(arguments)


def test_a_call_is_told_as_it_comes():
    reply, answer = Reply("messages"), Answer()
    for index in range(2):
        piece = {"index": index, "function": {"name": "read", "arguments": "{}"}}
        answer.add(reply.add(json.dumps({"choices": [{"delta": {"tool_calls": [piece]}}]}))[0])
        assert [step.what for step in answer.steps()][-2:] == ["open", "grow"]
