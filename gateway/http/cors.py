"""CORS: let web pages of the origins that the operator lists call the API, and no other route."""

import re
from collections.abc import Collection, Mapping

from gateway.protocol.errors import ApiError
from gateway.tenants.authenticator import is_for_clients, is_listed_page

_HEADER_NAMES = re.compile(r"[\w!#$%&'*+.^`|~, \t-]+", re.ASCII)
# How long a browser may go on sending for an origin that has been taken off the list.
_MAX_AGE_S = 600


def is_preflight(method: str, headers: Mapping[str, str]) -> bool:
    return method == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers


def cors_headers(origins: Collection[str], path: str, headers: Mapping[str, str]) -> dict[str, str]:
    """For any response. Credentials are never allowed, so a page must bring a key of its own."""
    if not is_listed_page(origins, path, headers):
        return {"vary": "origin"} if is_for_clients(path) else {}
    return {
        "vary": "origin",
        "access-control-allow-origin": headers["origin"],
        "access-control-expose-headers": "*",
    }


def preflight_headers(origins: Collection[str], path: str, headers: Mapping[str, str]) -> dict[str, str]:
    """Raises `ApiError` for a page that may not call this path."""
    if not is_listed_page(origins, path, headers):
        message = "Web pages may call only the API's routes, and only from the origins in `cors_origins`."
        raise ApiError(403, message, code="origin_not_allowed")
    allowed = {"access-control-allow-methods": "GET, POST, DELETE", "access-control-max-age": str(_MAX_AGE_S)}
    # SDKs add many headers of their own, and `*` does not cover `Authorization`.
    if _HEADER_NAMES.fullmatch(names := headers.get("access-control-request-headers", "")):
        allowed["access-control-allow-headers"] = names
    if headers.get("access-control-request-private-network") == "true":
        allowed["access-control-allow-private-network"] = "true"
    return allowed
