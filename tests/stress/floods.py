"""One tenant's 20 KB calls, alone and beside another tenant's floods. The gateway is a process of its own.

python -m tests.stress.floods [--engine-ms N] [--max-ratio X]

The engine is a stub with a cache of 100,000 tokens, which takes that long over any call.
It exits with 1 if one of the first tenant's calls fails, if a flood makes their median more than X times as
slow, or if a flood gets a server error.
"""

import argparse
import asyncio
import itertools
import json
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import aiohttp
from aiohttp import web

from bench.overhead import stub
from tests.fakes.template import MODEL
from tests.support.messages import assistant, prose, user
from tests.support.processes import Child, gateway_process

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
KEYS = {name: f"{name}-0123456789abcdef" for name in ("other", "flood", "limited")}
_ROUNDS = 5


def _history(number):
    text = prose(2000, number)
    return [(assistant if n % 2 else user)(f"{number} {n} {text}") for n in range(2001)]


# By name: whose it is, its path, and the bodies that are sent at once.
FLOODS = {
    "eight new histories of 4 MB": (
        "flood",
        CHAT,
        lambda r: [{"messages": _history(8 * r + n)} for n in range(8)],
    ),
    "eight requests of 10,000 prompts with n of 128": (
        "flood",
        COMPLETIONS,
        lambda _: [{"prompt": ["Count to ten."] * 10_000, "n": 128}] * 8,
    ),
    "forty calls past a token limit": (
        "limited",
        CHAT,
        lambda r: [{"messages": [user(f"{r} {n}")], "max_tokens": 2000} for n in range(40)],
    ),
    "eight calls with n of 128": (
        "flood",
        CHAT,
        lambda r: [{"messages": [user(f"{r} {n}")], "n": 128, "max_tokens": 1280} for n in range(8)],
    ),
}


async def _faults(url, max_ratio):
    numbers, text, faults = itertools.count(), prose(20_000, 0), []

    async def post(tenant, path, body):
        began_s = time.monotonic()
        async with session.post(url + path, data=body, headers={"x-api-key": KEYS[tenant]}) as response:
            await response.read()
        return response.status, time.monotonic() - began_s

    async def probe():
        body = json.dumps({"model": MODEL, "messages": [user(f"{next(numbers)} {text}")]})
        status, took_s = await post("other", CHAT, body)
        assert status == 200
        return took_s

    async with aiohttp.ClientSession() as session:
        for name, (tenant, path, make) in FLOODS.items():
            alone_s, beside_s, statuses = [], [], Counter()
            for number in range(_ROUNDS):
                bodies = [json.dumps({"model": MODEL, **body}).encode() for body in make(number)]
                alone_s += [await probe() for _ in range(10)]
                flood = asyncio.gather(*(post(tenant, path, body) for body in bodies))
                beside_s.append(await probe())
                while not flood.done():
                    beside_s.append(await probe())
                statuses.update(status for status, _ in await flood)
            figures = {"alone_ms": median(alone_s), "beside_ms": median(beside_s), "worst_ms": max(beside_s)}
            shown = {key: round(1000 * seconds, 1) for key, seconds in figures.items()}
            ratio = round(median(beside_s) / median(alone_s), 2)
            print(json.dumps({"flood": name, **shown, "ratio": ratio, "answers": statuses}), flush=True)
            if ratio > max_ratio:
                faults.append(f"{name}: the other tenant's calls took {ratio} times as long")
            if max(statuses) >= 500:
                faults.append(f"{name}: the answers were {dict(statuses)}")
    return faults


def _serve(port, engine_ms):
    @web.middleware
    async def slowly(request, handler):
        await asyncio.sleep(engine_ms / 1000)
        return await handler(request)

    stub._KV_TOKENS = 100_000
    (app := stub.Stub(MODEL, 32_768).app()).middlewares.append(slowly)
    web.run_app(app, host="127.0.0.1", port=port, access_log=None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--engine-ms", type=int, default=12)
    parser.add_argument("--max-ratio", type=float, default=3)
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        _serve(options.serve, options.engine_ms)
    else:
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            words = ["tests.stress.floods", "--engine-ms", options.engine_ms, "--serve"]
            engine = stack.enter_context(Child(lambda port: [*words, port], "/health", folder / "engine.log"))
            keys = ",".join(f"{tenant}:{key}" for tenant, key in KEYS.items())
            gateway = gateway_process(
                folder, [engine.url], keys=keys, tenants__limited__tokens_per_minute=1000
            )
            faults = asyncio.run(_faults(stack.enter_context(gateway).url, options.max_ratio))
        sys.exit("\n".join(faults) or None)
