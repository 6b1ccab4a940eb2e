"""The metrics that the gateway and the bench read, and what they show of a client that leaves."""

import http.client
import json
from contextlib import closing

import pytest

from tests.contract.client import BLOCK_TOKENS, COMPLETIONS, CONTEXT_TOKENS, MODEL, fresh_ids
from tests.fakes.background import wait_until

TIMES = ("request_prefill_time_seconds", "request_queue_time_seconds", "time_to_first_token_seconds")


def test_the_cache_describes_itself(engine):
    labels = engine.metrics().sample("vllm:cache_config_info").labels
    assert (labels["block_size"], labels["enable_prefix_caching"]) == (str(BLOCK_TOKENS), "True")
    assert (
        int(labels["kv_cache_size_tokens"]) == int(labels["num_gpu_blocks"]) * BLOCK_TOKENS >= CONTEXT_TOKENS
    )


def test_the_start_time_that_reveals_a_restart_is_there(engine):
    assert engine.metrics().sample("process_start_time_seconds").value > 0


@pytest.mark.parametrize("gauge", ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"])
def test_an_idle_engine_shows_no_load_though_its_cache_is_warm(engine, gauge):
    engine.hit_tokens(fresh_ids(70))
    assert engine.metrics().value(gauge, engine="0", model_name=MODEL) == 0


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_metrics_agree_with_usage_as_soon_as_a_response_ends(engine, stream):
    ids = fresh_ids(100)
    engine.hit_tokens(ids[:70])
    before = engine.metrics()
    (engine.chunks if stream else engine.call)(COMPLETIONS, prompt=ids, max_tokens=5)
    after = engine.metrics()

    def rise(name, **labels):
        return after.value(name, **labels) - before.value(name, **labels)

    assert rise("prompt_tokens_total") == rise("prefix_cache_queries_total") == 100
    assert rise("prompt_tokens_cached_total") == rise("prefix_cache_hits_total") == 64
    assert rise("generation_tokens_total") == 5
    assert rise("request_success_total", finished_reason="length") == 1
    assert [rise(f"{name}_count") for name in TIMES] == [1, 1, 1]
    assert rise("request_prefill_time_seconds_sum") > 0


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_client_that_leaves_aborts_its_generation(engine, path, stream):
    max_tokens = CONTEXT_TOKENS - 100
    body = json.dumps(engine.body(path, max_tokens=max_tokens, stream=stream))
    before = engine.metrics()
    # Unlike httpx, this client can send a request without waiting for the response.
    with closing(http.client.HTTPConnection(engine.base_url.host, engine.base_url.port)) as connection:
        connection.request("POST", path, body, {"content-type": "application/json"})
        wait_until(lambda: engine.metrics().value("num_requests_running") == 1)
    wait_until(lambda: engine.metrics().value("num_requests_running") == 0)
    after = engine.metrics()
    assert after.value("generation_tokens_total") - before.value("generation_tokens_total") < max_tokens
    finished = [seen.value("request_success_total", finished_reason="length") for seen in (before, after)]
    assert finished[0] == finished[1]
