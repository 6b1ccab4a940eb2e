"""The first half of the request path: from a request to a prompt, and to a shorter one if it overflows."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TypeVar

import msgspec

from gateway.cluster.client import ClusterClient
from gateway.cluster.messages import FindEnds, Found
from gateway.conversation.prefix_keys import PrefixKeys, TextBlocks, link, seed_for
from gateway.misses.places import Texts
from gateway.misses.trace import Trace
from gateway.prompt.composer import Composer, Prompt
from gateway.prompt.effort import TooMuchWork, within
from gateway.prompt.fingerprint import PromptFingerprint
from gateway.prompt.guards import tripped
from gateway.prompt.policy import Policy
from gateway.prompt.repair.stabilise import Stable, as_it_came, stabilise
from gateway.prompt.transcript import Inputs, Transcript, parameter_marks
from gateway.prompt.window.fold import MAX_FORCED_DEPTH
from gateway.prompt.window.shaper import CutTerms
from gateway.prompt.window.summary import Written
from gateway.protocol.errors import invalid
from gateway.protocol.message import BadMessage
from gateway.protocol.request import Request
from gateway.state.cuts import ForcedCuts
from gateway.state.learned_repairs import LearnedRepairs
from gateway.upstream.fit import is_in_doubt, is_too_long, may_fit
from gateway.upstream.fleet import Fleet
from gateway.upstream.media import MediaCounter
from gateway.upstream.model import ServedModel

T = TypeVar("T")

# Tokenizing more than this on the event loop would stall other streams.
_INLINE_BYTES = 16_384
# And so would the passes over a request larger than either, even if all of it has been seen before.
_INLINE_BODY_BYTES, _INLINE_MESSAGES = 2**20, 1000


@dataclass(slots=True)
class PromptBuilder:
    """A request on its way to being a prompt. This kind is a raw prompt, which is never edited."""

    request: Request
    prefix_keys: PrefixKeys
    prompt: Prompt
    texts: Texts
    # Under an observing policy, the prompt that is not sent.
    shadow: Prompt | None = field(default=None, kw_only=True)
    began_s: float = field(default_factory=time.time, kw_only=True)

    @property
    def sent_chars(self) -> int:
        prompt = msgspec.json.decode(self.request.fields["prompt"], type=str | list[msgspec.Raw])
        return len(prompt) if isinstance(prompt, str) else 0

    async def shape(self, previous: Trace | None) -> None:
        """Stabilise, cap, window and guard the prompt."""

    async def cut_deeper(self) -> bool:
        """Shorten the prompt after the engine refused it as too long. False when nothing more can go."""
        return False

    async def would_fit_if_cut(self) -> bool:
        """Whether a prompt that may not be cut, and was refused as too long, could have been cut to fit."""
        return False

    async def served(self, input_tokens: int) -> None:
        """The engine has answered, and counted this many."""


@dataclass(slots=True)
class ChatPromptBuilder(PromptBuilder):
    tenant: str
    model: ServedModel
    transcript: Transcript
    policy: Policy
    repairs: LearnedRepairs
    cuts: ForcedCuts
    fleet: Fleet
    # As `shape` left them.
    stable: Stable = field(init=False)
    written: Written = field(init=False)
    # Whether the prompt is whole on the engine's word, against the gateway's count.
    _fits: bool = False

    @property
    def sent_chars(self) -> int:
        return self.prompt.whole_chars

    async def shape(self, previous: Trace | None) -> None:
        policy = self.policy
        if policy.observe:
            await self._shape(policy.in_force(), previous.as_shadow().fingerprint if previous else None)
            self.shadow, policy = self.prompt, policy.hands_off()
        await self._shape(policy, previous.fingerprint if previous else None)
        head = self.stable.transcript.head
        self.texts = self.texts._replace(head=head.raw_messages, tools=head.raw_tools)

    async def cut_deeper(self) -> bool:
        chain = self.transcript.chain
        if not chain or not self.policy.windowed or self.policy.observe:
            return False
        if self._fits:
            await self._remember_overflow(self.policy)
            whole, self.prompt = self.prompt, await self._composed(self.policy, {})
            if self.prompt.window.tokens < whole.window.tokens:
                return True
        for depth in range(1, MAX_FORCED_DEPTH + 1):
            prompt = await self._composed(self.policy, {len(chain) - 1: depth})
            if prompt.window.tokens < self.prompt.window.tokens:
                await self.cuts.remember(
                    chain[-1], self._terms(self.policy), depth, self.tenant, self.began_s
                )
                self.prompt = prompt
                return True
        return False

    async def served(self, input_tokens: int) -> None:
        # The operator may have allowed less context than the model has.
        if self._fits and is_too_long(input_tokens, self.model):
            await self._remember_overflow(self.policy)

    async def would_fit_if_cut(self) -> bool:
        if self.policy.windowed and self.policy.may_cap and not self.policy.observe:
            return False
        bare = await self._composed(Policy(), {len(self.transcript.chain) - 1: MAX_FORCED_DEPTH})
        return bare.tokens < min(self.prompt.tokens, self.model.counter.context_tokens)

    async def _shape(self, policy: Policy, previous: PromptFingerprint | None) -> None:
        transcript = self.transcript
        if policy.stabilise:
            shared = await self.repairs.shared(transcript, previous)
            work = partial(stabilise, transcript, previous, shared, self.model.reader, time.time())
            self.stable = await _run(self.request, work)
            self.repairs.learn(self.tenant, transcript, shared, self.stable)
        else:
            self.stable = as_it_came(transcript)
        self.written = await self.repairs.written(transcript, policy, previous)
        self._fits = False
        self.prompt = await self._composed(policy, {})
        if self.prompt.edits.removes and not policy.acts_ahead:
            await self._keep_whole_if_it_fits(policy)

    async def _keep_whole_if_it_fits(self, policy: Policy) -> None:
        transcript = self.stable.transcript
        if is_in_doubt(transcript, self.model, self.cuts.along(transcript.chain, self._terms(policy))):
            cut, self._fits = self.prompt, True
            self.prompt = await self._composed(policy, {})
            fields = self.request.rendered | self.prompt.changed_fields
            if not await may_fit(self.fleet, transcript, self.model, fields):
                self.prompt = cut
                await self._remember_overflow(policy)

    async def _remember_overflow(self, policy: Policy) -> None:
        """As a cut of no depth: later calls then go by the gateway's count, and need not ask again."""
        self._fits = False
        await self.cuts.remember(self.transcript.chain[-1], self._terms(policy), 0, self.tenant, self.began_s)

    async def _composed(self, policy: Policy, new_cuts: Mapping[int, int]) -> Prompt:
        forced = {**self.cuts.along(self.transcript.chain, self._terms(policy)), **new_cuts}
        trip = tripped(self.transcript.history, policy, self.request.tools_are_optional)
        refused = self.model.capabilities.refused if self.request.translated else frozenset()
        composer = Composer(self.model.shaper, self.model.counter, self.model.template, refused)
        terms = CutTerms({} if self._fits else forced, self._fits, self.request.kept_tools)
        return await _run(
            self.request, partial(composer.compose, self.stable, policy, terms, self.written, trip)
        )

    def _terms(self, policy: Policy) -> bytes:
        """A hash of all else that a forced cut depends on: the head, the policy and the context length."""
        return link(self.prefix_keys.family, b"%d %b" % (self.model.counter.context_tokens, policy.digest))


class PromptReader:
    def __init__(
        self,
        secret: bytes,
        repairs: LearnedRepairs,
        cuts: ForcedCuts,
        cluster: ClusterClient,
        fleet: Fleet,
    ) -> None:
        self._repairs, self._cuts, self._cluster = repairs, cuts, cluster
        self._fleet, self._media = fleet, MediaCounter(fleet)
        self._seed = cache(partial(seed_for, secret))

    async def read(self, tenant: str, request: Request, model: ServedModel, policy: Policy) -> PromptBuilder:
        seed, bare = self._seed(tenant), PromptFingerprint(request.model, parameter_marks(request.parameters))
        if request.dialect == "completions":
            blocks = TextBlocks(seed, request.model, request.prompt)
            found = await self._cluster.ask(FindEnds(blocks.keys, blocks.end), Found)
            prefix_keys = blocks.prefix_keys(found.ends)
            # The size only weighs on placement, so three bytes a token will do.
            return PromptBuilder(
                request, prefix_keys, Prompt(len(request.prompt) // 3, bare), Texts((), (), None, ())
            )
        # Clients of the other APIs expect an overflow, and then compact by themselves.
        cuts_unasked = policy.acts_ahead or not request.translated
        if request.truncation == "disabled" or not (request.truncation or cuts_unasked):
            policy = policy.whole()
        inputs = Inputs(request.model, request.messages, request.tools, request.parameters)
        try:
            transcript = await _run(request, partial(model.reader.read, seed, inputs, policy.volatile))
        except BadMessage as error:
            raise invalid(f"messages[{error.index}]", str(error)) from None
        transcript = await self._media.counted(transcript, request.parameters)
        head = transcript.head.raw_messages
        texts = Texts(head, head, request.tools, transcript.raw_history)
        return ChatPromptBuilder(
            request,
            transcript.prefix_keys,
            Prompt(0, bare),
            texts,
            tenant,
            model,
            transcript,
            policy,
            self._repairs,
            self._cuts,
            self._fleet,
        )


async def _run(request: Request, work: Callable[[], T]) -> T:
    """In place if that is quick, since handing work to a thread costs more than most calls' work."""
    if request.size_bytes <= _INLINE_BODY_BYTES and len(request.messages) <= _INLINE_MESSAGES:
        with suppress(TooMuchWork):
            return within(_INLINE_BYTES, work)
    return await asyncio.to_thread(work)
