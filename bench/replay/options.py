"""What the operator asked a replay for."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from bench.errors import BenchError
from bench.policies import Policies, policy_settings
from bench.workloads.faults import chosen_faults


@dataclass(frozen=True, kw_only=True)
class Options:
    policies: Sequence[str] = ()
    own_policies: Policies = field(default_factory=dict)
    faults: Sequence[str] = ()
    # The first so many of the file, with those of the warm-up. None is all.
    conversations: int | None = None
    warm_up: int = 0
    concurrency: int = 1
    checks_causes: bool = False

    # Of the stand-in engines, which serve unless there are URLs.
    replicas: int | None = None
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    context_tokens: int | None = None
    replica_urls: Sequence[str] = ()

    # Of the gateways, which are launched unless there are URLs.
    gateways: int | None = None
    database_url: str | None = None
    gateway_urls: Sequence[str] = ()
    api_key: str | None = None

    def __post_init__(self) -> None:
        chosen_faults(self.faults)
        if self.replicas and self.replica_urls:
            raise BenchError("give --replicas for stand-in engines or --replica for running ones, not both")
        if self.gateway_urls:
            if not self.replica_urls:
                raise BenchError("--url needs a --replica for each engine behind it, which count the tokens")
            if self.gateways or self.database_url or self.context_tokens or self.own_policies:
                raise BenchError(
                    "--gateways, --gateway-config, --database-url and --context-tokens do not go with --url"
                )
        else:
            for policy in self.policies:
                policy_settings(policy, self.own_policies)
        others = (self.policies, self.faults, self.warm_up, self.replicas, self.replica_urls, self.gateways)
        if self.checks_causes and (any(others) or self.own_policies or self.concurrency > 1):
            raise BenchError(
                "--check-causes has its own engines, policies and faults; it takes only --conversations, "
                "--context-tokens and --tokenizer"
            )
