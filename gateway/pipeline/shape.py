"""The third stage: from a request to a prompt, and to a shorter one if it overflows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import msgspec
from msgspec.structs import replace

from gateway.conversation.prefix_keys import PrefixKeys, link
from gateway.misses.first_calls import HeadDifference
from gateway.misses.places import Texts
from gateway.misses.trace import Trace
from gateway.pipeline.call import Call
from gateway.pipeline.first_call import FirstCall
from gateway.pipeline.identify import History, prepared
from gateway.prompt.composer import Composer, Prompt
from gateway.prompt.fingerprint import PromptFingerprint
from gateway.prompt.guards import tripped
from gateway.prompt.policy import Policy
from gateway.prompt.repair.lessons import EAGER_TOPICS
from gateway.prompt.repair.retention import Retention
from gateway.prompt.repair.stabilise import Known, Stable, as_it_came, stabilise
from gateway.prompt.transcript import Transcript, parameter_marks
from gateway.prompt.window.fold import MAX_FORCED_DEPTH
from gateway.prompt.window.shaper import CutTerms
from gateway.prompt.window.summary import Written
from gateway.state.cuts import ForcedCuts
from gateway.state.learned_repairs import LearnedRepairs
from gateway.state.recent_heads import RecentHeads
from gateway.state.signatures import Signatures
from gateway.upstream.fit import is_in_doubt, is_too_long, may_fit
from gateway.upstream.fleet import Fleet


@dataclass(slots=True)
class PromptBuilder:
    """A request on its way to being a prompt. This kind is a raw prompt, which is never edited."""

    call: Call
    prefix_keys: PrefixKeys
    prompt: Prompt
    texts: Texts
    # Under an observing policy, the prompts that are not sent: its own, and with the eager repairs too.
    shadow: Prompt | None = field(default=None, kw_only=True)
    eager_shadow: Prompt | None = field(default=None, kw_only=True)
    # Of a first call, from a like one.
    difference: HeadDifference | None = field(default=None, kw_only=True)

    @property
    def sent_chars(self) -> int:
        prompt = msgspec.json.decode(self.call.request.fields["prompt"], type=str | list[msgspec.Raw])
        return len(prompt) if isinstance(prompt, str) else 0

    async def shape(self, previous: Trace | None, previous_texts: Texts | None = None) -> None:
        """Stabilise, cap, window and guard the prompt."""

    async def teach(self) -> None:
        """Pass on what a client's call has shown to the tenant's other conversations."""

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
    transcript: Transcript
    policy: Policy
    repairs: LearnedRepairs
    recent: RecentHeads
    signatures: Signatures
    cuts: ForcedCuts
    fleet: Fleet
    output_reserve: float
    # As `shape` left them.
    stable: Stable = field(init=False)
    written: Written = field(init=False)
    # Whether the prompt is whole on the engine's word, against the gateway's count.
    _fits: bool = False
    _known: Known = field(init=False)
    _previous: Trace | None = None
    _taught: Stable | None = None

    @property
    def sent_chars(self) -> int:
        return self.prompt.whole_chars

    async def shape(self, previous: Trace | None, previous_texts: Texts | None = None) -> None:
        call, policy, transcript, seed = self.call, self.policy, self.transcript, self.prefix_keys.seed
        first = None if previous else await FirstCall.of(self.recent, call, transcript)
        lessons = await self.repairs.lessons(seed)
        if first and policy.stabilise:
            await self.repairs.vote(call.tenant, seed, await first.votes(lessons), first.front.scan.shape)
        retention = previous_texts.retention if previous_texts else None
        if retention:
            unique = [each for each in retention.signatures if self.signatures.is_unique(seed, each)]
            retention = retention._replace(signatures=unique)
        max_tokens = call.model.counter.context_tokens * (1 - self.output_reserve)
        known = Known(
            call.at_s, None, retention, None, lessons, call.model.template, max_tokens, call.request.session
        )
        self._known, self._previous = known, previous
        if policy.observe:
            in_force = policy.in_force()
            await self._shape(in_force, known, previous and previous.as_shadow())
            self.shadow, own, policy = self.prompt, self.stable, policy.hands_off()
            if (eager := in_force.eagerly()) != in_force:
                await self._shape(eager, known, previous and previous.as_shadow(is_eager=True))
            self.eager_shadow, retention = self.prompt, self.stable.retention
            votes = [
                vote for vote in self.stable.votes if vote not in own.votes and vote.topic in EAGER_TOPICS
            ]
            self._taught = replace(own, votes=[*own.votes, *votes])
        await self._shape(policy, known, previous)
        stable = self.stable
        if not policy.observe:
            self._taught, retention = stable, stable.retention
        if retention or stable.transcript.head is not transcript.head:
            tools = stable.transcript.head.raw_tools
            self.texts = self.texts._replace(head=stable.placed_head, tools=tools)
            self._keep(retention)
        if first:
            self.difference = await first.difference(stable.transcript)

    async def teach(self) -> None:
        if taught := self._taught:
            for signature in self.texts.retention.signatures if self.texts.retention else ():
                self.signatures.add(self.prefix_keys.seed, signature)
            self.repairs.share_tool_order(self.call.tenant, self.transcript, taught)
            await self.repairs.vote(self.call.tenant, self.prefix_keys.seed, taught.votes, taught.shape)

    async def cut_deeper(self) -> bool:
        if self.stable.edits.retained:
            await self._shape(self.policy, replace(self._known, max_tokens=0), self._previous)
            self._keep(self.stable.retention)
            return True
        chain = self.stable.transcript.chain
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
                await self._remember_cut(self.policy, depth)
                self.prompt = prompt
                return True
        return False

    async def served(self, input_tokens: int) -> None:
        # The operator may have allowed less context than the model has.
        if self._fits and is_too_long(input_tokens, self.call.model):
            await self._remember_overflow(self.policy)

    async def would_fit_if_cut(self) -> bool:
        if self.policy.windowed and self.policy.may_cap and not self.policy.observe:
            return False
        bare = await self._composed(Policy(), {len(self.stable.transcript.chain) - 1: MAX_FORCED_DEPTH})
        return bare.tokens < min(self.prompt.tokens, self.call.model.counter.context_tokens)

    def _keep(self, retention: Retention | None) -> None:
        """For the conversation's next call."""
        sent = self.stable.transcript.raw_history if self.stable.edits.retained else None
        self.texts = self.texts._replace(retention=retention, retained_history=sent)

    async def _shape(self, policy: Policy, known: Known, previous: Trace | None) -> None:
        transcript, fingerprint = self.transcript, previous.fingerprint if previous else None
        if policy.stabilise:
            order = await self.repairs.tool_order(transcript, fingerprint)
            known = replace(known, previous=fingerprint, tool_order=order)
            work = partial(stabilise, transcript, policy, known, self.call.model.reader)
            self.stable = await prepared(self.call.request, work)
        else:
            self.stable = as_it_came(transcript)
        self.written = await self.repairs.written(self.stable.transcript, policy, fingerprint)
        self._fits = False
        self.prompt = await self._composed(policy, {})
        if self.prompt.edits.cuts and self.prompt.edits.retained:
            await self._shape(policy, replace(known, max_tokens=0), previous)
        elif self.prompt.edits.removes and not policy.acts_ahead:
            await self._keep_whole_if_it_fits(policy)

    async def _keep_whole_if_it_fits(self, policy: Policy) -> None:
        transcript = self.stable.transcript
        if is_in_doubt(transcript, self.call.model, self._forced(policy)):
            cut, self._fits = self.prompt, True
            self.prompt = await self._composed(policy, {})
            fields = self.call.request.rendered | self.prompt.changed_fields
            if not await may_fit(self.fleet, transcript, self.call.model, fields):
                self.prompt = cut
                await self._remember_overflow(policy)

    async def _remember_overflow(self, policy: Policy) -> None:
        """As a cut of no depth: later calls then go by the gateway's count, and need not ask again."""
        self._fits = False
        await self._remember_cut(policy, 0)

    async def _remember_cut(self, policy: Policy, depth: int) -> None:
        call, history = self.call, self.stable.transcript.chain[-1]
        await self.cuts.remember(history, self._terms(policy), depth, call.tenant, call.at_s)

    async def _composed(self, policy: Policy, new_cuts: Mapping[int, int]) -> Prompt:
        request, model = self.call.request, self.call.model
        forced = {} if self._fits else {**self._forced(policy), **new_cuts}
        trip = tripped(self.transcript.history, policy, request.tools_are_optional)
        refused = model.capabilities.refused if request.translated else frozenset()
        composer = Composer(model.shaper, model.counter, model.template, refused)
        terms = CutTerms(forced, self._fits, request.kept_tools)
        return await prepared(
            request, partial(composer.compose, self.stable, policy, terms, self.written, trip)
        )

    def _forced(self, policy: Policy) -> dict[int, int]:
        return self.cuts.along(self.stable.transcript.chain, partial(self._terms, policy))

    def _terms(self, policy: Policy) -> bytes:
        """A hash of all else that a forced cut depends on: the head, the policy and the context length."""
        return link(
            self.prefix_keys.family, b"%d %b" % (self.call.model.counter.context_tokens, policy.digest)
        )


@dataclass(frozen=True, slots=True)
class PromptBuilders:
    repairs: LearnedRepairs
    recent: RecentHeads
    signatures: Signatures
    cuts: ForcedCuts
    fleet: Fleet
    output_reserve: float

    def for_call(self, call: Call, history: History, policy: Policy) -> PromptBuilder:
        request, (prefix_keys, texts, transcript) = call.request, history
        if transcript is None:
            bare = PromptFingerprint(request.model, parameter_marks(request.parameters))
            # The size only weighs on placement, so three bytes a token will do.
            return PromptBuilder(call, prefix_keys, Prompt(len(request.prompt) // 3, bare), texts)
        # Clients of the other APIs expect an overflow, and then compact by themselves.
        may_cut = request.truncation or not request.translated or policy.acts_ahead
        if request.truncation == "disabled" or not may_cut:
            policy = policy.whole()
        unshaped = Prompt(0, PromptFingerprint(request.model))
        shared = self.repairs, self.recent, self.signatures, self.cuts, self.fleet, self.output_reserve
        return ChatPromptBuilder(call, prefix_keys, unshaped, texts, transcript, policy, *shared)
