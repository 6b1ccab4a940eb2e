"""The gateway's settings, and what values each may take."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, HttpUrl, SecretStr, field_validator, model_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from gateway.config.discovery import source_address
from gateway.config.gpus import GpuCounts, HourPrices, number_for
from gateway.config.hosting import Hosting, bare_url
from gateway.config.keys import parse_keys, tenant_name
from gateway.config.origins import web_origin
from gateway.config.tenant import Commas, Tenant
from gateway.prompt.policy import Policy, policy_fields
from gateway.protocol.request import ENGINE_FIELDS

PREFIX = "WARMLINE_"
_MB = 2**20
_ModelName = Annotated[str, Field(min_length=1, max_length=1024)]
_PolicyName = Annotated[str, Field(pattern=r"^[a-z0-9_-]+$")]
# It goes into a response header.
_HostedName = Annotated[str, Field(pattern=r"^[!-~]{1,200}$")]
# Marks a setting that changes without a restart. Whatever uses it must get it from `LiveSettings`.
RELOADS = object()


class SettingsError(Exception):
    pass


def replica_url(text: str) -> str:
    if "://" not in text:
        raise ValueError("start it with http:// or https://")
    return bare_url(text, "replica_api_key").removesuffix("/v1")


def _engine_field(name: str) -> str:
    if name not in ENGINE_FIELDS:
        raise ValueError(f"{name!r} is not one of {', '.join(ENGINE_FIELDS)}")
    return name


def _tenant_or_all(name: str) -> str:
    return name if name == "*" else tenant_name(name)


def _host_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise ValueError("give a host name, without scheme or port")
    return name.lower().removesuffix(".")


class Settings(BaseSettings):
    """Each field's docstring is its row in docs/settings.md."""

    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_nested_delimiter="__", env_ignore_empty=True, extra="forbid", frozen=True
    )

    replicas: Annotated[list[Annotated[str, AfterValidator(replica_url)]], NoDecode, Commas] = []
    """The engines' URLs. More can be [added while running](replicas.md#changing-the-fleet)."""
    discover: Annotated[list[Annotated[str, AfterValidator(source_address)]], NoDecode, Commas] = []
    """Kubernetes Services and DNS names at which to [find replicas](replicas.md#discovery)."""
    replica_api_key: SecretStr | None = None
    """Sent to the replicas as a bearer token."""
    hosted: dict[_HostedName, Hosting] = {}
    """[Models at OpenAI or Anthropic](hosted.md), beside the replicas or in place of them."""
    host: Annotated[str, Field(min_length=1)] = "127.0.0.1"
    """The address to listen on. Any but a loopback address needs [API keys](tenants.md) or `no_auth`."""
    port: Annotated[int, Field(ge=1, le=65535)] = 8000
    """Where the API, the console and the metrics are served."""
    data_dir: Annotated[Path, AfterValidator(Path.expanduser)] = Path("~/.local/share/warmline")
    """The folder for [the gateway's files](#the-data-folder)."""
    secret: Annotated[SecretStr, Field(min_length=16)] | None = None
    """A secret of at least 16 characters, from which tenants' cache salts and conversations' hashes are
    derived. Unless set, it is generated once and kept in the data folder, or [in
    PostgreSQL](gateways.md#the-secret)."""
    database_url: SecretStr | None = None
    """`postgresql://USER:PASSWORD@HOST:PORT/NAME`. Without it, the store is SQLite in `data_dir`."""
    # With the port, it must fit the name of a PostgreSQL session.
    cluster_host: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]+$", max_length=48)] | None = None
    """The address at which [other gateways reach this one](gateways.md#how-gateways-reach-each-other). Set it
    only if the one that the gateway finds by itself is wrong."""
    cluster_port: Annotated[int, Field(ge=0, le=65535)] = 0
    """The port for other gateways, which is open only on PostgreSQL. 0 takes any that is free."""
    ledger_days: Annotated[int, Field(ge=0)] = 90
    """How long the [ledger](ledger.md) keeps a call. 0 is for ever."""
    replica_gpus: Annotated[GpuCounts, RELOADS] = {}
    """How many GPUs a replica has, for [GPU seconds](costs.md): a number, or one for each model or URL.
    Unless set, it is 1. `warmline up` and the chart set it."""
    gpu_hour_price: Annotated[HourPrices, RELOADS] = {}
    """The [price](costs.md) of one GPU for an hour: a number, or one for each model or URL."""
    transcripts: bool = False
    """Also keep each conversation's [text](ledger.md#transcripts)."""
    transcript_days: Annotated[int, Field(ge=1)] = 30
    """How long a transcript is kept."""
    response_days: Annotated[int, Field(ge=0)] = 30
    """How long [stored responses](responses.md#stored-responses) are kept. 0 stores none."""

    keys: Annotated[list[SecretStr], NoDecode] = []
    """[API keys](tenants.md#keys) that you made yourself, each `TENANT:KEY` or `TENANT:KEY:admin`. To change
    them without a restart, use `keys_file`."""
    keys_file: Annotated[Path, AfterValidator(Path.expanduser)] | None = None
    """A file of API keys in that form, one on each line. Changes to the file need no restart."""
    no_auth: bool = False
    """Allow the gateway to run [without keys](tenants.md#without-keys) even though other hosts can reach it,
    or it had keys before."""
    allowed_hosts: Annotated[list[Annotated[str, AfterValidator(_host_name)]], NoDecode, Commas] = []
    """More host names under which a gateway [without keys](tenants.md#without-keys) answers."""
    cors_origins: Annotated[list[Annotated[str, AfterValidator(web_origin)]], NoDecode, Commas] = []
    """The origins whose [web pages](api.md#calls-from-a-web-page) may call the API."""
    tenants: Annotated[dict[Annotated[str, AfterValidator(tenant_name)], Tenant], RELOADS] = {}
    """[Models, policies and limits](tenants.md#models-policies-and-limits), by tenant."""
    tenant_defaults: Annotated[Tenant, RELOADS] = Tenant()
    """The values for whatever a tenant does not set in `tenants`."""
    shared_cache_tenants: Annotated[
        list[Annotated[str, AfterValidator(_tenant_or_all)]], NoDecode, Commas, RELOADS
    ] = []
    """Tenants that may use [servers](replicas.md#servers-that-are-not-vllm) and
    [hosted models](hosted.md#tenants) that cannot keep their caches apart, or `*`."""

    aliases: Annotated[dict[_ModelName, _ModelName], RELOADS] = {}
    """[Other names](replicas.md#aliases) for served models."""
    tokenizer: str | None = None
    """The tokenizer's Hugging Face name or folder. Set it if the engine loads its model from a path that the
    gateway does not have."""
    context_tokens: Annotated[int, Field(ge=256)] | None = None
    """Use no more of a model's context than this. Unless set, the gateway uses what the replicas report, or
    131,072 if they report nothing."""
    output_reserve: Annotated[float, Field(ge=0, lt=1)] = 0.125
    """The share of the context that is kept free for the answer when a prompt is cut."""
    policy: Annotated[str, RELOADS] = "default"
    """The [policy](policies.md) for calls that name none."""
    model_policies: Annotated[dict[str, str], RELOADS] = {}
    """For each model or alias, a policy to use in place of `policy`."""
    policies: Annotated[dict[_PolicyName, Policy], RELOADS] = Field(default_factory=dict)
    """[Your own policies](policies.md#your-own-policies)."""

    allow_fields: Annotated[
        list[Annotated[str, AfterValidator(_engine_field)]], NoDecode, Commas, RELOADS
    ] = []
    """The [fields that steer vLLM itself](api.md#requests) which clients may send."""
    max_body_mb: Annotated[int, Field(ge=1)] = 32
    """The largest request body, in MiB."""
    max_open_requests: Annotated[int, Field(ge=1, le=1_000_000)] = 5000
    """The most [requests open at once](limits.md#open-requests)."""
    max_open_mb: Annotated[int, Field(ge=1)] = 1024
    """The most that the bodies of all open requests may hold together, in MiB. It is raised to twice
    `max_body_mb` if it is less."""
    client_timeout_s: Annotated[float, Field(ge=1, allow_inf_nan=False)] = 60.0
    """How long a [slow client](limits.md#slow-clients) may send nothing, or read nothing."""
    tree_mb: Annotated[int, Field(ge=1)] = 64
    """Memory for recognising conversations and explaining their misses, in MiB. A conversation that no longer
    fits is read from the database when it returns."""
    memo_mb: Annotated[int, Field(ge=1)] = 64
    """Memory for each model's token counts and capped results, in MiB."""
    health_interval_s: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 2.0
    """Time between [health checks](replicas.md#failures)."""
    max_wait_s: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 120.0
    """The longest that a call [waits for room](scheduling.md) on a replica."""
    max_unstreamed_wait_s: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 45.0
    """The longest wait for a call that is not streamed. It is shorter because proxies often close a
    connection that is silent for a minute."""
    drain_s: Annotated[int, Field(ge=0)] = 30
    """How long calls in progress get [after SIGTERM](replicas.md#stopping-the-gateway)."""
    notice_s: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.0
    """How long the gateway keeps taking new calls after SIGTERM, so that load balancers have time to stop
    sending them."""

    log_format: Literal["auto", "json", "text"] = "auto"
    """`json` or `text`. `auto` is text on a terminal and under `warmline up`. See
    [logs](telemetry.md#logs)."""
    otlp_endpoint: HttpUrl | None = None
    """A collector's OTLP/HTTP address, which turns on [traces](telemetry.md#traces)."""

    @field_validator("policies", mode="before")
    @classmethod
    def _with_built_in(cls, defined: Any) -> Any:
        if not isinstance(defined, dict) or not all(isinstance(fields, dict) for fields in defined.values()):
            raise ValueError("give each policy's name and, under it, its settings")
        return policy_fields(defined)

    @field_validator("keys", mode="before")
    @classmethod
    def _key_entries(cls, given: Any) -> Any:
        entries = re.split(r"[,\n]", given) if isinstance(given, str) else given
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise ValueError("give a list of TENANT:KEY or TENANT:KEY:admin")
        if not parse_keys(entries, "entry") and entries:
            raise ValueError("it is set, but holds no key")
        return entries

    @field_validator("tenants", mode="before")
    @classmethod
    def _bare_names(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {str(name): {} if fields is None else fields for name, fields in given.items()}

    @field_validator("aliases")
    @classmethod
    def _no_chains(cls, aliases: dict[str, str]) -> dict[str, str]:
        for alias, target in aliases.items():
            if target in aliases:
                raise ValueError(f"{alias!r} must name a served model, and {target!r} is itself an alias")
        return aliases

    @model_validator(mode="after")
    def _policies_exist(self) -> Self:
        named = [("policy", self.policy)]
        named += [(f"model_policies.{model}", name) for model, name in self.model_policies.items()]
        tenants = {f"tenants.{name}": tenant for name, tenant in self.tenants.items()}
        for setting, tenant in {"tenant_defaults": self.tenant_defaults, **tenants}.items():
            named += [(f"{setting}.policies", name) for name in tenant.policies or ()]
            named += [(f"{setting}.policy", tenant.policy)] if tenant.policy else []
        for setting, name in named:
            if name not in self.policies:
                raise ValueError(f"{setting}: {name!r} is not one of {', '.join(self.policies)}")
        return self

    @model_validator(mode="after")
    def _hosted_only_by_name(self) -> Self:
        self.check_hosted_names()
        return self

    def check_hosted_names(self) -> None:
        for name in self.hosted.keys() & self.aliases.keys():
            raise ValueError(f"aliases: {name!r} is the name of a hosted model")
        for name, policy in self.policies.items():
            if (writer := policy.summary_model) and self.unaliased(writer) in self.hosted:
                raise ValueError(
                    f"policies.{name}.summary_model: {writer!r} is hosted, and gets only calls that name it"
                )

    def tenant(self, name: str) -> Tenant:
        own = self.tenants.get(name)
        return own.over(self.tenant_defaults) if own else self.tenant_defaults

    def unaliased(self, name: str) -> str:
        return self.aliases.get(name, name)

    def policy_for(self, tenant: str, model: str, asked: str | None = None) -> str:
        """An alias with no policy of its own has that of its model."""
        policies = self.model_policies
        fallback = policies.get(model) or policies.get(self.unaliased(model), self.policy)
        return self.tenant(tenant).choose_policy(asked, fallback, self.policies)

    def gpu_rates(self, names: Sequence[str]) -> tuple[float, float | None]:
        """A replica's GPUs and the price of an hour of each, by the first of its names that is listed."""
        return number_for(self.replica_gpus, names) or 1.0, number_for(self.gpu_hour_price, names)

    def shares_cache(self, tenant: str) -> bool:
        return tenant in self.shared_cache_tenants or "*" in self.shared_cache_tenants

    @property
    def replica_headers(self) -> dict[str, str]:
        key = self.replica_api_key
        return {"authorization": f"Bearer {key.get_secret_value().strip()}"} if key else {}

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mb * _MB

    @property
    def max_open_bytes(self) -> int:
        return max(self.max_open_mb, 2 * self.max_body_mb) * _MB

    @property
    def tree_bytes(self) -> int:
        return self.tree_mb * _MB

    @property
    def memo_bytes(self) -> int:
        return self.memo_mb * _MB


RELOADED = tuple(name for name, field in Settings.model_fields.items() if RELOADS in field.metadata)
