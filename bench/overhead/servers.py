"""The stub engine, and each router in front of it. One is ready once it has answered a call."""

import json
import secrets
import sys
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx

from bench.launcher import Server, ServerPlan, environment, gateway_group, gateway_plan, running
from bench.measure.peers import peer_plan
from bench.overhead import stub
from serving.ports import LOOPBACK, free_ports

LITELLM = "litellm"


@dataclass(frozen=True)
class Rig:
    model: str
    folder: Path

    def engine(self, context_tokens: int) -> AbstractContextManager[Server]:
        [port] = free_ports(1)
        argv = [sys.executable, "-m", stub.__name__, str(port), self.model, str(context_tokens)]
        return running(ServerPlan("direct", argv, environment(), port, self.folder, self._answers))

    def gateway(
        self, engine_url: str, api_key: str | None = None, **settings: Any
    ) -> AbstractContextManager[Server]:
        """`api_key` is one that the settings let in."""
        return running(gateway_plan(self.folder, [engine_url], self._answers, api_key, **settings))

    def gateways(
        self, engine_url: str, count: int, database_url: str | None, **settings: Any
    ) -> AbstractContextManager[list[Server]]:
        plan = partial(gateway_plan, self.folder, [engine_url], self._answers, **settings)
        return gateway_group(plan, count, database_url)

    def peer(self, name: str, executable: str, engine_url: str) -> AbstractContextManager[Server]:
        if name == LITELLM:
            return running(self._litellm(executable, engine_url))
        flags = ["--policy", "cache_aware"]
        return running(peer_plan(name, executable, flags, [engine_url], self.folder, self._answers))

    def _litellm(self, executable: str, engine_url: str) -> ServerPlan:
        [port], config = free_ports(1), self.folder / "litellm.yaml"
        upstream = {"model": f"hosted_vllm/{self.model}", "api_base": f"{engine_url}/v1", "api_key": "unused"}
        config.write_text(
            json.dumps({"model_list": [{"model_name": self.model, "litellm_params": upstream}]})
        )
        argv = [executable, "--config", str(config), "--host", LOOPBACK, "--port", str(port)]
        # It does not start without a key, and it would fetch a price list.
        key = f"sk-{secrets.token_hex(24)}"
        variables = environment() | {"LITELLM_MASTER_KEY": key, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        return ServerPlan(LITELLM, argv, variables, port, self.folder, self._answers, key)

    def _answers(self, http: httpx.Client, url: str) -> bool:
        body = {"model": self.model, "messages": [{"role": "user", "content": "Are you there?"}]}
        return http.post(f"{url}/v1/chat/completions", json=body).is_success
