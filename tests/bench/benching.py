"""Ways to run the bench inside a test's process."""

import io
from contextlib import contextmanager

from rich.console import Console

from bench.measure.options import Options
from bench.measure.session import Session
from bench.measure.target import http_client
from bench.replay.fleet import running_engines
from bench.replay.trial import Trial
from bench.workloads.model import Call, Workload
from bench.workloads.sizes import CPU_SIZES
from bench.workloads.source import Source
from serving.progress import Progress
from tests.support.messages import requests_in


def source(sizes=CPU_SIZES, context_tokens=131_072, seed=0):
    return Source(sizes, context_tokens, tokens_per_word=1.0, seed=seed)


def session(replicas=(), urls=(), sizes=None, **options):
    given = {"workloads": ["agent"], "small": True, "sizes": sizes or {}} | options
    asked = Options(replica_urls=[engine.url for engine in replicas], urls=urls, **given)
    return Session(asked, Progress(Console(file=io.StringIO())))


def measure(*arguments, **options):
    (bench := session(*arguments, **options)).run(lambda _: None)
    return bench.report


def means(report, name):
    return {each.arm: each.per_turn[name].mean for each in report.results if name in each.per_turn}


def recorded(conversations):
    """A workload of `{"tools": ..., "messages": ...}`, with answers of one token and no pauses."""

    def calls(number):
        tools, messages = conversations[number].get("tools", ()), conversations[number]["messages"]
        return (Call(each, tools, 1, reply=messages[len(each)]) for each in requests_in(messages))

    return Workload("Recorded", "", calls, len(conversations))


@contextmanager
def trial(gateways, engines):
    """A replay through a test's own gateways and fake engines."""
    with http_client() as http:
        yield Trial(running_engines(http, [each.url for each in engines]), [each.url for each in gateways])
