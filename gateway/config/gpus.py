"""Settings that give one number for every replica, or a number for each model or URL."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

ANY_OTHER = "*"


def _as_map(given: Any) -> Any:
    return given if isinstance(given, dict) else {ANY_OTHER: given}


GpuCounts = Annotated[dict[str, Annotated[float, Field(gt=0, le=10_000)]], BeforeValidator(_as_map)]
HourPrices = Annotated[dict[str, Annotated[float, Field(ge=0, le=1e9)]], BeforeValidator(_as_map)]


def number_for(numbers: Mapping[str, float], names: Iterable[str]) -> float | None:
    return next((numbers[name] for name in names if name in numbers), numbers.get(ANY_OTHER))
