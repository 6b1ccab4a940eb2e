import gzip
import json
import random
import tracemalloc

import pytest

from gateway.protocol.compression import MAX_FRAMES, STEP_BYTES, Expander, zstd
from gateway.protocol.errors import ApiError
from tests.fakes.background import wait_until
from tests.fakes.engine import FakeEngine
from tests.fakes.template import MODEL
from tests.support.gateway import RunningGateway
from tests.support.sockets import CHAT, DIALECTS, MESSAGES, request_for

MB = 2**20
COMPRESS = {"gzip": lambda data: gzip.compress(data, 1), "zstd": zstd.compress}
SMALL = json.dumps(request_for(CHAT)).encode()
each_encoding = pytest.mark.parametrize("encoding", COMPRESS)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    settings = {"max_body_mb": 2, "max_open_mb": 4}
    with (
        FakeEngine() as engine,
        RunningGateway([engine.url], tmp_path_factory.mktemp("data"), **settings) as gateway,
    ):
        yield gateway.wait_for_replicas(), engine


@pytest.fixture
def post(shared):
    return lambda content, encoding, path=CHAT: shared[0].http.post(
        path, content=content, headers={"content-encoding": encoding}
    )


def expanded(encoding, compressed):
    expander, parts = Expander(encoding, compressed), []
    while not expander.is_done:
        parts.append(expander.step())
    assert max(map(len, parts)) <= STEP_BYTES
    return b"".join(parts)


@each_encoding
def test_frames_of_any_size_expand_whole_and_none_that_is_cut_short(encoding):
    rng = random.Random(0)
    sizes = (0, 1, STEP_BYTES - 1, STEP_BYTES, STEP_BYTES + 1, 2 * STEP_BYTES)
    for _ in range(20):
        frames = [rng.choice((rng.randbytes, bytes))(rng.choice(sizes)) for _ in range(rng.randint(1, 3))]
        compressed = b"".join(map(COMPRESS[encoding], frames))
        assert expanded(encoding, compressed) == b"".join(frames)
        with pytest.raises(ApiError, match="ends too early"):
            expanded(encoding, compressed[: -rng.randint(1, 8)])


@each_encoding
def test_each_api_takes_a_compressed_body(shared, post, encoding):
    padding = random.Random(0).randbytes(600_000).hex()
    for path in DIALECTS:
        for more in ({}, {"padding": padding}):
            response = post(
                COMPRESS[encoding](json.dumps(request_for(path, **more)).encode()), encoding.upper(), path
            )
            assert response.status_code == 200 and response.json()["model"] == MODEL
            assert shared[1].received[-1].body.get("padding") == more.get("padding")


@each_encoding
def test_the_size_limit_holds_once_expanded_and_bounds_the_memory(shared, post, encoding):
    compress = COMPRESS[encoding]
    assert post(compress(SMALL.ljust(2 * MB)), encoding).status_code == 200
    assert post(compress(SMALL.ljust(2 * MB + 1)), encoding).status_code == 413
    compressed = compress(bytes(64 * MB))
    tracemalloc.start()
    try:
        response = post(compressed, encoding)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert response.status_code == 413 and "Once expanded" in response.text
    assert peak_bytes < 16 * MB
    wait_until(lambda: not shared[0].app.inflight.body_bytes.total)


def test_expanded_bytes_count_against_those_of_all_open_requests(shared, post):
    pool = shared[0].app.inflight.body_bytes
    wait_until(lambda: not pool.total)
    pool.take("default", 3 * MB)
    try:
        assert post(zstd.compress(SMALL.ljust(2 * MB)), "zstd").json()["error"]["code"] == "overloaded"
    finally:
        pool.give("default", 3 * MB)


def wide_window():
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 24})
    return compressor.compress(SMALL) + compressor.flush()


@pytest.mark.parametrize(
    ("content", "encoding", "status", "code", "cause"),
    [
        (SMALL, "gzip", 400, "invalid_encoding", "as gzip"),
        (gzip.compress(SMALL), "zstd", 400, "invalid_encoding", "as zstd"),
        (b"", "zstd", 400, "invalid_encoding", "ends too early"),
        (gzip.compress(SMALL)[:-8] + bytes(8), "gzip", 400, "invalid_encoding", "incorrect data check"),
        (zstd.compress(SMALL) + b"more", "zstd", 400, "invalid_encoding", "as zstd"),
        (wide_window(), "zstd", 400, "invalid_encoding", "too much memory"),
        (gzip.compress(b"") * (MAX_FRAMES + 1), "gzip", 413, "request_too_large", "1,024 gzip frames"),
        (gzip.compress(b"[" + b"0," * 600_000), "gzip", 413, "request_too_large", "values"),
        (SMALL, "br", 415, "unsupported_encoding", "'br'. Send gzip, zstd"),
        (SMALL, "gzip, gzip", 415, "unsupported_encoding", "Send gzip, zstd"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_body_that_cannot_be_expanded_is_refused_with_the_cause(
    post, content, encoding, status, code, cause
):
    for path in (CHAT, MESSAGES):
        response = post(content, encoding, path)
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (status, code) and cause in error["message"]
        assert response.headers.get("accept-encoding") == ("gzip, zstd" if status == 415 else None)


def test_identity_is_no_encoding(post):
    assert post(SMALL, "identity").status_code == 200
