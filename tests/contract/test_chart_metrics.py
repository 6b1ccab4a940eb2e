"""vLLM's metrics that the chart's dashboard and alerts name."""

import pytest

from tests.k8s.queries import vllm_metrics


@pytest.mark.parametrize("name", vllm_metrics())
def test_it_is_exported(vllm, name):
    assert vllm.metrics().sample(name).value >= 0
