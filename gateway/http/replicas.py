"""List and change the fleet. The authenticator lets only admin keys reach these paths."""

import hmac
import time
from typing import get_args

import httpx
import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import ValidationError

from gateway.config.origins import is_loopback
from gateway.config.settings import Settings, replica_url
from gateway.http.admin import PRIVATE_HEADERS
from gateway.http.console.fleet import replica_row
from gateway.protocol.errors import ApiError, invalid
from gateway.upstream.fleet import Fleet
from gateway.upstream.membership import Action, Membership
from gateway.upstream.replicas.health import Replica
from gateway.upstream.replicas.ranks import split_rank

_MAX_BODY_BYTES = 16_384


class _Change(msgspec.Struct, forbid_unknown_fields=True):
    url: str
    replica_api_key: str = ""


def add_replica_routes(app: FastAPI, settings: Settings, fleet: Fleet, membership: Membership) -> None:
    @app.get("/admin/replicas")
    async def listing() -> Response:
        rows = [_row(replica, fleet) for replica in fleet.replicas.with_leaving()]
        return JSONResponse({"replicas": rows}, headers=PRIVATE_HEADERS)

    def add_route(action: Action) -> None:
        @app.post(f"/admin/replicas/{action}")
        async def change(request: Request) -> Response:
            _check_sender(request)
            asked = await _read(request)
            if action == "add":
                _check_addition(asked, request, settings)
            await membership.change(action, asked.url)
            return await listing()

    for action in get_args(Action):
        add_route(action)


def _row(replica: Replica, fleet: Fleet) -> dict[str, object]:
    row, running_calls = replica_row(replica, fleet), len(replica.hang_detector.open_calls)
    if replica.url not in fleet.replicas:
        row["state"] = "leaving"
    elif row["state"] == "cordoned" and running_calls:
        row["state"] = "draining"
    return row | {
        "cordoned": replica.cordoned,
        "vllm": replica.is_vllm if replica.cards else None,
        "running_calls": running_calls,
        "weight": round(replica.weight(time.monotonic()), 2),
    }


def _check_sender(request: Request) -> None:
    """Whoever adds a replica gets to read prompts, so being let in without a key is not enough."""
    if request.user.keyed:
        return
    if "origin" in request.headers or "sec-fetch-site" in request.headers:
        raise ApiError(403, "Without keys, no web page may change the replicas.", code="origin_not_allowed")
    is_proxied = "forwarded" in request.headers or "x-forwarded-for" in request.headers
    if is_proxied or not (request.client and is_loopback(request.client.host)):
        message = "Without keys, the replicas can only be changed from the gateway's own machine."
        raise ApiError(403, message, code="admin_key_required")


async def _read(request: Request) -> _Change:
    # A form cannot send this type, even from a browser too old to name its origin.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError(415, "Send the body as `application/json`.", code="invalid_json")
    body = await request.state.client.read_body(_MAX_BODY_BYTES)
    try:
        asked = msgspec.json.decode(body, type=_Change)
        server, _ = split_rank(asked.url)
        return _Change(replica_url(server) + asked.url.removeprefix(server), asked.replica_api_key)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ApiError(400, f"The body must be JSON with a `url`: {error}", code="invalid_json") from None
    except ValidationError as error:
        raise invalid("url", f"`url` is invalid: {error.errors()[0]['msg']}.") from None
    except ValueError as error:
        raise invalid("url", f"`url` is invalid: {error}.") from None


def _check_addition(asked: _Change, request: Request, settings: Settings) -> None:
    # The new replica will be sent the key, which must not be a way to learn it.
    key = settings.replica_api_key.get_secret_value().strip() if settings.replica_api_key else ""
    if key and not hmac.compare_digest(asked.replica_api_key.strip().encode(), key.encode()):
        message = "A new replica is sent the gateway's `replica_api_key`, so adding one needs that key too."
        raise ApiError(403, message, code="replica_key_required", param="replica_api_key")
    url = httpx.URL(asked.url)
    is_local = is_loopback(url.host) or url.host == settings.host
    if url.netloc.decode() == request.headers.get("host") or (is_local and url.port == settings.port):
        raise invalid("url", "`url` is the gateway's own address. Give the engine's.")
