"""A hosted model as the gateway serves it."""

import os
import re

from pydantic import SecretStr

from gateway.config.settings import Settings, SettingsError
from gateway.prompt.capabilities import Capabilities
from gateway.prompt.tokens import ESTIMATE, Overhead, TokenCounter
from gateway.protocol.unreadable import Medium
from gateway.upstream.model import ModelFacts, ServedModel
from gateway.upstream.replicas.health import Replica
from gateway.upstream.tokenizer import load_tokenizer

# An upload would be one in the operator's account, whichever tenant put it there.
_UNREADABLE: dict[str, frozenset[Medium]] = {
    "openai": frozenset(("video", "upload")),
    "anthropic": frozenset(("video", "upload", "audio", "file")),
}


class HostedModel:
    def __init__(self, name: str, settings: Settings) -> None:
        """Raises `SettingsError` for a key that is missing, and `NoTokenizer`."""
        self.name, self.hosting = name, settings.hosted[name]
        hosting, setting = self.hosting, f"hosted.{name}"
        self._key = _key(hosting.api_key, f"{setting}.api_key") if hosting.api_key is not None else None
        self._tenant_keys = {
            tenant: _key(key, f"{setting}.tenant_keys.{tenant}")
            for tenant, key in hosting.tenant_keys.items()
        }
        context_tokens = min(hosting.context_tokens, settings.context_tokens or hosting.context_tokens)
        tokenizer = load_tokenizer(hosting.tokenizer) if hosting.tokenizer else ESTIMATE
        counter = TokenCounter(tokenizer, Overhead(), context_tokens)
        self.served = ServedModel(
            ModelFacts(tokenizer.name, context_tokens, name), counter, settings, is_hosted=True
        )
        self.served.tasks = frozenset([hosting.task])
        self.served.capabilities = Capabilities(unreadable=_UNREADABLE[hosting.provider])
        self.reserve_tokens = max(1, int(context_tokens * settings.output_reserve))
        # What the ledger has for its replica. It is in no fleet, so nothing probes it or is placed on it.
        self.stand_in = Replica(f"hosted:{name}")
        self.running_calls = 0
        # As of its latest call.
        self.was_called = False
        self.fault: str | None = None
        # Whether it has refused thinking because what came before that had changed.
        self.binds_thinking = False

    def headers(self, tenant: str) -> dict[str, str]:
        key = self._tenant_keys.get(tenant, self._key)
        if self.hosting.provider == "openai":
            return {"authorization": f"Bearer {key}"} if key else {}
        return {"anthropic-version": self.hosting.api_version} | ({"x-api-key": key} if key else {})


def _key(given: SecretStr, setting: str) -> str:
    key = given.get_secret_value().strip()
    if variable := re.fullmatch(r"\$(\w+)|\$\{(\w+)\}", key):
        name = variable[1] or variable[2]
        if not (key := os.environ.get(name, "").strip()):
            raise SettingsError(f"{setting}: the variable {name} is not set")
    if not re.fullmatch(r"[!-~]+", key):
        raise SettingsError(f"{setting}: a key must be printable ASCII without spaces")
    return key
