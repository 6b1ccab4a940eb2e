"""Generated conversations. Each text opens with a mark of its own, so that any copy of it can be traced."""

import json
import re
from itertools import count

from hypothesis import strategies as st

from tests.support.messages import assistant, system, tool_round, user

MARK = re.compile(r"@\w+-\d+@")
_FILLERS = [
    "plain words ",
    "строка текста\n",
    "你好，世界。",
    "مرحبا بالعالم ",
    "🙂👩‍👩‍👧 ",
    'a "quoted" \\ line\r\n',
]
_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}

_fillers = st.sampled_from(_FILLERS)
_said_bytes = st.sampled_from([0, 30, 200, 200, 900, 2500])
_result_bytes = st.sampled_from([0, 100, 700, 700, 2500, 2500, 9000] * 3 + [120_000])


@st.composite
def turns(draw, owner, max_turns=8):
    """Turns with tool loops, parallel calls, steering, later system messages, images and giant results."""
    numbers = count()

    def text(sizes=_said_bytes):
        filler = draw(_fillers)
        return f"@{owner}-{next(numbers)}@ " + filler * (draw(sizes) // len(filler.encode()))

    def result():
        body = text(_result_bytes)
        if not draw(st.booleans()):
            return body
        rows = [{"n": start, "text": body[start : start + 150]} for start in range(0, len(body), 150)]
        return json.dumps({"rows": rows}, ensure_ascii=draw(st.booleans()))

    def sometimes():
        return draw(st.integers(0, 6)) == 6

    messages = []
    for _ in range(draw(st.integers(1, max_turns))):
        if messages and sometimes():
            messages.append(system(text()))
        if sometimes():
            messages.append(user(text()))
        messages.append(user([{"type": "text", "text": text()}, _IMAGE] if sometimes() else text()))
        for _ in range(draw(st.sampled_from([0, 0, 1, 3, 12]))):
            # Ids repeat from round to round, as some clients' do.
            messages += tool_round(*(result() for _ in range(draw(st.sampled_from([1, 1, 2, 5])))))
            if sometimes():
                messages.append(draw(st.sampled_from([user, system]))(text()))
        messages.append(assistant(text()))
    return messages


@st.composite
def conversations(draw, owner="main"):
    head = [system(f"@{owner}head-0@ " + "rule " * draw(st.sampled_from([1, 300])))] * draw(st.booleans())
    return head + draw(turns(owner))


@st.composite
def branches(draw):
    """A conversation, and a branch of it: the same up to some answer, and then its own."""
    trunk = draw(conversations())
    answers = [
        end for end, message in enumerate(trunk, 1) if message["role"] == "assistant" and message["content"]
    ]
    return trunk, trunk[: draw(st.sampled_from(answers))] + draw(turns("branch", max_turns=4))


def marks_in(messages):
    return set(MARK.findall(json.dumps(messages)))
