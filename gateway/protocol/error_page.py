"""A refusal as a web page, for a person who opens the console."""

from base64 import b64encode
from collections.abc import Mapping
from hashlib import sha256
from html import escape

from gateway.protocol.errors import ApiError

# Inline, since the console's own style sheets are refused too.
_STYLE = "body { max-width: 36em; margin: 15vh auto; padding: 0 1em; font: 1rem/1.5 system-ui, sans-serif }"
_STYLE_HASH = b64encode(sha256(_STYLE.encode()).digest()).decode()
_POLICY = f"default-src 'none'; style-src 'sha256-{_STYLE_HASH}'; frame-ancestors 'none'"
PAGE_HEADERS = {
    "content-type": "text/html; charset=utf-8",
    "content-security-policy": _POLICY,
    "cache-control": "no-store",
    "x-content-type-options": "nosniff",
}
_SIGN_IN = (
    '<p><a href="">Sign in</a> with any user name, and an admin key as the password.</p>'
    "<p>To make an admin key, run <code>warmline keys create NAME --admin</code>.</p>"
)


def wants_page(path: str, request_headers: Mapping[str, str]) -> bool:
    return path.rstrip("/") == "/console" and "text/html" in request_headers.get("accept", "")


def error_page(error: ApiError) -> bytes:
    # The API's own message names headers, which nobody can set in a browser.
    message = "The console needs an admin key." if error.code == "missing_api_key" else error.message
    pieces = escape(message).split("`")
    reason = "".join(f"<code>{piece}</code>" if index % 2 else piece for index, piece in enumerate(pieces))
    advice = _SIGN_IN if error.status == 401 else ""
    return (
        '<!doctype html><html lang="en"><title>Warmline</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta name="color-scheme" content="light dark"><style>{_STYLE}</style>'
        f"<h1>The console cannot be opened</h1><p>{reason}</p>{advice}</html>"
    ).encode()
