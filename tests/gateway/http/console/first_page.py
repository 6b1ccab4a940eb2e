"""Time the console's first page in Chromium, on a ledger that `tests.support.ledger_scale` has filled.

python -m tests.gateway.http.console.first_page FOLDER
"""

import argparse
import os
import statistics
from contextlib import suppress
from pathlib import Path

import psutil

from tests.fakes.engine import FakeEngine
from tests.support.browser import Console, chromium
from tests.support.gateway import RunningGateway
from tests.support.ledger_scale import TENANTS

QUERIES = ["", "?since=all", "?since=all&order=heaviest", f"?since=all&tenant={TENANTS[2]}"]
REPEATS = 5
# From the start of the navigation to the frame after the one in which no panel waits any more.
_STOPWATCH = """
window.drawnMs = new Promise((resolve) => {
  const stop = () => resolve(performance.now());
  const look = () => requestAnimationFrame(document.querySelector("main[aria-busy=false]") ? stop : look);
  look();
});
"""


def cpu_s():
    """By process: this one, which holds the gateway, and the browser's."""
    used = {}
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            used[process.pid] = sum(process.cpu_times()[:2])
    return used


def drawn_s(browser, gateway, query):
    """In a new browser context, so with nothing cached."""
    with Console(browser, gateway.url) as console:
        console.page.add_init_script(_STOPWATCH)
        before = cpu_s()
        console.page.goto(console.url + query)
        took_s = console.page.evaluate("drawnMs") / 1000
        used_s = sum(total_s - before.get(pid, 0) for pid, total_s in cpu_s().items())
        assert console.rows("#misses") and console.bars("#tokens") and not console.errors
        return took_s, used_s, console.tiles()["Calls"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    with (
        FakeEngine() as engine,
        RunningGateway([engine.url], folder, ledger_days=0, health_interval_s=2) as gateway,
        chromium() as browser,
    ):
        gateway.wait_for_replicas()
        for query in QUERIES:
            times_s, used_s, calls = zip(
                *(drawn_s(browser, gateway, query) for _ in range(REPEATS)), strict=True
            )
            figures = f"median {statistics.median(times_s):.2f} s, slowest {max(times_s):.2f} s"
            figures += f", CPU {statistics.mean(used_s):.2f} s, load average {os.getloadavg()[0]:.1f}"
            print(f"/console{query:28} {calls[0]:>10} calls: {figures}", flush=True)


if __name__ == "__main__":
    main()
