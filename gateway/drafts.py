"""The first half of the request path: from a request to a prompt, and to a shorter one if it overflows."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar

from gateway.api.errors import invalid
from gateway.api.request import Request
from gateway.config import Settings
from gateway.conversation.message import BadMessage
from gateway.conversation.trail import TextTrails, Trail, link, seed_for
from gateway.prompt.policy import Policy
from gateway.prompt.shaper import Prompt, Shaper
from gateway.prompt.transcript import Transcript
from gateway.prompt.window import MAX_FORCED_DEPTH
from gateway.replicas.model import ServedModel
from gateway.store.cuts import ForcedCuts

T = TypeVar("T")

# Tokenizing more than this on the event loop would stall other streams.
_INLINE_BYTES = 16_384


@dataclass(slots=True)
class Draft:
    """A request on its way to being a prompt. This kind is a raw prompt, which is never edited."""

    trail: Trail
    prompt: Prompt

    async def shape(self) -> None:
        """Cap and window the prompt."""

    async def cut_deeper(self) -> bool:
        """Shorten the prompt after the engine refused it as too long. False when nothing more can go."""
        return False


@dataclass(slots=True)
class _ChatDraft(Draft):
    request: Request
    transcript: Transcript
    policy: Policy
    shaper: Shaper
    cuts: ForcedCuts
    # A hash of all else that a forced cut depends on: the head, the policy and the context length.
    terms: bytes

    async def shape(self) -> None:
        self.prompt = await self._shaped({})

    async def cut_deeper(self) -> bool:
        chain = self.transcript.chain
        if not chain or not self.policy.windowed or self.policy.observe:
            return False
        for depth in range(1, MAX_FORCED_DEPTH + 1):
            prompt = await self._shaped({len(chain) - 1: depth})
            if prompt.tokens < self.prompt.tokens:
                await self.cuts.remember(chain[-1], self.terms, depth)
                self.prompt = prompt
                return True
        return False

    async def _shaped(self, new_cuts: Mapping[int, int]) -> Prompt:
        forced = {**self.cuts.along(self.transcript.chain, self.terms), **new_cuts}
        return await _run(self.request, partial(self.shaper.shape, self.transcript, self.policy, forced))


class Drafter:
    def __init__(self, settings: Settings, secret: bytes, cuts: ForcedCuts) -> None:
        self._settings, self._cuts = settings, cuts
        self._seed = cache(partial(seed_for, secret))
        self._text_trails = TextTrails(settings.tree_bytes // 8)

    async def read(self, request: Request, tenant: str, model: ServedModel, policy_name: str) -> Draft:
        seed = self._seed(tenant, request.model)
        if request.dialect == "completions":
            # The size only weighs on placement, so three bytes a token will do.
            return Draft(self._text_trails.trail(seed, request.prompt), Prompt(len(request.prompt) // 3))
        try:
            read = partial(model.reader.read, seed, request.messages, request.template_inputs)
            transcript = await _run(request, read)
        except BadMessage as error:
            raise invalid(f"messages[{error.index}]", str(error)) from None
        policy = self._settings.policies[policy_name]
        if not request.may_window:
            policy = policy.without_window()
        terms = link(transcript.trail.head, _spelled(policy, model.counter.context_tokens))
        unedited = Prompt(transcript.tokens)
        return _ChatDraft(
            transcript.trail, unedited, request, transcript, policy, model.shaper, self._cuts, terms
        )


@cache
def _spelled(policy: Policy, context_tokens: int) -> bytes:
    return f"{context_tokens} {policy.model_dump_json()}".encode()


async def _run(request: Request, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if sum(map(len, request.fields.values())) > _INLINE_BYTES else work()
