import time

import pytest
from aiohttp import web

from serving import dcgm_meter
from serving.dcgm_meter import DcgmMeter, Reading, usage_of
from serving.errors import ServingError
from serving.meters import Usage
from tests.fakes.background import BackgroundServer, wait_until


def polled(percents, watts=300):
    """An exporter that refreshes each second, polled four times a second."""
    return [
        Reading(second + quarter / 4, percent, None if watts is None else watts * 1000 * second)
        for second, percent in enumerate(percents)
        for quarter in range(4)
    ]


@pytest.mark.parametrize(
    ("readings", "duration_s", "usage"),
    [
        # The first reading is from before the run, and the second covers only part of it.
        (polled([0, 10, 100, 100, 50, 50]), 6, Usage(4.5, 1800)),
        (polled([0, 90, 80, 100, 80, 100], watts=None), 4, Usage(3.6, None)),
        (polled([0, 100, 100]), 3, Usage(None)),
        ([Reading(n / 10, 50, n) for n in range(30)], 3, Usage(None)),
        ([], 3, Usage(None)),
    ],
)
def test_usage_is_the_mean_rate_between_refreshes(readings, duration_s, usage):
    assert vars(usage_of(readings, duration_s)) == pytest.approx(vars(usage))


class Exporter(BackgroundServer):
    """Two GPUs that are 50% and 25% busy. Two pods share the first."""

    scrapes = 0

    def routes(self):
        async def metrics(_):
            self.scrapes += 1
            lines = ["# TYPE DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION counter"]
            for gpu, pod, percent in [(0, "a", 50), (0, "b", 50), (1, "c", 25)]:
                labels = f'{{gpu="{gpu}",UUID="GPU-{gpu}",modelName="NVIDIA H100",pod="{pod}"}}'
                lines += [f"DCGM_FI_DEV_GPU_UTIL{labels} {percent}"]
                lines += [f"DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION{labels} {self.scrapes}"]
            return web.Response(text="\n".join(lines))

        return [web.get("/metrics", metrics)]


@pytest.mark.parametrize(
    ("only", "gpus", "busy_share"), [([], 2, 0.75), (["1"], 1, 0.25), (["GPU-0"], 1, 0.5)]
)
def test_the_meter_sums_the_chosen_gpus_once_each(monkeypatch, only, gpus, busy_share):
    monkeypatch.setattr(dcgm_meter, "POLL_S", 0.005)
    monkeypatch.setattr(dcgm_meter, "LEAST_SPAN_S", 0.05)
    with Exporter() as exporter, DcgmMeter([f"{exporter.url}/metrics"], only) as meter:
        before_s = time.monotonic()
        meter.start()
        started_s = time.monotonic()
        wait_until(lambda: not meter.needs_longer())
        stopping_s, usage = time.monotonic(), meter.stop()
        assert stopping_s - started_s <= usage.busy_s / busy_share <= time.monotonic() - before_s
        assert usage.joules > 0
        assert meter.gpu_names == ["NVIDIA H100"] * gpus


@pytest.mark.parametrize(
    ("path", "only", "message"), [("/other", [], "cannot read"), ("", ["7"], "shows a GPU '7'")]
)
def test_a_wrong_address_or_gpu_is_refused(path, only, message):
    with (
        Exporter() as exporter,
        pytest.raises(ServingError, match=message),
        DcgmMeter([exporter.url + path], only),
    ):
        pass
