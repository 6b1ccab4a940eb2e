"""Policies: how far a prompt may grow, and how deeply it is then cut."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from xxhash import xxh3_64_digest

Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0)]


def _pattern(text: str) -> str:
    try:
        matches_nothing = re.compile(text).fullmatch("")
    except re.error as error:
        raise ValueError(f"{text!r} is not a regular expression: {error}") from None
    if matches_nothing:
        raise ValueError(f"{text!r} matches empty text")
    return text


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Policy(BaseModel):
    """Shares are of the room. A ceiling or cap of 0 is off."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    cut_at: Share = 1.0
    cut_to: Annotated[float, Field(gt=0, lt=1)] = 0.6
    max_messages: Count = 0
    max_chars: Count = 0
    max_turns: Count = 0
    # The share of those three that a cut leaves.
    keep: Annotated[float, Field(gt=0, lt=1)] = 0.5
    # In place of that share: the finished turns that a cut leaves, and the turns from one cut to the next.
    keep_turns: Count = 0
    every_turns: Count = 0
    summary_model: str | None = None
    warm_cuts: bool = True
    result_cap: Share = 0.25
    round_cap: Share = 0.4
    stabilise: bool = True
    volatile: Annotated[tuple[Annotated[str, AfterValidator(_pattern)], ...], BeforeValidator(_listed)] = ()
    guards: Literal["report", "enforce"] = "report"
    max_rounds: Count = 100
    max_repeats: Count = 3
    # Report the edits without making them.
    observe: bool = False

    @model_validator(mode="after")
    def _cuts_go_down(self) -> Self:
        if 0 < self.cut_at <= self.cut_to:
            raise ValueError(f"cut_to ({self.cut_to}) must be below cut_at ({self.cut_at})")
        if 0 < self.max_turns <= self.keep_turns:
            raise ValueError(f"keep_turns ({self.keep_turns}) must be below max_turns ({self.max_turns})")
        if not self.max_turns and (self.keep_turns or self.every_turns):
            raise ValueError("keep_turns and every_turns need max_turns")
        if self.max_repeats == 1:
            raise ValueError("max_repeats must be 0, which is off, or at least 2")
        return self

    @property
    def windowed(self) -> bool:
        return bool(self.cut_at or self.max_messages or self.max_chars or self.max_turns)

    @property
    def digest(self) -> bytes:
        return _digest(self)

    def without_window(self) -> Self:
        return self.model_copy(update=_NO_WINDOW)

    def in_force(self) -> Self:
        """For an observing policy, the one that it watches on behalf of."""
        return self.model_copy(update={"observe": False})

    def hands_off(self) -> Self:
        return self.model_copy(update={**_NO_WINDOW, **_NO_CAPS, "stabilise": False, "guards": "report"})


@cache
def _digest(policy: Policy) -> bytes:
    return xxh3_64_digest(policy.model_dump_json().encode())


_NO_WINDOW = {
    "cut_at": 0.0,
    "max_messages": 0,
    "max_chars": 0,
    "max_turns": 0,
    "keep_turns": 0,
    "every_turns": 0,
}
_NO_CAPS = {"result_cap": 0.0, "round_cap": 0.0}

# Each is `default` but for these values.
_BUILT_IN: dict[str, dict[str, Any]] = {
    "default": {},
    "chat": {"max_messages": 40, "max_chars": 32_000},
    "agent": {"cut_at": 0.8, "cut_to": 0.4, "result_cap": 0.1, "round_cap": 0.2, "guards": "enforce"},
    "stable": {**_NO_WINDOW, **_NO_CAPS},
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
