"""Embeddings, reranking, scoring, classifying and tokenizing, over real sockets."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from aiohttp import web

from gateway.ledger.reports.text import usage_text
from gateway.pipeline.passthrough import HELD_BYTES
from gateway.protocol.model_tasks import PASSTHROUGH_PATHS
from gateway.protocol.passthrough import MAX_INPUTS, decode_passthrough
from gateway.protocol.passthrough_reply import used_tokens
from gateway.upstream.replicas.hang_detector import Timeouts
from tests.fakes.background import BackgroundServer, wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.faulty import POISON
from tests.fakes.pooling import POOLING_MODEL, REQUESTS, FakePoolingEngine
from tests.fakes.template import MODEL
from tests.gateway.tenants.test_tenancy import KEYED, OPS, A, B, code
from tests.gateway.test_failures import never_answers
from tests.support.gateway import RunningGateway
from tests.support.sockets import PROMPT_PATHS, connect, request_for, whole

EMBED = "/v1/embeddings"


def embed(gateway, texts="a harbour", headers=None, **fields):
    return gateway.http.post(EMBED, json={"model": POOLING_MODEL, "input": texts, **fields}, headers=headers)


def in_front_of(enter, folder, engines, **settings):
    gateway = RunningGateway([enter(engine).url for engine in engines], folder, **settings)
    return enter(gateway).wait_for_replicas()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    engines = FakeEngine(), FakePoolingEngine(), FakePoolingEngine(("rerank", "classify"), model="A-ranker")
    settings = KEYED | {"aliases": {"small": POOLING_MODEL}, "tenants": {"b": {"models": ["small"]}}}
    with ExitStack() as stack:
        gateway = in_front_of(stack.enter_context, tmp_path_factory.mktemp("data"), engines, **settings)
        yield gateway, engines[1]


@pytest.fixture
def fleet(running, tmp_path):
    return lambda *engines, **settings: (in_front_of(running, tmp_path, engines, **settings), *engines)


@pytest.mark.parametrize("path", PASSTHROUGH_PATHS)
def test_each_path_needs_a_key_and_gives_the_engines_own_answer_and_a_row(shared, path):
    gateway, engine = shared
    assert code(gateway.http.post(path, json=REQUESTS[path])) == (401, "missing_api_key")
    response = gateway.http.post(path, json=REQUESTS[path], headers=A)
    assert response.content == httpx.post(engine.url + path, json=REQUESTS[path], trust_env=False).content
    row, task = gateway.row_of(response), PASSTHROUGH_PATHS[path]
    assert (row.task, row.outcome, row.tenant, row.model, row.replica) == (
        task,
        "ok",
        "a",
        POOLING_MODEL,
        engine.url,
    )
    assert (row.input_tokens, row.estimated) == (0 if task == "tokenize" else 4, False)
    assert row.conversation is row.turn is row.cause is None


def test_the_wrong_kind_of_model_is_refused_with_only_the_callers_own_choices(shared):
    gateway, _ = shared
    for path in PROMPT_PATHS:
        response = gateway.http.post(path, json=request_for(path, model="A-ranker"), headers=A)
        assert code(response) == (400, "wrong_model_kind") and f"one of: {MODEL}." in response.text
    response = gateway.http.post("/v1/rerank", json=REQUESTS["/rerank"] | {"model": MODEL}, headers=A)
    assert code(response) == (400, "wrong_model_kind") and "A-ranker, embedder, small." in response.text
    assert code(embed(gateway, headers=A, model="A-ranker")) == (400, "wrong_model_kind")
    assert code(embed(gateway, headers=B)) == (403, "model_not_allowed")
    response = gateway.http.post(PROMPT_PATHS[0], json=request_for(PROMPT_PATHS[0], model="small"), headers=B)
    assert response.status_code == 400 and MODEL not in response.text and POOLING_MODEL not in response.text
    assert (
        gateway.http.post("/tokenize", json={"model": MODEL, "prompt": "a"}, headers=A).json()["count"] == 1
    )


def test_the_list_gives_tasks_and_puts_chat_models_first(shared):
    gateway, _ = shared
    cards = gateway.http.get("/v1/models", headers=A).json()["data"]
    assert [(card["id"], card["tasks"]) for card in cards[:2]] == [
        (MODEL, ["generate", "tokenize"]),
        ("A-ranker", ["rerank", "classify", "tokenize"]),
    ]
    for_anthropic = gateway.http.get("/v1/models", headers=A | {"anthropic-version": "2023-06-01"}).json()
    assert [card["id"] for card in for_anthropic["data"]] == [MODEL]


@pytest.mark.parametrize(
    ("fields", "refusal"),
    [
        ({"input": [[64, 100]]}, (400, "invalid_value")),
        ({"input": [64, 100], "add_special_tokens": True}, (400, "invalid_value")),
        ({"input": [[64, 100]], "add_special_tokens": False}, None),
        ({"input": ["64", "100"]}, None),
        ({"input": ["a"] * (MAX_INPUTS + 1)}, (413, "request_too_large")),
        ({"input": "a " * 300}, (400, "context_length_exceeded")),
        ({"input": "a " * 300, "truncate_prompt_tokens": -1}, None),
        ({"input": "\ud83d", "dimensions": None}, None),
        ({"priority": -5}, (400, "unsupported_parameter")),
        ({"request_id": "a" * 5000}, (400, "invalid_value")),
        ({"model": None}, (400, "missing_required_parameter")),
        ({"model": "other"}, (404, "model_not_found")),
        ({"input": []}, (400, None)),
    ],
)
def test_what_is_refused(shared, fields, refusal):
    response = shared[0].http.post(EMBED, content=json.dumps(REQUESTS[EMBED] | fields), headers=A)
    assert code(response) == (refusal or (200, None))


def test_tenants_share_neither_a_prefix_cache_nor_media_and_documents_may_be_objects(shared):
    gateway, engine = shared
    documents = [{"text": "a port", "id": 7}, {"content": [{"type": "image_url", "uuid": "x"}]}, "uuid"]
    for key in (A, B):
        body = {"model": "small", "query": "harbour", "documents": documents}
        assert gateway.http.post("/v1/rerank", json=body, headers=key).is_success
    one, other = (call.body for call in engine.received[-2:])
    assert one["cache_salt"] != other["cache_salt"]
    assert len({"x", *(body["documents"][1]["content"][0]["uuid"] for body in (one, other))}) == 3
    assert (one["model"], one["documents"][::2]) == (POOLING_MODEL, ["a port", "uuid"])


def test_large_and_binary_replies_come_whole_under_the_alias_with_their_usage(shared, monkeypatch):
    gateway, engine = shared
    monkeypatch.setattr(engine, "dimensions", 64)
    texts = [f'"usage": {{"prompt_tokens": 1}}, "model": "{n}"' for n in range(MAX_INPUTS)]
    response = embed(gateway, texts, B, model="small")
    assert len(response.content) > 2 * HELD_BYTES and response.json()["model"] == "small"
    assert [each["embedding"] for each in response.json()["data"]] == list(map(engine.vector, texts))
    binary = embed(gateway, texts, B, model="small", encoding_format="bytes")
    assert len(binary.content) == MAX_INPUTS * 64 * 4
    assert json.loads(binary.headers["metadata"])["model"] == "small"
    echoed = gateway.http.post("/v2/embed", json={"model": "small", "texts": texts[:9]}, headers=B)
    assert echoed.json()["texts"] == texts[:9]
    tokens = [gateway.row_of(each).input_tokens for each in (response, binary, echoed)]
    assert tokens == [5 * MAX_INPUTS, 5 * MAX_INPUTS, 5 * 9]


def test_reports_count_such_calls_but_not_as_turns_or_against_the_cache(shared):
    gateway, _ = shared
    for _ in range(2):
        gateway.row_of(gateway.http.post(PROMPT_PATHS[0], json=request_for(PROMPT_PATHS[0]), headers=OPS))
    gateway.row_of(embed(gateway, ["a " * 200] * 5, OPS))
    report = gateway.http.get("/admin/usage?tenant=ops", headers=OPS).json()
    total, embedded = report["total"], report["tasks"]["embed"]
    assert (total["calls"], total["turns"], total["own_calls"]) == (3, 2, 0)
    assert (embedded["calls"], embedded["input_tokens"]) == (1, 1000)
    text = usage_text(report)
    assert f"Tokens read: {total['input_tokens'] - 1000}," in text and "embed (1 call, 1,000 tokens)" in text


@pytest.mark.parametrize(
    ("path", "fields", "inputs", "tokens"),
    [
        (EMBED, {"input": "a" * 298}, 1, 101),
        (EMBED, {"input": [7] * 3000}, 1, 3001),
        (EMBED, {"input": [[], [7], [7]]}, 3, 5),
        ("/rerank", {"query": "a" * 298, "documents": ["a"] * 30}, 30, 3051),
        ("/score", {"queries": ["a" * 298] * 3, "documents": ["a"] * 3}, 3, 308),
    ],
)
def test_a_query_is_expected_to_be_read_once_for_each_document(path, fields, inputs, tokens):
    request = decode_passthrough(path, json.dumps({"model": "m", **fields}).encode(), ())
    assert (request.inputs, request.tokens) == (inputs, tokens)


@pytest.mark.parametrize(
    ("end", "tokens"),
    [
        (b'0.1]}], "usage": {"details": {"text": 1}, "total_tokens": 9}}', 9),
        (b'"meta":{"billed_units":{"search_units":1}}', None),
        (b'"usage":{"prompt_tokens":-4}', None),
        (b'"usage":{"prompt_tokens":"many"}', None),
    ],
)
def test_usage_that_is_absent_or_absurd_is_not_taken(end, tokens):
    assert used_tokens(end) == tokens


def test_limits_count_a_batch_as_one_request_and_charge_the_engines_tokens(fleet):
    tenants = {"a": {"tokens_per_minute": 1000}, "b": {"requests_per_minute": 2}}
    gateway, _ = fleet(FakePoolingEngine(), **KEYED, tenants=tenants)
    # Each is estimated at many times what the engine counts.
    assert all(embed(gateway, ["a" * 500] * 9, A).is_success for _ in range(3))
    assert embed(gateway, ["a " * 200] * 9, A).is_success
    assert code(embed(gateway, headers=A)) == (429, "token_limit_exceeded")
    assert embed(gateway, ["a"] * 50, B).is_success
    assert gateway.http.post("/tokenize", json=REQUESTS["/tokenize"], headers=B).is_success
    assert code(embed(gateway, headers=B)) == (429, "rate_limit_exceeded")


def test_calls_go_by_load_and_do_not_wait_for_an_encoders_cache(fleet):
    gateway, *engines = fleet(FakePoolingEngine(), FakePoolingEngine())
    for engine in engines:
        engine.fault = never_answers
    with ExitStack() as sockets:
        for number, texts in enumerate([["a " * 200] * 100, *(["b " * 100 + str(n)] for n in range(4))], 1):
            sockets.enter_context(
                connect(gateway.url, whole(EMBED, {"model": POOLING_MODEL, "input": texts}))
            )
            wait_until(lambda n=number: sum(len(engine.received) for engine in engines) == n)
    assert sorted(len(engine.received) for engine in engines) == [1, 4]
    wait_until(lambda: gateway.is_idle() and all(call.aborted for e in engines for call in e.received))
    assert {(row.outcome, row.estimated) for row in gateway.rows(5)} == {("stopped", True)}
    assert not any(replica["resident_conversations"] for replica in gateway.loads()["replicas"])


def replying(status, body):
    async def handler(_):
        return web.Response(status=status, body=body, content_type="application/json")

    return handler


def breaks_after(size_bytes):
    async def handler(request):
        await (response := web.StreamResponse()).prepare(request)
        await response.write(b'{"data": [' + b"0," * (size_bytes // 2))
        await asyncio.sleep(0.1)
        request.transport.abort()
        return response

    return handler


def test_a_failure_is_tried_elsewhere_until_the_client_has_seen_part_of_the_reply(fleet):
    gateway, *engines = fleet(FakePoolingEngine(), FakePoolingEngine())
    engines[1].script = script = engines[0].script
    for fault in (
        replying(500, b""),
        replying(200, b"<html>"),
        replying(200, b'{"error": "x"}'),
        breaks_after(99),
    ):
        script.append(fault)
        response = embed(gateway)
        rows = gateway.rows(2, request_id=response.headers["x-request-id"])
        assert sorted((row.outcome, row.input_tokens) for row in rows) == [("ok", 2), ("retried", 0)]
        assert rows[0].replica != rows[1].replica
        # Or the next fault would find the same replica blamed again.
        assert embed(gateway).is_success
    script.append(breaks_after(3 * HELD_BYTES))
    with pytest.raises(httpx.RemoteProtocolError):
        embed(gateway)
    assert gateway.rows(1, outcome="replica_failed")
    engines[0].stop()
    assert all(gateway.http.post("/tokenize", json=REQUESTS["/tokenize"]).is_success for _ in range(5))


def test_a_hang_is_found_while_it_still_tokenizes_and_a_trial_of_its_own_kind_brings_it_back(
    fleet, monkeypatch
):
    monkeypatch.setattr("gateway.upstream.replicas.hang_detector.TIMEOUTS", Timeouts(0.3, 0.6, 1.0, 600, 0))
    gateway, hung, other = fleet(FakePoolingEngine(["classify"]), FakePoolingEngine(["classify"]))
    hung.fault = never_answers
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(gateway.http.post, "/classify", json=REQUESTS["/classify"])
        wait_until(lambda: hung.received)
        # So that the hung one is chosen to tokenize.
        gateway.app._fleet.replicas[other.url].tokenizing_calls = 9
        wait_until(lambda: gateway.http.post("/tokenize", json=REQUESTS["/tokenize"]) and call.done(), 10)
    assert call.result().headers["x-warmline-replica"] == other.url
    assert gateway.replicas_up() == [False, True]
    hung.fault = None
    gateway.wait_for_replicas()
    assert hung.trials[-1].body == {"model": POOLING_MODEL, "input": "a"}


def test_an_input_that_crashes_engines_costs_two(fleet):
    gateway, *engines = fleet(*(FakePoolingEngine(loses_core=True) for _ in range(3)))
    assert [code(embed(gateway, POISON)) for _ in range(2)] == [(400, "request_quarantined")] * 2
    assert sum(engine.crashes for engine in engines) == 2 and embed(gateway).is_success


def test_one_name_with_two_kinds_of_replica_and_an_address_that_changes_its_kind(fleet, running):
    gateway, chat, pooling = fleet(FakeEngine(), FakePoolingEngine(model=MODEL))
    for _ in range(3):
        assert embed(gateway, model=MODEL).headers["x-warmline-replica"] == pooling.url
        assert gateway.chat([{"role": "user", "content": "hi"}]).headers["x-warmline-replica"] == chat.url
    pooling.tasks = ["classify"]
    gateway.restart(pooling)
    wait_until(
        lambda: (
            "classify" in (t := gateway.http.get(f"/v1/models/{MODEL}").json()["tasks"]) and "embed" not in t
        )
    )
    assert code(embed(gateway, model=MODEL)) == (400, "wrong_model_kind")


class OtherServer(BackgroundServer):
    """Neither vLLM nor a provider's own: it embeds, and has no other route."""

    def __init__(self):
        super().__init__()
        self.received, self.failures = [], 0

    def routes(self):
        return [web.get("/v1/models", self._models), web.post(EMBED, self._embed)]

    async def _models(self, _):
        return web.json_response({"data": [{"id": POOLING_MODEL}]})

    async def _embed(self, request):
        self.received.append((await request.json(), request.headers.get("authorization")))
        if len(self.received) <= self.failures:
            raise web.HTTPBadGateway
        data = [{"embedding": [0.5] * 3000}]
        return web.json_response({"data": data, "model": "their-name", "usage": {"total_tokens": 7}})


def test_another_server_gets_no_salt_and_is_not_blamed_for_a_route_that_it_lacks(fleet):
    gateway, server = fleet(OtherServer(), **KEYED, shared_cache_tenants=["a"])
    for _ in range(4):
        response = gateway.http.post("/rerank", json=REQUESTS["/rerank"], headers=A)
        assert response.status_code == 400 and "does not serve it at /rerank" in response.text
    assert gateway.row_of(embed(gateway, headers=A)).input_tokens == 7
    assert server.received == [({"model": POOLING_MODEL, "input": "a harbour"}, None)]
    assert code(embed(gateway, headers=B)) == (403, "model_not_allowed")
    assert gateway.http.get("/admin/replicas", headers=OPS).json()["replicas"][0]["fault"] is None


def test_a_hosted_model_embeds_under_its_own_name_and_is_retried_once(fleet, running):
    (server := running(OtherServer())).failures = 1
    hosting = {"provider": "openai", "base_url": server.url, "context_tokens": 8192, "api_key": "k"}
    [gateway] = fleet(hosted={"far": hosting | {"task": "embed", "model": "their-name"}})
    response = embed(gateway, [[64, 100]], model="far")
    assert response.json()["model"] == "far" and gateway.row_of(response).input_tokens == 7
    assert server.received == [({"model": "their-name", "input": [[64, 100]]}, "Bearer k")] * 2
    for path in ("/v2/embed", "/tokenize", "/rerank"):
        assert code(gateway.http.post(path, json=REQUESTS[path] | {"model": "far"})) == (
            400,
            "wrong_model_kind",
        )
    assert code(gateway.chat([{"role": "user", "content": "hi"}], model="far")) == (400, "wrong_model_kind")
