"""Clients that hold every answer and event to the SDKs' own types."""

import json
import secrets

import anthropic
import openai
from aiohttp import web
from pydantic import TypeAdapter

from tests.fakes.engine import event
from tests.fakes.template import MODEL


def events_in(response, kind):
    """A stream's events. Each must be named by its type, and valid as `kind`."""
    assert response.headers["content-type"].startswith("text/event-stream")
    events = []
    for block in response.text.split("\n\n"):
        if block and not block.startswith(":"):
            name, data = block.split("\n")
            events.append(json.loads(data.removeprefix("data: ")))
            assert name == f"event: {events[-1]['type']}"
            kind(events[-1])
    return events


def bulky_input(size_bytes):
    """It is stored whole, and makes a short prompt."""
    return [{"role": "user", "content": "hi", "id": secrets.token_hex(size_bytes // 2)}]


class Speaker:
    def __init__(self, gateway, headers=None):
        self.gateway, self.headers = gateway, headers

    def post(self, suffix="", **fields):
        body = {name: value for name, value in (self.defaults | fields).items() if value is not ...}
        return self.gateway.http.post(self.path + suffix, content=json.dumps(body), headers=self.headers)

    def create(self, **fields):
        response = self.post(**fields)
        assert response.is_success, response.text
        self.check_answer(response.json())
        return response.json()

    def stream(self, **fields):
        return events_in(self.post(**fields, stream=True), self.check_event)


class Messages(Speaker):
    path = "/v1/messages"
    check_answer = staticmethod(anthropic.types.Message.model_validate)
    check_event = TypeAdapter(
        anthropic.types.RawMessageStreamEvent | anthropic.types.ErrorResponse
    ).validate_python

    @property
    def defaults(self):
        return {"model": MODEL, "max_tokens": 100, "messages": [{"role": "user", "content": "hi"}]}


class Responses(Speaker):
    path = "/v1/responses"
    check_answer = staticmethod(openai.types.responses.Response.model_validate)
    check_event = TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_python

    @property
    def defaults(self):
        return {"model": MODEL, "input": "hi"}

    def get(self, response_id, suffix="", **params):
        return self.gateway.http.get(
            f"{self.path}/{response_id}{suffix}", params=params, headers=self.headers
        )

    def delete(self, response_id):
        return self.gateway.http.delete(f"{self.path}/{response_id}", headers=self.headers)


def call(name, arguments, call_id="c1"):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def scripted(*deltas, finish="stop", usage=None, then=b"data: [DONE]\n\n", **choice):
    """An engine's handler that streams these deltas."""

    async def handler(request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        for delta in deltas:
            await response.write(event({"choices": [{"index": 0, "delta": delta}]}))
        if finish:
            await response.write(event({"choices": [{"delta": {}, "finish_reason": finish, **choice}]}))
        await response.write(event({"choices": [], "usage": usage}) + then)
        return response

    return handler
