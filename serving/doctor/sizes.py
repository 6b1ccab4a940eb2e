"""Whether the gateway counts tokens as the engine does, and whether a head leaves room."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from gateway.prompt.tokens import ESTIMATE, TokenCounter
from gateway.protocol.request import Request
from gateway.upstream.replicas.rendering import NotRendered, Renderer
from serving.doctor.findings import Finding
from serving.doctor.samples import counted, template_fields

# The gateway rounds up by design, so it is allowed more above the engine's count than below.
_LEAST_RATIO, _MOST_RATIO = 0.95, 1.15
_TOKENIZER_FIX = "Give the gateway the engine's own tokenizer: --tokenizer NAME_OR_FOLDER."


class Count(NamedTuple):
    sample: str
    local_tokens: int
    engine_tokens: int

    @property
    def ratio(self) -> float:
        return self.local_tokens / max(1, self.engine_tokens)

    def __str__(self) -> str:
        return f"{self.local_tokens:,} tokens for {self.sample} of {self.engine_tokens:,}"


async def check_counts(renderer: Renderer, counter: TokenCounter, requests: Mapping[str, Request]) -> Finding:
    counts: list[Count] = []
    for sample, request in requests.items():
        with suppress(NotRendered):
            ids = await renderer.ids(**template_fields(request))
            # Past the context length the gateway only extrapolates.
            if len(ids) <= counter.context_tokens or not counts:
                counts.append(Count(sample, counted(request, counter).tokens, len(ids)))
    if counter.tokenizer is ESTIMATE:
        message = "The gateway has no tokenizer and estimates" + "".join(f" {count}" for count in counts[:1])
        return Finding("counts", "warning", f"{message}.", _TOKENIZER_FIX)
    if not counts:
        return Finding("counts", "skipped", "The replica tokenized no sample.")
    lowest, highest = (pick(counts, key=lambda count: count.ratio) for pick in (min, max))
    if lowest.ratio < _LEAST_RATIO:
        message = f"The gateway counts {lowest}, so it cuts late and the engine may refuse a prompt first."
        return Finding("counts", "fault", message, _TOKENIZER_FIX)
    if highest.ratio > _MOST_RATIO:
        message = f"The gateway counts {highest}, so it caps and cuts sooner than it needs to."
        return Finding("counts", "warning", message, _TOKENIZER_FIX)
    message = f"The gateway's counts are {lowest.ratio:.0%} to {highest.ratio:.0%} of the engine's."
    return Finding("counts", "ok", message)


def judge_room(heads: Mapping[str, int], context_tokens: int, output_reserve: float) -> Finding:
    """`heads` gives the tokens of each head by where it was seen."""
    source, head_tokens = max(heads.items(), key=lambda head: head[1])
    input_limit = int(context_tokens * (1 - output_reserve))
    message = f"The head of {source} takes {head_tokens:,} of the {input_limit:,} input tokens."
    if head_tokens <= input_limit // 2:
        return Finding("room", "ok", message)
    fix = "Raise the engine's --max-model-len, or send fewer tools or a shorter system prompt."
    if head_tokens < input_limit:
        return Finding("room", "warning", f"{message} Conversations are cut early and often.", fix)
    return Finding("room", "fault", f"{message} It leaves no room for a conversation.", fix)
