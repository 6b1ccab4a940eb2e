"""The policies that `--policy` can ask of a gateway that the bench starts."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from bench.errors import BenchError
from gateway.config.settings import SettingsError
from gateway.config.sources import load_settings
from gateway.prompt.policy import Policy, policy_fields

# As in the setting `policies`.
Policies = Mapping[str, Mapping[str, Any]]

# The name that such a gateway knows the chosen policy by.
CHOSEN = "bench-choice"


def own_policies(config: Path | None) -> tuple[str | None, Policies]:
    """A settings file's `policy`, if it sets one, and its `policies`."""
    if not config:
        return None, {}
    try:
        settings = load_settings({}, config, needs_replicas=False)
    except SettingsError as error:
        raise BenchError(f"--gateway-config: {error}") from None
    policies = {name: policy.model_dump(mode="json") for name, policy in settings.policies.items()}
    return settings.policy if "policy" in settings.model_fields_set else None, policies


def policy_settings(policy: str, own: Policies) -> dict[str, Any]:
    """Of a policy's name, or of a policy written in YAML."""
    try:
        given = YAML(typ="safe", pure=True).load(policy)
        if not isinstance(given, dict) and policy not in (names := policy_fields(own)):
            hint = "" if own else ". For one of your own, give --gateway-config"
            raise ValueError(f"it is not one of {', '.join(names)}, nor a policy in YAML{hint}")
        fields = given if isinstance(given, dict) else {"base": policy}
        checked = Policy.model_validate(policy_fields({**own, CHOSEN: fields})[CHOSEN])
    except (YAMLError, ValueError) as error:
        raise BenchError(f"--policy {policy}: {error}") from None
    if checked.summary_model:
        raise BenchError(
            f"--policy {policy}: the bench starts no model to write summaries; give a running gateway's --url"
        )
    return fields
