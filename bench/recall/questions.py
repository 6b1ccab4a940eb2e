"""A question for a model, and how its answer is marked."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Message = dict[str, Any]
Prompt = list[Message]


class Expected(NamedTuple):
    truth: str
    # Other values in the prompt that could be taken for it.
    decoys: Sequence[str]
    # Whether the user says that a decoy is the value.
    is_claimed: bool = False

    def is_met_by(self, answer: str) -> bool:
        """Only the first value counts, or an answer that lists them all would be right."""
        values = "|".join(map(re.escape, [self.truth, *self.decoys]))
        found = re.search(rf"(?<!\d)(?:{values})(?!\d)", answer)
        return bool(found and found[0] == self.truth)


class Question(NamedTuple):
    # The model is asked the last. Those before it show the gateway what the client changes.
    calls: Sequence[Prompt]
    expected: Expected
    # Text that the gateway must have taken out of the prompt, for the question to test anything.
    removed: str | None = None


def said(role: str, text: str) -> Message:
    return {"role": role, "content": text}


def tool_round(call_id: str, text: str, arguments: Mapping[str, str], result: str) -> Prompt:
    """Some chat templates do not show a call, so `text` says it in words too."""
    function = {"name": "look_up", "arguments": json.dumps(arguments)}
    return [
        said("assistant", text) | {"tool_calls": [{"id": call_id, "type": "function", "function": function}]},
        said("tool", result) | {"tool_call_id": call_id},
    ]
