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
    """Shares are of the room. A ceiling or cap of 0 is off, and one of None acts only at need."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    cut_at: Share | None = None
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
    result_cap: Share | None = None
    round_cap: Share | None = None
    stabilise: bool = True
    volatile: Annotated[tuple[Annotated[str, AfterValidator(_pattern)], ...], BeforeValidator(_listed)] = ()
    # Two repairs that can change what a model does.
    move_blocks: bool = False
    retain_history: bool = False
    guards: Literal["report", "enforce"] = "report"
    max_rounds: Count = 100
    max_repeats: Count = 3
    # Report the edits without making them.
    observe: bool = False

    @model_validator(mode="after")
    def _cuts_go_down(self) -> Self:
        if self.cut_at and self.cut_at <= self.cut_to:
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
        return bool(self.cut_at != 0 or self.max_messages or self.max_chars or self.max_turns)

    @property
    def may_cap(self) -> bool:
        return self.result_cap != 0 or self.round_cap != 0

    @property
    def acts_ahead(self) -> bool:
        """Whether it sets a ceiling or a cap, and so removes text from requests that fit."""
        return any(getattr(self, name) for name in _WHOLE)

    @property
    def digest(self) -> bytes:
        return _digest(self)

    def whole(self) -> "Policy":
        """With no cut and no cap."""
        return _whole(self)

    def in_force(self) -> Self:
        """For an observing policy, the one that it watches on behalf of."""
        return self.model_copy(update={"observe": False})

    def eagerly(self) -> Self:
        return self.model_copy(update={"stabilise": True, **_EAGER})

    def hands_off(self) -> Self:
        return self.model_copy(update={**_WHOLE, "stabilise": False, "guards": "report"})


@cache
def _digest(policy: Policy) -> bytes:
    # Stored summaries and cuts are found by this hash, so an unset share must keep its old spelling.
    spelled = {name: share for name, share in _CHAT_SHARES.items() if getattr(policy, name) is None}
    unset = {name for name in _EAGER if not getattr(policy, name)}
    return xxh3_64_digest(policy.model_copy(update=spelled).model_dump_json(exclude=unset).encode())


@cache
def _whole(policy: Policy) -> Policy:
    return policy.model_copy(update=_WHOLE)


_WHOLE = {
    "cut_at": 0.0,
    "max_messages": 0,
    "max_chars": 0,
    "max_turns": 0,
    "keep_turns": 0,
    "every_turns": 0,
    "result_cap": 0.0,
    "round_cap": 0.0,
}
_EAGER = {"move_blocks": True, "retain_history": True}
_CHAT_SHARES = {"cut_at": 1.0, "result_cap": 0.25, "round_cap": 0.4}

# Each is `default` but for these values.
_BUILT_IN: dict[str, dict[str, Any]] = {
    "default": {},
    "chat": {"max_messages": 40, "max_chars": 32_000},
    "agent": {"cut_at": 0.8, "cut_to": 0.4, "result_cap": 0.1, "round_cap": 0.2, "guards": "enforce"},
    "eager": _EAGER,
    "stable": _WHOLE,
    "observe": {"observe": True},
}


def policy_fields(defined: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """The fields of the built-in policies and an operator's own, each laid over those of its `base`."""
    own = {name: {**_BUILT_IN.get(name, {}), **defined.get(name, {})} for name in [*_BUILT_IN, *defined]}
    # `chat` acts ahead of need, at the operator's shares for `default` if there are any.
    own["chat"] = {name: share for name, share in _CHAT_SHARES.items() if name not in own["default"]} | own[
        "chat"
    ]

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
