"""What to check: the replicas in the settings, or else those of a running gateway."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import httpx
import msgspec

from gateway.config.settings import Settings
from gateway.config.sources import load_settings
from gateway.store.errors import StoreError
from gateway.upstream.model import ModelFacts
from gateway.upstream.replicas.ranks import split_rank
from serving.doctor.heads import largest_heads
from serving.errors import ServingError

DEFAULT_GATEWAY = "http://127.0.0.1:8000"


@dataclass(frozen=True, slots=True)
class Target:
    settings: Settings
    # What a running gateway holds of each model, which its own flags may have set.
    facts: Mapping[str, ModelFacts] = field(default_factory=dict)
    # The tokens of each model's largest head in the ledger, or why the ledger could not be read.
    heads: Mapping[str, int] = field(default_factory=dict)
    ledger_error: str | None = None


class _Replica(msgspec.Struct):
    url: str


class _Model(msgspec.Struct):
    id: str
    context_tokens: int
    tokenizer: str


class _Ready(msgspec.Struct):
    ready: bool
    replicas: list[_Replica] = []
    models: list[_Model] = []


def find_target(flags: Mapping[str, Any], config: Path | None, url: str | None, key: str | None) -> Target:
    if url and flags.get("replicas"):
        raise ServingError("give --url or --replica, not both")
    if flags.get("replicas"):
        flags = {**flags, "replicas": _servers(flags["replicas"])}
    settings = load_settings(flags, config, needs_replicas=False)
    if settings.replicas and not url:
        return _with_ledger(settings, {})
    ready = _ask(url or DEFAULT_GATEWAY, key)
    facts = {
        model.id: ModelFacts(model.tokenizer, model.context_tokens, model.id)
        for model in ready.models
        if not model.tokenizer.startswith("tiktoken:")
    }
    replicas = _servers(each.url for each in ready.replicas)
    return _with_ledger(load_settings({**flags, "replicas": replicas}, config), facts)


def _servers(urls: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(split_rank(url)[0] for url in urls))


def _with_ledger(settings: Settings, facts: Mapping[str, ModelFacts]) -> Target:
    try:
        return Target(settings, facts, largest_heads(settings))
    except StoreError as error:
        return Target(settings, facts, ledger_error=str(error))


def _ask(url: str, key: str | None) -> _Ready:
    url = url.rstrip("/").removesuffix("/v1")
    headers = {"authorization": f"Bearer {key.strip()}"} if key else {}
    try:
        response = httpx.get(f"{url}/ready", headers=headers, trust_env=False)
        ready = msgspec.json.decode(response.content, type=_Ready)
    except (httpx.HTTPError, httpx.InvalidURL, msgspec.DecodeError, UnicodeError):
        raise ServingError(f"no gateway answers at {url}; give its --url, or each --replica") from None
    if not ready.replicas:
        raise ServingError(
            f"{url} has no replica, or names them only to an admin; give a --key, or each --replica"
        )
    return ready
