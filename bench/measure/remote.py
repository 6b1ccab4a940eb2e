"""Servers that are running already: routers or gateways by URL, and the engines behind them."""

import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import httpx

from bench.errors import BenchError
from bench.measure.arms import CACHE_OFF, NAMES, NEW_SALTS, WARMLINE, Arm, direct_arms
from bench.measure.counters import Counters
from bench.measure.options import Options
from bench.measure.play import Instruments
from bench.measure.target import Target, counted, engine_version, http_client
from gateway.upstream.replicas.ranks import split_rank
from serving.dcgm_meter import DcgmMeter
from serving.gpu_meter import GpuMeter
from serving.hardware import find_gpus
from serving.meters import Meter

_NAMED = re.compile(r"(?:([\w.-]{1,24})=)?(.*)", re.DOTALL)


def remote_targets(options: Options) -> Generator[Target]:
    routers, engines = _routers(options.urls), [base_url(url) for url in options.replica_urls]
    with http_client(options.api_key) as http, _meter(options) as (meter, gpu_names):
        counters = Counters(http, engines) if engines else _own_counters(http, list(routers.values()))
        replicas = list(counters.replicas()) if counters and engines else []
        arms, urls = options.chosen(_arms(replicas, routers, options.policy)), [*replicas, *routers.values()]
        notes = [NEW_SALTS] if any(arm.defeats_cache for arm in arms) else []
        if not counters:
            notes.append("Prefill seconds are left out: name each engine with --replica URL to have them.")
        if not meter:
            notes.append("GPU seconds, joules and cost are left out: give --gpu or --dcgm to have them.")
        yield Target(
            arms=arms,
            urls=urls,
            model=next(iter(options.arguments), None),
            instruments=Instruments(counters, meter),
            engine=f"a running server ({engine_version(http, urls[0])})",
            hardware=counted(gpu_names) or "hardware that the bench cannot see",
            replicas=len(replicas) or None,
            gpus=len(gpu_names) or None,
            on_cpu=False,
            notes=notes,
        )


def _arms(replicas: Sequence[str], routers: Mapping[str, str], policy: str | None) -> list[Arm]:
    headers = {"x-warmline-policy": policy} if policy else {}
    return [
        Arm(CACHE_OFF, replicas or list(routers.values())[:1], defeats_cache=True),
        *(direct_arms(replicas) if replicas else []),
        *(Arm(name, [url], headers=headers) for name, url in routers.items()),
    ]


def base_url(text: str) -> str:
    """It may end in `#rank=N`, as the gateway's names for replicas do."""
    server, _ = split_rank(text)
    try:
        url = httpx.URL(server)
    except httpx.InvalidURL as error:
        raise BenchError(f"{text!r} is not a URL: {error}") from None
    if url.userinfo or url.query or "#" in server:
        raise BenchError("a URL takes only scheme, host, port, path and #rank=N; a key goes in --api-key")
    if url.scheme not in ("http", "https") or not url.host:
        raise BenchError(f"{text!r} is not a URL: start it with http:// or https://")
    return server.rstrip("/").removesuffix("/v1") + text.removeprefix(server)


def _routers(given: Sequence[str]) -> dict[str, str]:
    """Each is `URL` or `NAME=URL`. A name that does not vary with the address lets reports be compared."""
    routers: dict[str, str] = {}
    for number, text in enumerate(given, 1):
        match = _NAMED.fullmatch(text)
        assert match
        name = match[1] or ("url" if len(given) == 1 else f"url-{number}")
        if name in routers or (name in NAMES and name != WARMLINE):
            raise BenchError(f"--url: another arm is named {name!r}")
        routers[name] = base_url(match[2])
    return routers


def _own_counters(http: httpx.Client, urls: Sequence[str]) -> Counters | None:
    """A lone URL may be vLLM itself."""
    if len(urls) == 1:
        with suppress(BenchError):
            (counters := Counters(http, urls)).read()
            return counters
    return None


@contextmanager
def _meter(options: Options) -> Iterator[tuple[Meter | None, list[str]]]:
    if options.dcgm_urls:
        with DcgmMeter([base_url(url) for url in options.dcgm_urls], options.gpus) as dcgm:
            yield dcgm, dcgm.gpu_names
    elif options.gpus:
        here = {name: gpu for gpu in find_gpus() for name in (gpu.selector, gpu.uuid)}
        if unknown := [name for name in options.gpus if name not in here]:
            raise BenchError(f"--gpu: NVML shows no GPU {unknown[0]!r} on this machine")
        gpus = {here[name].uuid: here[name].name for name in options.gpus}
        with GpuMeter(gpus) as nvml:
            yield nvml, list(gpus.values())
    else:
        yield None, []
