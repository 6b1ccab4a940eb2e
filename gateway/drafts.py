"""The first half of the request path: from a request to a prompt, and to a shorter one if it overflows."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeVar

from gateway.api.errors import invalid
from gateway.api.request import Request
from gateway.config import Settings
from gateway.conversation.message import BadMessage
from gateway.conversation.trail import TextTrails, Trail, link, seed_for
from gateway.prompt.edits import Edits
from gateway.prompt.policy import Policy
from gateway.prompt.shaper import Prompt
from gateway.prompt.transcript import Transcript
from gateway.prompt.window import MAX_FORCED_DEPTH
from gateway.replicas.model import ServedModel
from gateway.store.cuts import ForcedCuts

T = TypeVar("T")

TENANT = "default"
# Tokenizing more than this on the event loop would stall other streams.
_INLINE_BYTES = 16_384


@dataclass(slots=True)
class Draft:
    """A raw prompt, which is never edited."""

    trail: Trail
    prompt: Prompt

    async def cut_deeper(self) -> bool:
        """Shorten the prompt after the engine refused it as too long. False when nothing more can go."""
        return False


@dataclass(slots=True)
class _ChatDraft(Draft):
    model: ServedModel
    transcript: Transcript
    policy: Policy
    cuts: ForcedCuts
    terms: bytes

    async def cut_deeper(self) -> bool:
        chain = self.transcript.chain
        if not chain or not self.policy.windowed or self.policy.observe:
            return False
        forced, last = self.cuts.along(chain, self.terms), len(chain) - 1
        for depth in range(1, MAX_FORCED_DEPTH + 1):
            prompt = await asyncio.to_thread(
                self.model.shaper.shape, self.transcript, self.policy, forced | {last: depth}
            )
            if prompt.tokens < self.prompt.tokens:
                await self.cuts.remember(chain[last], self.terms, depth)
                self.prompt = prompt
                return True
        return False


class Drafter:
    def __init__(self, settings: Settings, secret: bytes, cuts: ForcedCuts) -> None:
        self._settings, self._cuts = settings, cuts
        self._seed = cache(partial(seed_for, secret, TENANT))
        self._text_trails = TextTrails(settings.tree_bytes // 8)

    def policy_name(self, request: Request) -> str:
        settings = self._settings
        name = request.policy or settings.model_policies.get(request.model, settings.policy)
        if name not in settings.policies:
            raise invalid(
                "x-warmline-policy", f"`x-warmline-policy` must be one of {', '.join(settings.policies)}."
            )
        return name

    async def draft(self, request: Request, model: ServedModel, policy_name: str) -> Draft:
        seed = self._seed(request.model)
        if request.dialect == "completions":
            # The size only weighs on placement, so three bytes a token will do.
            return Draft(
                self._text_trails.trail(seed, request.prompt), Prompt(None, len(request.prompt) // 3, Edits())
            )
        policy = self._settings.policies[policy_name]
        if not request.may_window:
            policy = policy.without_window()
        large = sum(map(len, request.fields.values())) > _INLINE_BYTES
        try:
            transcript = await _run(
                large, partial(model.reader.read, seed, request.messages, request.template_inputs)
            )
        except BadMessage as error:
            raise invalid(f"messages[{error.index}]", str(error)) from None
        terms = link(transcript.trail.head, _spelled(policy, model.counter.context_tokens))
        forced = self._cuts.along(transcript.chain, terms)
        prompt = await _run(large, partial(model.shaper.shape, transcript, policy, forced))
        return _ChatDraft(transcript.trail, prompt, model, transcript, policy, self._cuts, terms)


@cache
def _spelled(policy: Policy, context_tokens: int) -> bytes:
    return f"{context_tokens} {policy.model_dump_json()}".encode()


async def _run(in_thread: bool, work: Callable[[], T]) -> T:
    return await asyncio.to_thread(work) if in_thread else work()
