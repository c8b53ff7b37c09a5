"""Validation of the fields in a page's JSON requests."""

import math
from collections.abc import Mapping
from typing import TypeVar

from tokencut_rt.errors import TokenCutError

Request = Mapping[str, object]
T = TypeVar("T")


def read_coordinates(request: Request, name: str, limits: list[int]) -> tuple[int, ...]:
    """Return the pixel coordinates in field `name`, each clamped between 0 and its limit."""
    values = request.get(name)
    if not (
        isinstance(values, list)
        and len(values) == len(limits)
        and all(type(value) in (int, float) and math.isfinite(value) for value in values)
    ):
        raise TokenCutError(f"{name} must be {len(limits)} finite numbers, got {values!r:.100}")
    return tuple(int(min(max(value, 0), high)) for value, high in zip(values, limits, strict=True))


def read_field(request: Request, name: str, expected_type: type[T]) -> T:
    value = request.get(name)
    if type(value) is not expected_type:
        raise TokenCutError(f"{name} must be of type {expected_type.__name__}, got {value!r:.100}")
    return value
