"""How a model's chat template behaves, as far as that decides what stays cached."""

from dataclasses import dataclass, field
from typing import Literal

Rewrites = Literal["question", "tool_loop", "reasoning"]


@dataclass(frozen=True, slots=True)
class TemplateCapabilities:
    """The defaults, for a template that cannot be probed, leave every prompt as it came."""

    # Whether a message of this role after the first is rendered where it stands,
    # and not hoisted, dropped or refused.
    system_in_place: bool = True
    developer_in_place: bool = True
    # What a new user message renders anew in the turn before it: that turn from its question on,
    # from its first tool call on, or from its first reasoning on.
    rewrites: Rewrites | None = None
    is_probed: bool = field(default=False, compare=False)

    @property
    def takes_notes(self) -> bool:
        """Whether the gateway may add a system message of its own."""
        return self.is_probed and self.system_in_place
