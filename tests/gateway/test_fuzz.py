"""Parsers and decoders on damaged input. FUZZ_SCALE=100 gives a hundred times the examples."""

import asyncio
import json
import os
import re
from contextlib import suppress
from itertools import pairwise
from types import SimpleNamespace

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.http.paths import ROUTES
from gateway.pipeline.inflight import Hold, InflightLimiter
from gateway.prompt.capabilities import Capabilities
from gateway.prompt.tokens import estimate_tokens
from gateway.prompt.window.shorten import shorten_result
from gateway.protocol import jsontext, sse
from gateway.protocol.chat import ModelSupport
from gateway.protocol.errors import ApiError, ReplicaFailed
from gateway.protocol.message import parse_message
from gateway.protocol.reply import Reply
from gateway.protocol.request import decode_request
from gateway.protocol.sse import EventParser
from gateway.state.archive import Archive
from gateway.upstream.providers.from_anthropic import FromAnthropic
from gateway.upstream.providers.from_openai import FromOpenAI
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.fuzzing import ANTHROPIC_EVENTS, CHUNKS, REQUESTS, damaged, garbled, values
from tests.support.gateway import RunningGateway
from tests.support.providers import FakeAnthropic, FakeOpenAI, hosting
from tests.support.sockets import DIALECTS, MESSAGES, RESPONSES

fuzz = settings(max_examples=50 * int(os.environ.get("FUZZ_SCALE", 1)))
NO_ARCHIVE = Archive(
    SimpleNamespace(dialect=SimpleNamespace(name="sqlite")),
    SimpleNamespace(current=SimpleNamespace(response_days=0, max_body_bytes=2**25)),
)


def translator_for(path):
    return ROUTES[path].translator("0" * 24, "tenant", NO_ARCHIVE, Hold(InflightLimiter(1, 2**25), "tenant"))


def events_by_the_book(stream):
    events, data = [], []
    for line in re.split(rb"\r?\n", stream)[:-1]:
        if match := re.fullmatch(rb"data: ?(.*)", line, re.DOTALL):
            data.append(match[1])
        elif not line and data:
            events, data = [*events, b"\n".join(data)], []
    return events


pieces = st.sampled_from([b"data:", b"data: ", b"\n", b"\n\n", b"\r\n", b"\r", b":", b" ", b"event: x"])


@fuzz
@given(st.lists(pieces | st.binary(max_size=4), max_size=40).map(b"".join), st.sets(st.integers(0, 200)))
def test_any_stream_in_any_chunks_gives_the_same_events(stream, cuts):
    parser = EventParser()
    chunks = [stream[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    assert [event for chunk in chunks for event in parser.feed(chunk)] == events_by_the_book(stream)


@pytest.mark.parametrize("chunk", [b"a" * 100, b"data: a\n" * 10])
def test_an_event_without_end_is_a_failure(monkeypatch, chunk):
    monkeypatch.setattr(sse, "MAX_EVENT_BYTES", 1000)
    parser = EventParser()
    assert not any(parser.feed(b": keep-alive\n\n") for _ in range(1000))
    with pytest.raises(ReplicaFailed, match="1,000 bytes"):
        for _ in range(20):
            parser.feed(chunk)


@fuzz
@given(st.data(), st.lists(values, min_size=1), st.integers(1, 40), st.integers(100, 600))
def test_a_result_fits_and_is_json_if_it_was(data, items, copies, max_tokens):
    text = data.draw(garbled(json.dumps(items * copies).encode())).decode(errors="replace")
    shortened = shorten_result(text, max_tokens, estimate_tokens)
    assert estimate_tokens(shortened) <= max_tokens
    with suppress(msgspec.DecodeError):
        if isinstance(msgspec.json.decode(text), list):
            assert isinstance(json.loads(shortened), list)


def count_values(value):
    """As the limit counts them: those inside the outermost, and one for each empty array or object."""
    if not isinstance(value, list | dict):
        return 0
    return max(1, len(value)) + sum(map(count_values, value.values() if isinstance(value, dict) else value))


@fuzz
@given(values, st.integers(1, 9))
def test_values_are_counted_exactly_wherever_pieces_end(value, piece_bytes):
    count = count_values(value)
    text = json.dumps(value) + " " * 2 * count
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jsontext, "_PIECE_BYTES", piece_bytes)
        assert not jsontext.has_too_many_values(text, count)
        assert not count or jsontext.has_too_many_values(text, count - 1)


@fuzz
@given(st.lists(st.sampled_from(["\\ud83d", "\\uDE00", "\\\\", "ud83d", "\\u0041", "\\n", "é"])).map("".join))
def test_only_lone_surrogates_are_mended(spelled):
    mended = msgspec.json.decode(jsontext.mend_surrogates(f'"{spelled}"'.encode()))
    assert mended == re.sub("[\ud800-\udfff]", "\ufffd", json.loads(f'"{spelled}"'))


@pytest.mark.parametrize("path", REQUESTS)
@fuzz
@given(st.data())
def test_a_damaged_request_is_refused_or_becomes_a_chat_request(path, data):
    body, translator = data.draw(damaged(REQUESTS[path])), translator_for(path)
    try:
        body = asyncio.run(translator.chat_body(body, lambda _: ModelSupport())) if translator else body
        request = decode_request(ROUTES[path].dialect, body, {}, ())
        if translator:
            translator.fitted(request.fields, 1000, Capabilities(), None)
    except ApiError as error:
        assert error.status == 400 and json.loads(error.body_for(path, {}))["error"]["message"]
        return
    assert json.loads(request.upstream_body({}))["model"] == request.model
    assert not translator or all(parse_message(message) for message in request.messages)


@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
@fuzz
@given(st.data())
def test_a_damaged_answer_fails_as_the_replicas_or_is_told_in_valid_events(path, data):
    async def tell(chunks):
        translator, reply = translator_for(path), Reply("messages")
        await translator.chat_body(json.dumps(REQUESTS[path]).encode(), lambda _: ModelSupport())
        told = [translator.events([reply.add(chunk)], last=False) for chunk in chunks]
        return b"".join([*told, translator.events([], last=True), await translator.ending()])

    chunks = [json.dumps(chunk).encode() for chunk in CHUNKS]
    at = data.draw(st.integers(0, len(CHUNKS) - 1))
    chunks[at] = data.draw(damaged(CHUNKS[at]))
    with suppress(ApiError, ReplicaFailed):
        events = [json.loads(event) for event in EventParser().feed(asyncio.run(tell(chunks)))]
        assert events[-1]["type"] in ("message_stop", "response.completed", "response.incomplete")


@pytest.mark.parametrize("provider", ["anthropic", "openai"])
@fuzz
@given(st.data())
def test_a_providers_damaged_stream_fails_as_the_providers_or_becomes_chunks(provider, data):
    is_openai = provider == "openai"
    translator, events = (
        (FromOpenAI("m"), CHUNKS) if is_openai else (FromAnthropic("m", ""), ANTHROPIC_EVENTS)
    )
    at, reply = data.draw(st.integers(0, len(events) - 1)), Reply("messages")
    with suppress(ApiError, ReplicaFailed, *jsontext.UNREADABLE):
        for index, event in enumerate(events):
            sent = data.draw(damaged(event)) if index == at else json.dumps(event).encode()
            for chunk in translator.chunks(sent):
                assert chunk == sse.DONE or reply.add(chunk)


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    with FakeEngine() as engine, FakeOpenAI() as openai, FakeAnthropic() as anthropic:
        hosted = {"openai": hosting(openai), "anthropic": hosting(anthropic)}
        data_dir = tmp_path_factory.mktemp("data")
        with RunningGateway([engine.url], data_dir, hosted=hosted, transcripts=True) as gateway:
            yield gateway.wait_for_replicas()


def request_to(path, model):
    # Providers refuse these before anything else is read.
    own = () if model == MODEL else ("cache_salt", "chat_template_kwargs", "prompt_cache_options")
    return {name: value for name, value in REQUESTS[path].items() if name not in own} | {"model": model}


@pytest.mark.parametrize("model", [MODEL, "openai", "anthropic"])
@pytest.mark.parametrize("path", DIALECTS)
def test_what_is_damaged_was_sound(gateway, path, model):
    response = gateway.http.post(path, json=request_to(path, model))
    assert response.is_success, response.text


@fuzz
@given(st.data(), st.sampled_from(list(REQUESTS)), st.sampled_from([MODEL, "openai", "anthropic"]))
def test_no_damaged_request_fails_inside_the_gateway(gateway, data, path, model):
    response = gateway.http.post(path, content=data.draw(damaged(request_to(path, model))))
    assert response.status_code != 500 and "internal_error" not in response.text
    if stored := path == RESPONSES and re.search(r"resp_\w+", response.text):
        for suffix in ("", "/input_items"):
            assert gateway.http.get(f"{path}/{stored[0]}{suffix}").status_code in (200, 404)
