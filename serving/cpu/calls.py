"""One generation call: its choices go to the engine, and their steps come back as an HTTP response."""

import asyncio
from collections.abc import AsyncIterator

from fastapi import Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic_core import to_json

from serving.cpu.choice import Choice, Step
from serving.cpu.engine import Engine
from serving.cpu.errors import ApiError, engine_failed
from serving.cpu.model import SAMPLING_FIELDS, Model
from serving.cpu.prompts import output_tokens
from serving.cpu.replies import Reply
from serving.cpu.sampling import Sampler
from serving.cpu.schema import Generation


def plan_choices(body: Generation, prompts: list[list[int]], model: Model) -> list[Choice]:
    sampling = model.sampling_defaults | body.model_dump(include=set(SAMPLING_FIELDS), exclude_none=True)
    stop_token_ids = frozenset(body.stop_token_ids or ())
    return [
        Choice(
            index=index,
            prompt_ids=prompt_ids,
            max_tokens=output_tokens(*body.output_limit(), len(prompt_ids), model.prompts.context_tokens),
            sampler=Sampler(
                **sampling, seed=None if body.seed is None else body.seed + index, prompt_ids=prompt_ids
            ),
            codec=model.prompts.codec,
            salt=body.cache_salt,
            stop=(body.stop,) if isinstance(body.stop, str) else tuple(body.stop or ()),
            stop_token_ids=stop_token_ids if body.ignore_eos else stop_token_ids | model.eos_token_ids,
            skip_special_tokens=body.skip_special_tokens,
        )
        for index, prompt_ids in enumerate(ids for ids in prompts for _ in range(body.n or 1))
    ]


async def respond(
    request: Request, engine: Engine, choices: list[Choice], reply: Reply, stream: bool
) -> Response:
    if not engine.healthy:
        raise engine_failed(status=503)
    steps = _generate(request, engine, choices)
    if stream:
        return StreamingResponse(_events(reply, steps), media_type="text/event-stream")
    return JSONResponse(reply.body([step async for step in steps]))


async def _generate(request: Request, engine: Engine, choices: list[Choice]) -> AsyncIterator[Step]:
    steps: asyncio.Queue[Step] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    for choice in choices:
        engine.submit(choice, lambda step: loop.call_soon_threadsafe(steps.put_nowait, step))
    # The body has been read, so the only message left is the client's disconnect.
    departure = asyncio.ensure_future(request.receive())
    departure.add_done_callback(lambda _: engine.abort(choices))
    try:
        unfinished = len(choices)
        while unfinished:
            step = await steps.get()
            if step.finish_reason == "error":
                raise engine_failed()
            unfinished -= step.finish_reason is not None
            yield step
    finally:
        departure.cancel()


async def _events(reply: Reply, steps: AsyncIterator[Step]) -> AsyncIterator[bytes]:
    try:
        async for step in steps:
            for chunk in reply.chunks(step):
                yield _event(chunk)
        for chunk in reply.closing_chunks():
            yield _event(chunk)
    except ApiError as error:
        yield _event(error.body)
    yield b"data: [DONE]\n\n"


def _event(data: object) -> bytes:
    return b"data: " + to_json(data) + b"\n\n"
