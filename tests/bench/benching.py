"""Ways to run the bench inside a test's process."""

import io

from rich.console import Console

from bench.measure.options import Options
from bench.measure.session import Session
from bench.workloads.sizes import CPU_SIZES
from bench.workloads.source import Source
from serving.progress import Progress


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
