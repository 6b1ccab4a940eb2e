"""A Service as kube-proxy makes it, and clients that stream through it and never retry."""

import asyncio
import itertools
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import httpx

from tests.fakes.background import wait_until
from tests.support.messages import prose, system, user

# It hears of each change up to this late.
_LAG_S = 0.5
_MOST_CALLS, _TURNS = 2000, 12


class Balancer:
    """Deals connections out in turn over the Service's ready endpoints, and never moves or retries one."""

    url = "http://127.0.0.1:8000"

    def __init__(self, cluster, namespace, service):
        selector = f"labelSelector=kubernetes.io/service-name={service}"
        path = f"/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices?{selector}"
        self._slices = lambda: cluster.get(path)["items"]
        self._addresses, self._turns, self._stopping = [], itertools.count(), threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    def __enter__(self):
        self._thread.start()
        wait_until(lambda: self._addresses)
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    async def _serve(self):
        server = await asyncio.start_server(self._forward, "127.0.0.1", 8000)
        while not self._stopping.is_set():
            slices = await asyncio.to_thread(self._slices)
            endpoints = [endpoint for each in slices for endpoint in each.get("endpoints") or ()]
            self._addresses = sorted(e["addresses"][0] for e in endpoints if e["conditions"]["ready"])
            await asyncio.sleep(_LAG_S)
        server.close()

    async def _forward(self, from_client, to_client):
        with suppress(OSError, ZeroDivisionError):
            address = self._addresses[next(self._turns) % len(self._addresses)]
            from_pod, to_pod = await asyncio.open_connection(address, 8000)
            await asyncio.gather(_copy(from_client, to_pod), _copy(from_pod, to_client))
        to_client.close()


async def _copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
    writer.close()


class Call(NamedTuple):
    conversation: str
    replica: str | None = None
    fault: str | None = None
    input_tokens: int = 0
    cached_tokens: int = 0


@contextmanager
def streaming(url, key, model, clients, output_tokens):
    """Yields the list of calls, which grows. Half of the clients keep their connection."""
    calls, stopping = [], threading.Event()

    def converse(number):
        headers = {"x-api-key": key, "connection": "close" if number % 2 else "keep-alive"}
        with httpx.Client(base_url=url, headers=headers, timeout=300, trust_env=False) as http:
            for turn in itertools.takewhile(lambda _: not stopping.is_set(), range(_MOST_CALLS)):
                if turn % _TURNS == 0:
                    name = f"{number}-{turn}"
                    messages = [system(prose(1000, "rules"))]
                messages.append(user(f"{name} asks {turn}: {prose(200, f'{name} {turn}')}"))
                body = {"model": model, "messages": messages, "max_tokens": output_tokens}
                try:
                    calls.append(_stream(http, name, body))
                except (httpx.HTTPError, AssertionError) as fault:
                    calls.append(Call(name, fault=repr(fault)))
                    time.sleep(0.2)

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(converse, number) for number in range(clients)]
        try:
            yield calls
        finally:
            stopping.set()
    for each in running:
        each.result()


def _stream(http, name, body):
    whole = {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    response = http.post("/v1/chat/completions", json=body | whole)
    events = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
    assert events[-1:] == ["[DONE]"], (response.status_code, response.text[-300:])
    *chunks, last = map(json.loads, events[:-1])
    usage = last["usage"]
    assert usage["completion_tokens"] == body["max_tokens"], usage
    text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
    body["messages"].append({"role": "assistant", "content": text})
    cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Call(name, response.headers["x-warmline-replica"], None, usage["prompt_tokens"], cached_tokens)
