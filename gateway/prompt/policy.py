"""Policies: how far a prompt may grow, and how deeply it is then cut."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

Share = Annotated[float, Field(ge=0, le=1)]


class Policy(BaseModel):
    """Shares are of the room. A ceiling or cap of 0 is off."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    cut_at: Share = 1.0
    cut_to: Annotated[float, Field(gt=0, lt=1)] = 0.6
    max_messages: Annotated[int, Field(ge=0)] = 0
    max_chars: Annotated[int, Field(ge=0)] = 0
    # The share of `max_messages` and `max_chars` that a cut leaves.
    keep: Annotated[float, Field(gt=0, lt=1)] = 0.5
    result_cap: Share = 0.25
    round_cap: Share = 0.4
    # Report the edits without making them.
    observe: bool = False

    @model_validator(mode="after")
    def _cuts_go_down(self) -> Self:
        if 0 < self.cut_at <= self.cut_to:
            raise ValueError(f"cut_to ({self.cut_to}) must be below cut_at ({self.cut_at})")
        return self

    @property
    def windowed(self) -> bool:
        return bool(self.cut_at or self.max_messages or self.max_chars)

    def without_window(self) -> Self:
        return self.model_copy(update={"cut_at": 0, "max_messages": 0, "max_chars": 0})


# Each is `default` but for these values.
_BUILT_IN: dict[str, dict[str, Any]] = {
    "default": {},
    "chat": {"max_messages": 40, "max_chars": 32_000},
    "agent": {"cut_at": 0.8, "cut_to": 0.4, "result_cap": 0.1, "round_cap": 0.2},
    "stable": {"cut_at": 0, "max_messages": 0, "max_chars": 0, "result_cap": 0, "round_cap": 0},
    "observe": {"observe": True},
}


def policy_fields(defined: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """The fields of the built-in policies and an operator's own, each laid over those of its `base`."""
    own = {name: {**_BUILT_IN.get(name, {}), **defined.get(name, {})} for name in [*_BUILT_IN, *defined]}

    def resolve(name: str, heirs: tuple[str, ...]) -> dict[str, Any]:
        fields = dict(own[name])
        base = fields.pop("base", None if name == "default" else "default")
        if base is None:
            return fields
        if not isinstance(base, str) or base not in own:
            raise ValueError(f"the base of {name}, {base!r}, is not a policy")
        if base in (name, *heirs):
            raise ValueError(f"{name} is based on itself")
        return resolve(base, (name, *heirs)) | fields

    return {name: resolve(name, ()) for name in own}
