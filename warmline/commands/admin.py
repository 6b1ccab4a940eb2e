"""Calls to a running gateway's admin routes."""

import json
import ssl
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any


class Failure(Exception):
    pass


def gateway_url(url: str | None, config: Path | None) -> str:
    """The one given, or else where a gateway with these settings listens."""
    if url is not None:
        return url
    from gateway.config.settings import SettingsError
    from gateway.config.sources import load_settings
    from serving.ports import local_url

    try:
        settings = load_settings({}, config, needs_replicas=False)
    except SettingsError as error:
        raise Failure(f"{error}\nMend the settings, or name the gateway with --url") from None
    return local_url(settings.host, settings.port)


def ask_gateway(
    url: str, key: str | None, name: str, parameters: Mapping[str, Any] | None = None, body: object = None
) -> Iterator[bytes]:
    """What an admin route answers. A body is posted."""
    import httpx

    from gateway.protocol.names import printable

    key = (key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise Failure("--key holds characters that no key has")
    try:
        with httpx.stream(
            "GET" if body is None else "POST",
            f"{url.rstrip('/').removesuffix('/v1')}/admin/{name}",
            params=parameters,
            json=body,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(60, connect=5),
            # The key goes to no proxy, and the system's certificates are trusted.
            trust_env=False,
            verify=url.lower().startswith("https") and ssl.create_default_context(),
        ) as response:
            if response.status_code != 200:
                raise Failure(printable(_refusal(response.status_code, response.read())))
            yield from response.iter_bytes()
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        # What comes before an @ may be a password.
        raise Failure(printable(f"cannot ask the gateway at {url.rpartition('@')[2]}: {error}")) from None


def _refusal(status: int, body: bytes) -> str:
    if status == 401 or b"admin_key_required" in body:
        return "the gateway wants an admin key: give a valid one in --key or WARMLINE_ADMIN_KEY"
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, TypeError, KeyError):
        return f"--url answered with status {status}, and not as a Warmline gateway does"
