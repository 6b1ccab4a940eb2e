"""Find the calls that a replica refuses and its peers serve. No I/O; the clock is an argument."""

from dataclasses import dataclass
from math import inf

# The fields of a request that an engine must be started with a flag for, or that a version may lack.
FEATURES = frozenset(
    {
        *("tools", "tool_choice", "response_format", "structured_outputs", "logit_bias", "n", "echo"),
        *("logprobs", "prompt_logprobs", "reasoning_effort", "thinking_token_budget", "documents"),
        *("chat_template", "chat_template_kwargs", "continue_final_message", "prompt", "seed", "min_p"),
    }
)
_IN_A_ROW = 3
# In health checks' intervals.
_REST = 15


@dataclass(slots=True)
class Refusals:
    # Whoever's fault they were, since its last good answer.
    in_a_row: int = 0
    # Those that a peer then served, since it last served such a call, and the features that all of them had.
    _blamed: int = 0
    _features: frozenset[str] = frozenset()
    _rests_until_s: float = -inf

    @property
    def fault(self) -> str | None:
        if self._blamed < _IN_A_ROW:
            return None
        names = " and ".join(f"`{name}`" for name in sorted(self._features))
        return f"it refuses calls {f'with {names} ' if names else ''}that its peers serve"

    @property
    def is_streak(self) -> bool:
        return self.in_a_row >= _IN_A_ROW

    def rests_from(self, features: frozenset[str], now_s: float) -> bool:
        """After a rest it gets such calls again, until one shows whether it still refuses them."""
        return now_s < self._rests_until_s and self._features <= features

    def served(self, features: frozenset[str]) -> None:
        self.in_a_row = 0
        if self._blamed and self._features <= features:
            self._blamed, self._rests_until_s = 0, -inf

    def blamed(self, features: frozenset[str], interval_s: float, now_s: float) -> None:
        self._features = self._features & features if self._blamed else features
        self._blamed += 1
        if self._blamed >= _IN_A_ROW:
            self._rests_until_s = now_s + _REST * interval_s
