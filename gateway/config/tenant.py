"""What a tenant may use. A refusal names nothing that it may not, nor tells whether that exists."""

import math
import operator
from collections.abc import Collection, Iterable
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field
from pydantic_settings import NoDecode

from gateway.protocol.errors import ApiError, invalid

_POLICY_HEADER = "x-warmline-policy"


def _split(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


Commas = BeforeValidator(_split)
# None is all of them.
_Names = Annotated[
    tuple[str, ...] | None, NoDecode, Commas, AfterValidator(lambda names: None if names == ("*",) else names)
]
_Limit = Annotated[int, Field(ge=0, le=10**15)]
# One that is off is left out when gateways compare their settings, so that an older release's are the same.
_TokenBudget = Annotated[_Limit, Field(exclude_if=operator.not_)]
_GpuBudget = Annotated[float, Field(ge=0, le=10**15, allow_inf_nan=False, exclude_if=operator.not_)]
_BUDGETS = ("tokens_per_day", "tokens_per_month", "gpu_seconds_per_day", "gpu_seconds_per_month")
_budget_limits = operator.attrgetter(*_BUDGETS)


class Tenant(BaseModel):
    """A list that is not given, or is `*`, allows everything, and a limit of 0 is off."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    models: _Names = None
    policies: _Names = None
    policy: str | None = None
    batch: bool = False
    requests_per_minute: _Limit = 0
    concurrency: _Limit = 0
    tokens_per_minute: _Limit = 0
    stored_mb: _Limit = 512
    tokens_per_day: _TokenBudget = 0
    tokens_per_month: _TokenBudget = 0
    gpu_seconds_per_day: _GpuBudget = 0
    gpu_seconds_per_month: _GpuBudget = 0

    @property
    def has_budget(self) -> bool:
        return any(_budget_limits(self))

    @property
    def budgets(self) -> dict[str, float]:
        """Those that are on."""
        return {name: limit for name, limit in zip(_BUDGETS, _budget_limits(self), strict=True) if limit}

    @property
    def quota_bytes(self) -> float:
        """The most text that it may have in the store."""
        return self.stored_mb * 2**20 or math.inf

    def over(self, defaults: "Tenant") -> "Tenant":
        return defaults.model_copy(update={name: getattr(self, name) for name in self.model_fields_set})

    def may_use(self, name: str) -> bool:
        return self.models is None or name in self.models

    def model_refusal(self, name: str, usable: Iterable[str]) -> ApiError:
        choice = ", ".join(usable) or "none"
        if not self.may_use(name):
            message = f"This key may not use that model. It may use: {choice}."
            return ApiError(403, message, code="model_not_allowed", param="model")
        message = f"The model `{name}` is not served here. Served: {choice}."
        return ApiError(404, message, code="model_not_found", param="model")

    def choose_policy(self, asked: str | None, fallback: str, defined: Collection[str]) -> str:
        """`fallback` is the model's policy, or else the gateway's."""
        assigned = self.policy or fallback
        choices = defined if self.policies is None else dict.fromkeys((*self.policies, assigned))
        if not asked or asked in choices:
            return asked or assigned
        message = f"`{_POLICY_HEADER}` must be one of {', '.join(choices)}."
        if self.policies is None:
            raise invalid(_POLICY_HEADER, message)
        raise ApiError(403, message, code="policy_not_allowed", param=_POLICY_HEADER)
