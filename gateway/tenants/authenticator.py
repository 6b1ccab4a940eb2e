"""Who may use which path. Every request passes here first."""

from base64 import b64decode
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from gateway.config.keys import KEYLESS, Caller
from gateway.config.origins import is_cross_origin, is_own_host
from gateway.config.settings import Settings
from gateway.protocol.errors import ApiError
from gateway.protocol.model_tasks import PASSTHROUGH_PATHS
from gateway.protocol.times import utc_time
from gateway.tenants.key_store import KeyStore

_OPEN_PATHS = ("/health", "/ready")
_READS = ("GET", "HEAD")


class AuthResult(NamedTuple):
    # None for a stranger. A known caller can be refused too.
    caller: Caller | None
    refusal: ApiError | None = None


class Authenticator:
    def __init__(self, settings: Settings, key_store: KeyStore) -> None:
        self._settings, self._key_store = settings, key_store

    def authenticate(self, method: str, path: str, headers: Mapping[str, str]) -> AuthResult:
        result = (self._by_key if self._key_store.required else self._by_origin)(method, path, headers)
        return AuthResult(result.caller) if path in _OPEN_PATHS else result

    def _by_key(self, method: str, path: str, headers: Mapping[str, str]) -> AuthResult:
        # A browser adds Basic credentials by itself, whichever page asks, so they may only read.
        browsable = method in _READS and (_under("/console", path) or _under("/admin", path))
        keys = list(_keys(headers, basic=browsable))
        caller = next(filter(None, map(self._key_store.caller, keys)), None)
        if caller and (caller.admin or is_for_clients(path)):
            return AuthResult(caller)
        needs_admin = "This needs an admin key."
        if caller and not (browsable and _scheme(headers) == "basic"):
            return AuthResult(caller, ApiError(403, needs_admin, code="admin_key_required"))
        # After anything but a 401, a browser would not ask for another key.
        challenge = {"www-authenticate": f'{"Basic" if browsable else "Bearer"} realm="Warmline"'}
        if caller:
            message, code = needs_admin, "admin_key_required"
        elif expired_s := next(filter(None, map(self._key_store.expired_at_s, keys)), None):
            message, code = f"The API key expired at {utc_time(expired_s)}.", "expired_api_key"
        elif keys:
            message, code = "The API key is unknown or revoked.", "invalid_api_key"
        else:
            message, code = "Send an API key in `Authorization: Bearer` or `x-api-key`.", "missing_api_key"
        return AuthResult(caller, ApiError(401, message, code=code, headers=challenge))

    def _by_origin(self, method: str, path: str, headers: Mapping[str, str]) -> AuthResult:
        # Beyond loopback, programs come under any name. A page cannot POST without giving its origin.
        any_host = (
            self._settings.no_auth
            and "origin" not in headers
            and (is_for_clients(path) or path == "/metrics")
        )
        if not (any_host or is_own_host(headers.get("host", ""), self._settings.allowed_hosts)):
            message = "Without keys, the gateway answers under this host name only if `allowed_hosts` has it."
            return AuthResult(None, ApiError(403, message, code="host_not_allowed"))
        follows_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
        if is_cross_origin(headers) and not (
            (follows_link and _under("/console", path))
            or is_listed_page(self._settings.cors_origins, path, headers)
        ):
            message = (
                "Without keys, pages of other origins may call only the API, and only if in `cors_origins`."
            )
            return AuthResult(None, ApiError(403, message, code="origin_not_allowed"))
        return AuthResult(self._key_store.with_nonce(KEYLESS))


def is_listed_page(origins: Collection[str], path: str, headers: Mapping[str, str]) -> bool:
    """Whether a page that the operator has listed asks for a path that such pages may use."""
    return headers.get("origin") in origins and is_for_clients(path)


def is_for_clients(path: str) -> bool:
    return _under("/v1", path) or path in PASSTHROUGH_PATHS or path == "/openapi.json"


def _under(folder: str, path: str) -> bool:
    return path == folder or path.startswith(folder + "/")


def _scheme(headers: Mapping[str, str]) -> str:
    return headers.get("authorization", "").partition(" ")[0].lower()


def _keys(headers: Mapping[str, str], basic: bool) -> Iterator[str]:
    """Some clients fill both headers, one of them with a placeholder."""
    credentials = headers.get("authorization", "").partition(" ")[2].strip()
    if credentials and _scheme(headers) == "bearer":
        yield credentials
    if key := headers.get("x-api-key", "").strip():
        yield key
    if basic and _scheme(headers) == "basic":
        try:
            yield b64decode(credentials).decode("latin-1").partition(":")[2].strip()
        except ValueError:
            yield ""
