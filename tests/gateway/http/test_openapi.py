import json

import pytest
from jsonschema import Draft202012Validator
from msgspec import structs

from gateway.http.openapi import description
from gateway.http.paths import ROUTES
from gateway.ledger.reports.explain import TranscriptReport
from gateway.ledger.reports.questions import REPORTS
from gateway.protocol.request import MAX_COUNTS
from tests.fakes.engine import FakeEngine
from tests.fakes.pooling import REQUESTS, FakePoolingEngine
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.sockets import request_for

API = json.loads(description())


def check(value, described):
    if reference := described.get("$ref"):
        described = API["components"]["responses"][reference.rpartition("/")[2]]
    schema = described["content"]["application/json"]["schema"]
    Draft202012Validator({**schema, "components": API["components"]}).validate(value)


def test_it_has_every_route_and_holds_for_each_answer_and_refusal(running, tmp_path):
    engines = [running(FakeEngine()), running(FakePoolingEngine())]
    gateway = running(RunningGateway([engine.url for engine in engines], tmp_path)).wait_for_replicas()
    served = {("post", path) for path in ROUTES} | {
        (method.lower(), route.path_format)
        for route in gateway.app._api.routes
        for method in route.methods
        if not route.path.startswith("/console")
    }
    described = {
        (method, path) for path, item in API["paths"].items() for method in item.keys() - {"parameters"}
    }
    assert described == served
    for path in ROUTES:
        operation, request = API["paths"][path]["post"], REQUESTS.get(path) or request_for(path)
        check(request, operation["requestBody"])
        check(gateway.http.post(path, json=request).raise_for_status().json(), operation["responses"]["200"])
        check(gateway.http.post(path, json={}).json(), operation["responses"]["default"])


@pytest.mark.parametrize(("name", "question"), [*REPORTS.items(), ("transcript", TranscriptReport)])
def test_a_report_takes_the_parameters_that_it_names(name, question):
    named = API["paths"][f"/admin/{name}"]["get"].get("parameters", ())
    assert {p["name"]: p.get("required", False) for p in named} == {
        field.name: field.required for field in structs.fields(question)
    }


def test_its_limits_are_the_gateways():
    for request in ("ChatRequest", "ResponseRequest", "MessageRequest"):
        fields = API["components"]["schemas"][request]["properties"]
        assert all(fields[name]["maxItems"] == MAX_COUNTS[name] for name in fields.keys() & MAX_COUNTS.keys())


def test_any_key_may_read_it_and_it_tells_nothing_of_this_gateway(start):
    gateway, engine = start(settings={"keys": [f"acme:{'k' * 20}"]})
    assert gateway.http.get("/openapi.json").status_code == 401
    response = gateway.http.get("/openapi.json", headers={"x-api-key": "k" * 20})
    assert response.json() == API
    assert not any(name in response.text for name in (MODEL, engine.url, "acme"))
