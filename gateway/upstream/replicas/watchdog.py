"""Find the faults that health checks do not show, by a replica's progress and by trial calls."""

import asyncio
import time
from contextlib import suppress

import httpx

from gateway.protocol.chunk import error_in
from gateway.protocol.errors import ApiError, ReplicaFailed, from_engine
from gateway.protocol.model_tasks import PASSTHROUGH_PATHS, SAMPLES
from gateway.protocol.passthrough_reply import is_answer
from gateway.protocol.reply import Reply
from gateway.protocol.request import PATHS
from gateway.upstream.replicas.health import Replica
from gateway.upstream.replicas.pace import TIMED_TOKENS
from gateway.upstream.replicas.rendering import said

TRIAL_AGENT = "warmline-trial"
BUSY_STATUSES = (429, 503)
HANGS = "hangs"
_COUNT = "Count from 1 to 100."


def end_stuck_calls(replica: Replica, now_s: float) -> None:
    hang_detector = replica.hang_detector
    if (stuck := hang_detector.take_hung(now_s, replica.outlier_detector.answers)) is not None:
        replica.outlier_detector.eject("it hangs", now_s)
        for flight in stuck:
            flight.abort(HANGS)
    for flight in hang_detector.lost(now_s, replica.busy_calls):
        flight.abort("stopped working on the call")
    for flight in hang_detector.passed_over(now_s, replica.queued_calls, replica.pace.worst_token_s):
        flight.abort("served later calls and never this one")


def needs_trial(replica: Replica, now_s: float) -> bool:
    hang_detector = replica.hang_detector
    return (
        replica.outlier_detector.wants_trial(now_s)
        or hang_detector.is_quiet(now_s)
        or (not replica.queued_calls and hang_detector.has_unexplained_wait(now_s))
    )


async def send_trial(replica: Replica, http: httpx.AsyncClient) -> None:
    """Send the least call that runs the model, unless fresh counters show that there is no need."""
    hang_detector, outlier_detector = replica.hang_detector, replica.outlier_detector
    if not outlier_detector.wants_trial(time.monotonic()):
        await replica.read_counters(http)
        if not needs_trial(replica, time.monotonic()):
            return
    sent_s, may_be_busy = time.monotonic(), True
    if hang_detector.is_quiet(sent_s):
        hang_detector.asked(sent_s)
    try:
        async with asyncio.timeout(hang_detector.trial_limit_s()):
            response = await _send(replica, http)
        may_be_busy = response.status_code in BUSY_STATUSES
        _check(response)
    except (TimeoutError, httpx.HTTPError, ReplicaFailed) as error:
        if not (may_be_busy and hang_detector.is_working(time.monotonic())):
            what = error if isinstance(error, ReplicaFailed) else "gave no answer"
            outlier_detector.trial_failed(f"its calls fail: on a trial call it {what}", time.monotonic())
        await asyncio.sleep(outlier_detector.first_rest_s)
    else:
        hang_detector.answered(sent_s, time.monotonic())
        outlier_detector.trial_passed(time.monotonic())


async def time_decoding(replica: Replica, http: httpx.AsyncClient) -> None:
    """A slow replica gets few calls, and none of them might show that it has recovered."""
    pace, reply = replica.pace, Reply("prompt")
    pace.timed_s = sent_s = time.monotonic()
    with suppress(TimeoutError, httpx.HTTPError, ReplicaFailed, ApiError):
        async with asyncio.timeout(replica.hang_detector.timeouts.unsure_s):
            reply.add((await _send(replica, http, 2 * TIMED_TOKENS)).content)
    if (tokens := reply.output_tokens or 0) >= TIMED_TOKENS:
        pace.observe(f"trial {sent_s}", (time.monotonic() - sent_s) / tokens)


async def _send(replica: Replica, http: httpx.AsyncClient, tokens: int = 1) -> httpx.Response:
    path = replica.trial_path
    prompt = SAMPLES[task] if (task := PASSTHROUGH_PATHS.get(path)) else _prompt(replica, tokens)
    return await http.post(
        replica.server_url + path,
        json={"model": replica.called_model(), **prompt},
        headers={"user-agent": TRIAL_AGENT, **replica.headers},
        timeout=None,
    )


def _prompt(replica: Replica, tokens: int) -> dict[str, object]:
    is_chat = replica.last_path == PATHS["chat"]
    prompt: dict[str, object] = {"messages": [said("user")]} if is_chat else {"prompt": "a"}
    if tokens > 1:
        prompt = {"messages": [{"role": "user", "content": _COUNT}]} if is_chat else {"prompt": _COUNT}
        prompt |= {"ignore_eos": True} if replica.is_vllm else {}
    return prompt | {"max_tokens": tokens}


def _check(response: httpx.Response) -> None:
    try:
        if response.status_code != 200:
            raise from_engine(response.status_code, error_in(response.content), "prompt")
        if (path := response.url.path).endswith(tuple(PATHS.values())):
            Reply("messages" if path.endswith(PATHS["chat"]) else "prompt").add_whole(response.content)
        elif not is_answer(response.content):
            raise ReplicaFailed("sent a malformed reply")
    except ApiError:
        pass  # It dislikes the call, which shows that it reads calls.
