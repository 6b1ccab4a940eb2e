"""Under an observing policy, write in a call's row what the prompts that were not sent would have saved."""

from gateway.misses.observed import Observer
from gateway.misses.trace import Trace
from gateway.pipeline.diagnose import Diagnosis, compared
from gateway.pipeline.shape import PromptBuilder
from gateway.prompt.composer import Prompt
from gateway.store.entry import Entry
from gateway.upstream.attempt import Attempt
from gateway.upstream.replicas.health import Replica


class Observers:
    def __init__(self) -> None:
        self._own, self._eager = Observer(), Observer()

    def fill(
        self,
        entry: Entry,
        builder: PromptBuilder,
        attempt: Attempt,
        replica: Replica,
        diagnosis: Diagnosis,
        previous: Trace | None,
    ) -> None:
        shadow, eager_shadow = builder.shadow, builder.eager_shadow
        if shadow is None or eager_shadow is None:
            return

        def would_save_tokens(observer: Observer, prompt: Prompt, before: Trace | None) -> int:
            counts, miss = diagnosis.counts, diagnosis.miss
            tokens = shadow_tokens(prompt, attempt, counts.input_tokens)
            comparison = compared(before, prompt, tokens, builder.call.model, replica) if before else None
            return observer.would_save_tokens(attempt.replica, counts, miss, prompt, tokens, comparison)

        entry.observed, entry.would_remove_tokens = str(shadow.edits), max(0, shadow.edits.tokens_removed)
        entry.would_save_tokens = would_save_tokens(self._own, shadow, previous and previous.as_shadow())
        before = previous and previous.as_shadow(is_eager=True)
        entry.would_save_eager_tokens = would_save_tokens(self._eager, eager_shadow, before)


def shadow_tokens(shadow: Prompt | None, attempt: Attempt, input_tokens: int) -> int:
    """A shadow's size in the engine's tokens."""
    return shadow.tokens * input_tokens // max(1, attempt.prompt.tokens) if shadow else 0
