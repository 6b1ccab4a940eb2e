"""What the operator asked a replay for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from bench.errors import BenchError
from bench.workloads.faults import chosen_faults
from gateway.prompt.policy import Policy, policy_fields

# The name that a launched gateway knows the policy by.
REPLAYED = "replayed"


@dataclass(frozen=True, kw_only=True)
class Options:
    policies: Sequence[str] = ()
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
            if self.gateways or self.database_url or self.context_tokens:
                raise BenchError("--gateways, --database-url and --context-tokens do not go with --url")
        else:
            for policy in self.policies:
                policy_settings(policy)
        others = (self.policies, self.faults, self.warm_up, self.replicas, self.replica_urls, self.gateways)
        if self.checks_causes and (any(others) or self.concurrency > 1):
            raise BenchError(
                "--check-causes has its own engines, policies and faults; it takes only --conversations, "
                "--context-tokens and --tokenizer"
            )


def policy_settings(policy: str) -> dict[str, Any]:
    """Of a built-in policy's name, or of a policy written in YAML."""
    try:
        given = YAML(typ="safe", pure=True).load(policy)
        if not isinstance(given, dict) and policy not in (names := policy_fields({})):
            raise ValueError(f"it is not one of {', '.join(names)}, nor a policy in YAML")
        # With no pause between calls, a warming call would race the next one.
        fields = (given if isinstance(given, dict) else {"base": policy}) | {"warm_cuts": False}
        checked = Policy.model_validate(policy_fields({REPLAYED: fields})[REPLAYED])
    except (YAMLError, ValueError) as error:
        raise BenchError(f"--policy {policy}: {error}") from None
    if checked.summary_model:
        raise BenchError(f"--policy {policy}: a replay has no model to write summaries")
    return fields
