"""What the operator says of a hosted model. The gateway asks its provider nothing."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    HttpUrl,
    SecretStr,
    TypeAdapter,
    model_validator,
)
from pydantic_settings import NoDecode

from gateway.config.keys import tenant_name
from gateway.config.tenant import Commas
from gateway.protocol.model_tasks import TASK_PATHS

_ANTHROPIC_ONLY = ("api_version", "cache_ttl")
_OWN_DOMAINS = (".openai.com", ".anthropic.com", ".azure.com")


def bare_url(text: str, key_setting: str) -> str:
    url = TypeAdapter(HttpUrl).validate_python(text)
    if url.username or url.password or url.query or url.fragment:
        raise ValueError(f"give only scheme, host, port and path; a key goes in `{key_setting}`")
    return str(url).rstrip("/")


def _base_url(text: str) -> str:
    if not re.match("https?://", text, re.IGNORECASE):
        raise ValueError("start it with https:// or http://")
    return bare_url(text, "api_key")


_Fields = Annotated[tuple[str, ...], NoDecode, Commas]


class Hosting(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    provider: Literal["openai", "anthropic"]
    # It has no default, so that prompts go only to an address that the operator has written down.
    base_url: Annotated[str, AfterValidator(_base_url)]
    context_tokens: Annotated[int, Field(ge=256)]
    task: Literal["generate", "embed", "rerank"] = "generate"
    # The provider's name for it, if that is another.
    model: Annotated[str, Field(min_length=1)] | None = None
    # Each is a key, or `$NAME` for the variable that holds one.
    api_key: SecretStr | None = None
    tenant_keys: dict[Annotated[str, AfterValidator(tenant_name)], SecretStr] = {}
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tokenizer: str | None = None
    cache_marks: bool | None = None
    cache_ttl: Literal["5m", "1h"] = "5m"
    # YAML reads one as a date.
    api_version: Annotated[str, BeforeValidator(str), Field(pattern=r"^\d{4}-\d\d-\d\d$")] = "2026-10-21"
    ignore_fields: _Fields = ()
    pass_fields: _Fields = ()
    timeout_s: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 600.0
    proxy: HttpUrl | None = None

    @model_validator(mode="after")
    def _fits_its_provider(self) -> Self:
        for name in _ANTHROPIC_ONLY:
            if name in self.model_fields_set and self.provider != "anthropic":
                raise ValueError(f"`{name}` is only for the provider anthropic")
        if self.task != "generate" and self.provider != "openai":
            raise ValueError(f"the task {self.task} is only for the provider openai")
        return self

    @property
    def url(self) -> str:
        """`base_url` is as the provider's SDK takes it, or with or without its `/v1`."""
        if self.provider == "anthropic":
            return self.base_url.removesuffix("/v1") + "/v1/messages"
        has_path = self.base_url.count("/") > 2
        return self.base_url + ("" if has_path else "/v1") + TASK_PATHS[self.task][0].removeprefix("/v1")

    @property
    def is_providers_own(self) -> bool:
        """As against another server with the same API, whose defaults are not known."""
        return f".{urlsplit(self.base_url).hostname}".endswith(_OWN_DOMAINS)

    @property
    def marks_cache(self) -> bool:
        """Only OpenAI's newer models take a mark."""
        return self.provider == "anthropic" if self.cache_marks is None else self.cache_marks
