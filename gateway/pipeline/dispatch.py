"""The second half of the request path: place a prompt and relay the answer, again if need be."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from msgspec import Raw

from gateway.cluster.admission import Admission
from gateway.pipeline.accounts import Accountant, removal_fields
from gateway.pipeline.call import Call
from gateway.pipeline.hosted import HostedCall
from gateway.pipeline.relay import Hooks, read_whole, relay
from gateway.pipeline.scheduling import outcome_of, scheduling_request
from gateway.pipeline.text_only import OPENING, TextAnswer
from gateway.prompt.capabilities import BUDGET_FIELD
from gateway.prompt.fitting import CONTINUE
from gateway.protocol.errors import (
    ApiError,
    ContextOverflow,
    ReplicaDeclined,
    ReplicaFailed,
    ReplicaUnreachable,
    unavailable,
)
from gateway.protocol.message import role_of
from gateway.protocol.removal import overflow_advice
from gateway.protocol.reply import Reply
from gateway.protocol.request import PATHS
from gateway.schedule.ticket import Lease
from gateway.upstream.attempt import Attempt
from gateway.upstream.client import Response, Upstream
from gateway.upstream.fleet import Fleet
from gateway.upstream.replicas.health import Replica

log = logging.getLogger(__name__)

T = TypeVar("T")
Take = Callable[[Call, Lease, Response], Awaitable[T]]

# A request that crashes engines must not be offered to all of them.
_MAX_FAILED_REPLICAS = 3
_NOT_VLLM = ReplicaUnreachable("is not vLLM")
_WHOLE = {"stream": None, "stream_options": None}
_NO_TOOLS = {"tool_choice": Raw(b'"none"')}
_CONTINUED = {"continue_final_message": True, "add_generation_prompt": False}


@dataclass(frozen=True, slots=True)
class Dispatcher:
    fleet: Fleet
    upstream: Upstream
    admission: Admission
    accountant: Accountant
    # Told of the replica that each call is about to use.
    on_placed: Callable[[Call, str], None]

    async def deliver(self, call: Call) -> None:
        try:
            await self._deliver(call)
        except ContextOverflow as overflow:
            if call.request.dialect != "chat":
                raise
            raise await _explained(overflow, call) from None
        await call.builder.served(call.attempts[-1].reply.input_tokens or 0)

    async def _deliver(self, call: Call) -> None:
        trip = call.builder.prompt.trip
        is_guarded = bool(trip and trip.enforced)
        if hosted := self.fleet.hosted.get(call.request.model):
            await self._deliver_hosted(HostedCall(self.upstream.providers, hosted, call), is_guarded)
        elif is_guarded:
            await self._deliver_text(call)
        else:
            await self._with_retries(call, self._relay, {})

    async def _deliver_hosted(self, hosted_call: HostedCall, is_guarded: bool) -> None:
        call = hosted_call.call
        if not is_guarded:
            return await hosted_call.with_retries(partial(self._relay, call, None), call.request.stream, {})
        read, names = partial(_read, call, None), call.request.tool_names
        answer = TextAnswer(await hosted_call.with_retries(read, False, {}), names)
        await self.accountant.on_first_token(call)
        # Not at first, since at Anthropic a new tool choice costs the cached history.
        if not answer.is_whole:
            with suppress(ApiError):
                answer = TextAnswer(await hosted_call.with_retries(read, False, _NO_TOOLS), names)
        return await self._send_text(call, answer)

    async def _deliver_text(self, call: Call) -> None:
        """The answer is read whole, because what has been streamed cannot be taken back."""
        names = call.request.tool_names
        answer = TextAnswer(await self._with_retries(call, _read, _WHOLE), names)
        await self.accountant.on_first_token(call)
        if not answer.is_whole and self.fleet.replicas[call.attempts[-1].replica].is_vllm:
            with suppress(ApiError):
                body = await self._with_retries(call, _read, _WHOLE, OPENING)
                answer = TextAnswer(body, names, OPENING)
        await self._send_text(call, answer)

    async def _send_text(self, call: Call, answer: TextAnswer) -> None:
        call.answer = answer.messages()
        await answer.send(call.request, call.client, await self.accountant.closing_fields(call))

    async def _relay(self, call: Call, lease: Lease | None, response: Response) -> None:
        async def on_output() -> None:
            if lease:
                lease.prefilled()
            call.attempts[-1].output_s = time.monotonic()
            await self.accountant.on_first_token(call)

        hooks = Hooks(on_output, partial(self.accountant.closing_fields, call), removal_fields(call))
        await relay(call.request, response, call.attempts[-1].reply, call.client, hooks)

    async def _with_retries(
        self, call: Call, take: Take[T], changes: Mapping[str, Any], opening: str = ""
    ) -> T:
        needs_vllm = call.request.salted or bool(opening)
        while True:
            if opening:
                call.failures |= {
                    url: _NOT_VLLM for url, r in self.fleet.replicas.items() if r.cards and not r.is_vllm
                }
            lease = await self._place(call)
            replica = self.fleet.replicas[lease.replica]
            streamed = call.request.stream and "stream" not in changes
            reply = Reply(call.request.prompt_field)
            attempt = Attempt(lease.replica, call.builder.prompt, reply, streamed, lease.other_calls)
            attempt.reach = lease.reach
            call.begin(attempt)
            try:
                # Such a server can have taken its URL while the call waited for its place.
                if needs_vllm and not replica.is_vllm:
                    attempt.accepted = False
                    raise ReplicaUnreachable("is not vLLM")
                body = _body(call, changes, opening, replica)
                result = await self._try(call, body, partial(take, call, lease))
                self._blame(call)
                return result
            except ContextOverflow as overflow:
                # One call's wish for a long answer must not cut the history of every later call.
                call.output_to_fit = (
                    overflow.counts_output and call.request.dialect == "chat" and not call.output_to_fit
                )
                if call.client.streaming or not (call.output_to_fit or await call.builder.cut_deeper()):
                    raise
            except ApiError as refusal:
                if not _withdraw_budget(call, refusal):
                    raise
            except ReplicaFailed as failure:
                self._note_failure(call, lease.replica, failure)
            finally:
                attempt.ended_s = time.monotonic()
                if call.request.dialect == "chat" and reply.counts_reasoning is not None:
                    replica.counts_reasoning = reply.counts_reasoning
                self.admission.leave(lease, outcome_of(call, attempt, replica))

    async def _place(self, call: Call) -> Lease:
        model, call_node, previous = call.request.model, call.identity.call_node, call.identity.previous
        if previous and previous.fingerprint.model != model and not call.attempts:
            call_node.replica, call_node.prompt_tokens = previous.homes.get(model), 0
        # Clients compact at an overflow that comes as a status, and not at one inside a stream.
        may_open = call.request.stream and call.builder.prompt.tokens <= call.model.offered_tokens
        keep_alive, since_s = call.client.keep_alive if may_open else None, time.monotonic()
        try:
            lease = await self.admission.enter(
                scheduling_request(call), partial(self._replicas, call), keep_alive
            )
        finally:
            call.waited_s += time.monotonic() - since_s
        call_node.replica, call_node.prompt_tokens = lease.replica, call.builder.prompt.tokens
        self.on_placed(call, lease.replica)
        return lease

    def _replicas(self, call: Call) -> list[str]:
        model = call.request.model
        replicas = [
            url for url in self.fleet.replicas_for(model, call.request.salted) if url not in call.failures
        ]
        reached = [
            failure for failure in call.failures.values() if not isinstance(failure, ReplicaUnreachable)
        ]
        if reached and (call.client.streaming or not replicas or len(reached) >= _MAX_FAILED_REPLICAS):
            raise ApiError(502, f"The call failed: the engine {reached[-1]}.", code="replica_failed")
        if not replicas:
            raise unavailable(f"No replica of `{model}` is up.")
        return replicas

    async def _try(self, call: Call, body: bytes, take: Callable[[Response], Awaitable[T]]) -> T:
        attempt = call.attempts[-1]
        try:
            async with self.upstream.post(attempt, PATHS[call.request.dialect], body) as response:
                return await take(response)
        except (ApiError, ReplicaFailed):
            attempt.accepted = attempt.reply.has_output or attempt.reply.input_tokens is not None
            raise

    def _note_failure(self, call: Call, replica: str, failure: ReplicaFailed) -> None:
        # A copy, since the traceback would tie the call and its body into a cycle.
        call.failures[replica], call.output_to_fit = type(failure)(*failure.args), False
        if not isinstance(failure, ReplicaUnreachable):
            log.warning("replica %s %s", replica, failure)

    def _blame(self, call: Call) -> None:
        """A failure may be the request's doing. Once another replica has served it, it was not."""
        for attempt in call.attempts[:-1]:
            failure = call.failures.get(attempt.replica)
            if failure and attempt.ended_s and not isinstance(failure, ReplicaUnreachable | ReplicaDeclined):
                outlier_detector = self.fleet.replicas[attempt.replica].outlier_detector
                outlier_detector.blamed(f"its calls fail: it {failure}", attempt.ended_s, time.monotonic())


async def _explained(overflow: ContextOverflow, call: Call) -> ContextOverflow:
    translator, context_tokens = call.client.translator, call.model.offered_tokens
    advice = overflow_advice(
        await call.builder.would_fit_if_cut(),
        translator.cut_request if translator else None,
        call.request.truncation == "disabled",
    )
    explained = ContextOverflow(f"{overflow.message}\n{advice}", "messages")
    if call.builder.prompt.tokens > context_tokens:
        explained.sizes = f"{call.builder.prompt.tokens} tokens > {context_tokens} maximum. "
    return explained


async def _read(call: Call, _: Lease | None, response: Response) -> bytes:
    body = await read_whole(response, call.attempts[-1].reply)
    call.attempts[-1].output_s = time.monotonic()
    return body


def _withdraw_budget(call: Call, refusal: ApiError) -> bool:
    """Whether the engine refused a budget for thinking that the gateway added, as without a reasoning parser.

    Clients send one unasked, so the call goes on without it, and so do later ones.
    """
    fields, translator = call.request.fields, call.client.translator
    is_named = refusal.param == BUDGET_FIELD or refusal.message.startswith(BUDGET_FIELD)
    if not (is_named and translator and BUDGET_FIELD in fields.keys() - call.as_sent.fields.keys()):
        return False
    call.request = replace(call.request, fields={k: v for k, v in fields.items() if k != BUDGET_FIELD})
    call.model.capabilities = replace(call.model.capabilities, budgets=False)
    translator.ignored.add("thinking.budget_tokens")
    return True


def _body(call: Call, changes: Mapping[str, Any], opening: str, replica: Replica) -> bytes:
    """`opening` is the start of the answer, for the model to go on from."""
    fields = {**call.builder.prompt.changed_fields, **changes, **_ending(call, opening)}
    if call.output_to_fit:
        # The answer's limit is then what the context leaves.
        fields |= {"max_tokens": None, "max_completion_tokens": None}
    if not replica.is_vllm and "cache_salt" not in call.as_sent.parameters:
        fields["cache_salt"] = None
    return call.request.upstream_body(fields, _usage_options(call, replica))


def _ending(call: Call, opening: str) -> dict[str, Any]:
    """The fields for a prompt that the gateway ends with a message from the assistant."""
    request, capabilities = call.request, call.model.capabilities
    messages = call.builder.prompt.messages or request.messages
    if opening:
        begun = [*messages, {"role": "assistant", "content": opening}]
        if capabilities.continues:
            return {"messages": begun, **_CONTINUED}
        return {"messages": [*begun, CONTINUE], **dict.fromkeys(_CONTINUED)}
    if not (request.translated and messages and role_of(messages[-1]) == "assistant"):
        return {}
    is_begun = request.fields.get("continue_final_message") == Raw(b"true")
    if capabilities.continues if is_begun else "answer_last" not in capabilities.refused:
        return {}
    if is_begun and call.client.translator:
        call.client.translator.ignored.add("prefill")
    return {"messages": [*messages, CONTINUE], **dict.fromkeys(_CONTINUED)}


def _usage_options(call: Call, replica: Replica) -> tuple[str, ...]:
    """Running usage counts a stream that is stopped halfway. With a reasoning parser, though, vLLM then goes
    over the whole answer again for each chunk.
    """
    if not replica.is_vllm:
        return ()
    has_parser = replica.counts_reasoning
    if has_parser is None:
        has_parser = call.model.capabilities.reasons
    if has_parser and call.request.dialect == "chat":
        return ("include_usage",)
    return "include_usage", "continuous_usage_stats"
