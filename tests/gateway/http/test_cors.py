import pytest

from gateway.config.settings import Settings
from tests.fakes.engine import FakeEngine
from tests.support.gateway import RunningGateway
from tests.support.sockets import CHAT, DIALECTS, request_for

PAGE, OTHER = "https://notes.example", "https://notes.example.net"
KEY = "ops-0123456789abcdef"
KEYED = {"authorization": f"Bearer {KEY}"}
OPERATORS_PATHS = ("/admin/usage", "/admin/replicas/add", "/console", "/metrics", "/ready", "/v1x")


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    settings = {"cors_origins": [PAGE], "keys": [f"ops:{KEY}:admin"], "max_body_mb": 1}
    with (
        FakeEngine() as engine,
        RunningGateway([engine.url], tmp_path_factory.mktemp("data"), **settings) as gateway,
    ):
        yield gateway.wait_for_replicas()


def preflight(gateway, path, origin=PAGE, names="authorization,content-type,x-stainless-os", **more):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": names}
    return gateway.http.options(path, headers={"origin": origin, **asked, **more})


def granted(response):
    prefix = "access-control-"
    return {
        name.removeprefix(prefix): value
        for name, value in response.headers.items()
        if name.startswith(prefix)
    }


def test_origins_are_spelled_as_browsers_send_them():
    given = "HTTPS://Notes.Example:443/, http://localhost:5173 http://[::1]:80,app://obsidian.md"
    spelled = [PAGE, "http://localhost:5173", "http://[::1]", "app://obsidian.md"]
    assert Settings(cors_origins=given).cors_origins == spelled


def test_a_listed_pages_preflight_needs_no_key(gateway):
    for path in (*DIALECTS, "/v1/models", "/v1/responses/resp_1"):
        response = preflight(gateway, path)
        assert (response.status_code, response.content, response.headers["vary"]) == (204, b"", "origin")
        assert granted(response) == {
            "allow-origin": PAGE,
            "allow-methods": "GET, POST, DELETE",
            "allow-headers": "authorization,content-type,x-stainless-os",
            "expose-headers": "*",
            "max-age": "600",
        }
    private = preflight(gateway, CHAT, **{"access-control-request-private-network": "true"})
    assert granted(private)["allow-private-network"] == "true"
    assert "allow-headers" not in granted(preflight(gateway, CHAT, names=b"caf\xe9: x"))


def test_other_pages_and_the_operators_routes_are_granted_nothing(gateway):
    for origin, path in [(OTHER, CHAT), ("null", CHAT), *((PAGE, path) for path in OPERATORS_PATHS)]:
        response = preflight(gateway, path, origin)
        assert (response.status_code, response.json()["error"]["code"]) == (403, "origin_not_allowed")
        assert not granted(response)
        assert not granted(gateway.http.get(path, headers={"origin": origin, **KEYED}))


def test_no_origin_is_listed_by_default(start):
    gateway, _ = start()
    response = preflight(gateway, CHAT)
    assert response.status_code == 403 and "cors_origins" in response.text and not granted(response)


def test_a_listed_page_can_read_answers_streams_and_errors(gateway):
    def post(path, headers=KEYED, **fields):
        return gateway.http.post(path, json=request_for(path, **fields), headers={"origin": PAGE, **headers})

    responses = [
        *((200, post(path, stream=stream)) for path in DIALECTS for stream in (False, True)),
        (401, post(CHAT, {})),
        (400, post(CHAT, n=0)),
        (404, post("/v1/unheard-of")),
        (413, post(CHAT, padding="a" * 2**20)),
        (200, gateway.http.get("/v1/models", headers={"origin": PAGE, **KEYED})),
    ]
    for status, response in responses:
        assert response.status_code == status
        assert granted(response) == {"allow-origin": PAGE, "expose-headers": "*"}
