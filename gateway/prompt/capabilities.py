"""What a model takes of the things that the gateway adds to a call, or writes when it translates one."""

from dataclasses import dataclass
from typing import Any, Literal

from gateway.protocol.unreadable import Medium

# From the least thinking to the most.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

BUDGET_FIELD = "thinking_token_budget"

# What Messages and Responses allow in a history, and some chat template refuses or leaves out.
Form = Literal[
    "system",
    "developer",
    "later_system",
    "answer_first",
    "answer_last",
    "two_questions",
    "two_answers",
    "empty_answer",
    "reasoning",
    "call_id",
    "text_with_calls",
    "parallel_calls",
    "question_after_result",
]


@dataclass(frozen=True, slots=True)
class Capabilities:
    """The defaults, for a model that cannot be probed, leave every call as it was translated."""

    # The template's argument that turns thinking on and off.
    switch: str | None = "enable_thinking"
    # The values of `reasoning_effort` that it has. None if that is not known.
    efforts: tuple[str, ...] | None = None
    # Whether it goes on with a last message from the assistant, under `continue_final_message`.
    continues: bool = True
    # Whether the template has a place for reasoning.
    reasons: bool = False
    # Whether to send it a budget for thinking. Only a refusal shows that its engine takes none.
    budgets: bool = False
    # False if the template leaves the tools' definitions out of the prompt.
    shows_tools: bool = True
    # Whether the template can be given other tools than the parser, through `chat_template_kwargs`.
    takes_later_tools: bool = False
    unreadable: frozenset[Medium] = frozenset()
    refused: frozenset[Form] = frozenset()

    def thinking_fields(self, thinking: bool | None, effort: str | None = None) -> dict[str, Any]:
        """The chat fields that come nearest to what is asked for. None asks for the model's default."""
        efforts, fields = self.efforts, dict[str, Any]()
        if efforts is not None:
            if effort == "none" and (thinking or (self.switch and "none" not in efforts)):
                thinking, effort = bool(thinking), None
            if thinking is False and not self.switch:
                effort = "none"
            elif thinking and not self.switch and "none" in efforts:
                effort = effort or "medium"
            effort = effort and _nearest(effort, efforts)
        if thinking is not None and self.switch:
            fields["chat_template_kwargs"] = {self.switch: thinking}
        return fields | ({"reasoning_effort": effort} if effort else {})


def _nearest(effort: str, efforts: tuple[str, ...]) -> str | None:
    """The higher of two that are as near. A wish to think a little is not a wish to think not at all."""
    if effort not in EFFORTS:
        return effort if efforts else None
    wanted = EFFORTS.index(effort)
    fitting = [each for each in reversed(efforts) if each != "none" or effort == "none"]
    return min(fitting, key=lambda each: abs(EFFORTS.index(each) - wanted), default=None)
