from base64 import b64encode

import pytest

from gateway.config.settings import Settings
from gateway.store.folder import open_store
from gateway.store.marks import clear_marks
from gateway.tenants.authenticator import Authenticator
from gateway.tenants.key_store import KeyStore

APP, ADMIN = "app-0123456789abcdef", "ops-0123456789abcdef"
CHAT = "POST /v1/chat/completions"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def basic(key):
    return {"authorization": "Basic " + b64encode(f"anyone:{key}".encode()).decode()}


@pytest.fixture(scope="module")
def authenticate(tmp_path_factory):
    store = open_store(tmp_path_factory.mktemp("data"), None)

    def authenticate(request, headers, **given):
        settings = Settings(**given)
        clear_marks(store.database, store.folder)
        return Authenticator(settings, KeyStore(settings, store)).authenticate(*request.split(), headers)

    return authenticate


@pytest.mark.parametrize(
    ("request_line", "headers", "tenant", "status"),
    [
        ("GET /health", {}, None, None),
        ("GET /ready", bearer("wrong"), None, None),
        ("GET /health/x", {}, None, 401),
        (CHAT, {}, None, 401),
        (CHAT, bearer(""), None, 401),
        (CHAT, bearer(APP[:-1] + "é"), None, 401),
        (CHAT, bearer(APP), "app", None),
        (CHAT, {"authorization": f"bearer  {APP}"}, "app", None),
        (CHAT, {"x-api-key": APP, **bearer("placeholder")}, "app", None),
        (CHAT, {"origin": "https://app.example", "host": "llm.example", **bearer(ADMIN)}, "ops", None),
        (CHAT, basic(ADMIN), None, 401),
        ("GET /v1/models", basic(ADMIN), None, 401),
        ("GET /metrics", bearer(APP), "app", 403),
        ("GET /metrics", basic(ADMIN), None, 401),
        ("GET /metrics", bearer(ADMIN), "ops", None),
        ("GET /v1x", bearer(APP), "app", 403),
        ("GET /unheard-of", {}, None, 401),
        ("GET /console", bearer(APP), "app", 403),
        ("GET /console", basic(APP), "app", 401),
        ("GET /console", {"authorization": "Basic é="}, None, 401),
        ("GET /console/app.js", basic(ADMIN), "ops", None),
        ("GET /admin/usage", basic(ADMIN), "ops", None),
        ("POST /admin/forget", basic(ADMIN), None, 401),
        ("DELETE /admin/tenants/a", {"x-api-key": ADMIN}, "ops", None),
    ],
)
def test_with_keys(authenticate, request_line, headers, tenant, status):
    caller, refusal = authenticate(request_line, headers, keys=f"app:{APP}, ops:{ADMIN}:admin", no_auth=True)
    assert (caller and caller.tenant, refusal and refusal.status) == (tenant, status)
    if status == 401:
        browsable = request_line.startswith(("GET /console", "GET /admin"))
        assert refusal.headers["www-authenticate"].startswith("Basic " if browsable else "Bearer ")


LOCAL, NAMED = {"host": "127.0.0.1:8000"}, {"host": "llm.example:8000"}
LINK = {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}
PAGE, LISTED = {"origin": "https://page.example"}, {"cors_origins": "https://page.example"}


@pytest.mark.parametrize(
    ("request_line", "headers", "settings", "code"),
    [
        (CHAT, LOCAL | PAGE | {"sec-fetch-site": "cross-site"}, LISTED, None),
        (CHAT, LOCAL | {"origin": "https://page.example:8443"}, LISTED, "origin"),
        (CHAT, LOCAL | {"sec-fetch-site": "cross-site"}, LISTED, "origin"),
        (CHAT, NAMED | PAGE, LISTED | {"no_auth": True}, "host"),
        *(
            (line, LOCAL | PAGE, LISTED, "origin")
            for line in ("GET /admin/usage", "POST /admin/replicas/add", "GET /console", "GET /metrics")
        ),
        (CHAT, LOCAL, {}, None),
        (CHAT, {}, {}, None),
        (CHAT, {"host": "[::1]:8000", "sec-fetch-mode": "cors"}, {}, None),
        (CHAT, {"host": "LocalHost."}, {}, None),
        (CHAT, {"host": "host.docker.internal:8000"}, {}, None),
        (CHAT, LOCAL | {"origin": "http://127.0.0.1:8000"}, {}, None),
        ("GET /admin/usage", LOCAL | {"sec-fetch-site": "same-origin"}, {}, None),
        ("GET /console", LOCAL | {"sec-fetch-site": "none"}, {}, None),
        ("GET /console", LOCAL | LINK, {}, None),
        ("GET /admin/usage", LOCAL | LINK, {}, "origin"),
        ("GET /console", LOCAL | LINK | {"sec-fetch-dest": "iframe"}, {}, "origin"),
        (CHAT, LOCAL | LINK, {}, "origin"),
        (CHAT, LOCAL | {"sec-fetch-site": "same-site"}, {}, "origin"),
        (CHAT, LOCAL | {"origin": "http://127.0.0.1:3000"}, {}, "origin"),
        (CHAT, LOCAL | {"origin": "null"}, {}, "origin"),
        (CHAT, LOCAL | {"origin": "https://page.example"}, {"no_auth": True}, "origin"),
        ("GET /v1/models", NAMED, {}, "host"),
        (CHAT, {"host": "127.0.0.1.page.example"}, {}, "host"),
        (CHAT, {"host": "localhost.page.example"}, {}, "host"),
        (CHAT, NAMED, {"no_auth": True}, None),
        (CHAT, NAMED | {"origin": "http://llm.example:8000"}, {"no_auth": True}, "host"),
        ("GET /admin/usage", NAMED, {"no_auth": True}, "host"),
        ("GET /admin/usage", NAMED, {"allowed_hosts": "LLM.example"}, None),
    ],
)
def test_without_keys(authenticate, request_line, headers, settings, code):
    caller, refusal = authenticate(request_line, headers, **settings)
    if code:
        assert (caller, refusal.status, refusal.code) == (None, 403, f"{code}_not_allowed")
    else:
        assert (caller.tenant, refusal) == ("default", None)
