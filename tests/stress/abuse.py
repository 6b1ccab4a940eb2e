"""Send a gateway process the worst requests within its limits and past them, while a stream runs beside them.

python -m tests.stress.abuse [WORD] [--max-pause-s N]     WORD picks the cases with it in their names

Each line has the answers, the time taken, the stream's longest pause and the gateway's peak memory (Linux).
It exits with 1 if an answer is not one that the limits promise, or if the stream breaks or pauses too long.
"""

import argparse
import gzip
import json
import resource
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from gateway.protocol.compression import zstd
from tests.fakes.background import wait_until
from tests.fakes.stub import Stub
from tests.support.messages import assistant, prose, tool_round, user
from tests.support.processes import gateway_process
from tests.support.sockets import (
    CHAT,
    DIALECTS,
    MESSAGES,
    RESPONSES,
    connect,
    head,
    request_for,
    response_on,
    whole,
)

MB = 2**20
KEYS = "{" + ",".join(f'"{n:x}":0' for n in range(240_000)) + "}"
DEEP = '{"a":0,"b":' * 900 + KEYS + "}" * 900


def _with(path, value, messages=None, **fields):
    """A request in which the string VALUE stands for that JSON."""
    body = json.dumps(request_for(path, messages or [user("hi")], **fields))
    body = body.replace('"VALUE"', value).encode()
    return head(path, len(body)) + body


def _empties(megabytes):
    return "[" + "[]," * (megabytes * MB // 3) + "0]"


def _called_with(arguments):
    messages = [user("hi"), *tool_round("ok")]
    messages[1]["tool_calls"][0]["function"]["arguments"] = arguments
    return whole(CHAT, request_for(CHAT, messages))


def _result(text):
    return whole(CHAT, request_for(CHAT, [user("hi"), *tool_round(text)]))


def _history(path, count, chars):
    say = [user, assistant]
    return whole(
        path, request_for(path, [say[n % 2](f"{n} {prose(chars, n % 7)}") for n in range(count - 1)])
    )


REQUESTS = {
    "ordinary: 5,000 messages in 4 MB": lambda: _history(CHAT, 5000, 800),
    "within: 50,000 messages, chat": lambda: _history(CHAT, 50_000, 1),
    "within: 50,000 messages, Responses": lambda: _history(RESPONSES, 50_000, 2),
    "within: 50,000 messages, Messages": lambda: _history(MESSAGES, 50_000, 3),
    "within: 160,000 parts of one message": lambda: whole(
        MESSAGES, request_for(MESSAGES, [user([{"type": "text", "text": ""}] * 160_000)])
    ),
    "within: a tool 200 deep with 240,000 keys": lambda: _with(
        CHAT,
        '{"a":0,"b":' * 200 + KEYS + "}" * 200,
        tools=[{"type": "function", "function": {"name": "f", "parameters": "VALUE"}}],
    ),
    "within: arguments 900 deep with 240,000 keys": lambda: _called_with(DEEP),
    "within: arguments of 6 MB of empty arrays": lambda: _called_with(_empties(6)),
    "within: a result 900 deep with 240,000 keys": lambda: _result(DEEP),
    "within: a result of 6 MB of empty arrays": lambda: _result(_empties(6)),
    "past: 30 MB of backslashes, cut short": lambda: head(CHAT, 30 * MB) + b'{"a":"' + b"\\" * (30 * MB - 6),
    "past: 1 GB": lambda: head(CHAT, 2**30),
    "past: 30 MB of empty arrays": lambda: _with(CHAT, _empties(30), extra="VALUE"),
    "past: 240,000 fields": lambda: head(CHAT, len(KEYS)) + KEYS.encode(),
    "past: 240,000 messages": lambda: whole(CHAT, request_for(CHAT, [{}] * 240_000)),
    "past: 400,000 levels": lambda: _with(CHAT, "[" * 400_000 + "]" * 400_000, extra="VALUE"),
    "past: a header of 10 MB": lambda: head(CHAT, 0, "x: " + "a" * 10 * MB),
}


def ask(sent, url):
    with connect(url, sent) as sock:
        sock.settimeout(300)
        return {response_on(sock).status: 1}


def open_streams(count, manner, url, **more):
    with ExitStack() as stack:
        paths = [DIALECTS[n % 3] for n in range(count)]
        fields = [request_for(p, [user(f"{manner} {n}")], stream=True, **more) for n, p in enumerate(paths)]
        socks = [stack.enter_context(connect(url, whole(*call))) for call in zip(paths, fields, strict=True)]
        statuses = Counter(response_on(sock).status for sock in socks)
        time.sleep(3)
        return dict(statuses)


def hoard(count, size_bytes, url):
    """Bodies that lack only their last byte."""
    statuses, sent = Counter(), head(CHAT, size_bytes) + b" " * (size_bytes - 1)
    with ExitStack() as stack:
        for sock in [stack.enter_context(connect(url, sent)) for _ in range(count)]:
            sock.settimeout(0.01)
            try:
                statuses[response_on(sock).status] += 1
            except TimeoutError:
                statuses["held"] += 1
    return dict(statuses)


def expand(count, megabytes, url):
    """Compressed bodies, gzip and zstd in turn, that are mostly white space."""
    small, spaces, requests = json.dumps(request_for(CHAT)).encode(), b" " * MB, []
    for name, compress in (("gzip", gzip.compress), ("zstd", zstd.compress)):
        body = compress(small) + compress(spaces) * megabytes
        requests.append(head(CHAT, len(body), f"content-encoding: {name}") + body)
    with ExitStack() as stack:
        socks = [stack.enter_context(connect(url, requests[n % 2])) for n in range(count)]
        return dict(Counter(response_on(sock).status for sock in socks))


# By name: what is sent, and each set of answers that is right for it.
CROWDS = {
    "crowd: 48 compressed bodies of 1 GB": (partial(expand, 48, 1000), [{413}]),
    "crowd: 48 compressed bodies of 31 MB": (partial(expand, 48, 31), [{200}, {200, 429}]),
    "crowd: 30 stalled readers of endless answers": (partial(open_streams, 30, Stub.FLOOD), [{200}]),
    "crowd: 2,000 open streams": (partial(open_streams, 2000, Stub.WAIT), [{200}]),
    "crowd: 5,500 open streams": (partial(open_streams, 5500, Stub.WAIT), [{200, 429}]),
    "crowd: 150 open streams of 4 MB": (partial(open_streams, 150, Stub.WAIT, padding="a" * 4 * MB), [{200}]),
    "crowd: 48 unfinished bodies of 32 MB": (partial(hoard, 48, 32 * MB), [{"held", 429}]),
}


def _case(name):
    if name in CROWDS:
        return CROWDS[name]
    return partial(ask, REQUESTS[name]()), [{400}, {413}, {431}] if name.startswith("past") else [{200}]


@contextmanager
def stream_beside(url):
    pauses_s, stopping = [], threading.Event()

    def listen(sock):
        while not stopping.is_set():
            since_s = time.monotonic()
            assert sock.recv(MB), "the stream was cut off"
            pauses_s.append(time.monotonic() - since_s)

    ticking = whole(CHAT, request_for(CHAT, [user(Stub.TICK)], stream=True))
    with connect(url, ticking) as sock, ThreadPoolExecutor(1) as pool:
        sock.recv(MB)
        listener = pool.submit(listen, sock)
        wait_until(lambda: pauses_s)
        try:
            yield pauses_s
        finally:
            stopping.set()
            listener.result()


def faults_in(name, gateway, max_pause_s):
    work, right_answers = _case(name)
    status = Path(f"/proc/{gateway.process.pid}/status")
    status.with_name("clear_refs").write_text("5")
    before_mb = gateway.rss_mb()
    wait_until(lambda: gateway.process.num_fds() < 100)
    with stream_beside(gateway.url) as pauses_s:
        since_s = time.monotonic()
        answers = work(gateway.url)
        took_s = time.monotonic() - since_s
    peak_mb = int(status.read_text().partition("VmHWM:")[2].split()[0]) // 1024
    print(
        f"{name}: {answers} in {took_s:.2f} s, pause {max(pauses_s):.2f} s, {before_mb} to {peak_mb} MB",
        flush=True,
    )
    if set(answers) not in right_answers:
        yield f"{name}: the answers were {answers}"
    if max(pauses_s) > max_pause_s:
        yield f"{name}: the stream paused for {max(pauses_s):.2f} s"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("word", nargs="?", default="")
    parser.add_argument("--max-pause-s", type=float, default=2)
    options = parser.parse_args()
    if not (names := [name for name in REQUESTS | CROWDS if options.word in name]):
        parser.error(f"no case has {options.word!r} in its name")
    with tempfile.TemporaryDirectory() as folder, Stub() as engine:
        most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        # The gateway starts with the limit that most shells give.
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, most_files))
        with gateway_process(Path(folder), [engine.url]) as gateway:
            resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
            faults = [fault for name in names for fault in faults_in(name, gateway, options.max_pause_s)]
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
