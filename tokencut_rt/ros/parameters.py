"""Validation of the node's parameters, and their conversion to keyword arguments."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from math import inf
from numbers import Real
from typing import Any

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.io.ros.pairing import DEFAULT_TOLERANCE_SECONDS
from tokencut_rt.io.sources.intrinsics import read_intrinsics
from tokencut_rt.runtime.depth.depth_map import validate_depth_unit
from tokencut_rt.runtime.settings import ConfigureOptions, is_positive_integer, validate_setting

CUT_PREFIX = "cut."
DYNAMIC_SETTINGS = tuple(ConfigureOptions.__annotations__)
"""The settings under `cut` that may change while the node runs."""


@dataclass(frozen=True)
class NodeOptions:
    """The parameters outside `cut`, which the node reads at startup."""

    compressed: bool = False
    use_depth: bool = False
    rectified: bool | str = "auto"
    depth_tolerance: float = DEFAULT_TOLERANCE_SECONDS
    intrinsics: str | None = None
    metres_per_unit: float | None = None
    motion: bool = False
    every_frame: bool = False
    target_fps: float = 0.0
    warmup_size: tuple[int, int] = (640, 480)

    @classmethod
    def from_parameters(cls, parameters: Mapping[str, object]) -> "NodeOptions":
        names = [field.name for field in fields(cls) if field.name in parameters]
        values = {name: _to_python_value(parameters[name]) for name in names}
        if isinstance(numbers := values.get("intrinsics"), tuple):
            values["intrinsics"] = ",".join(map(str, numbers))
        return cls(**values)

    def __post_init__(self) -> None:
        for name in ("compressed", "use_depth", "motion", "every_frame"):
            value = getattr(self, name)
            validate_setting(name, value, isinstance(value, bool), "true or false")
        is_valid = self.rectified == "auto" or isinstance(self.rectified, bool)
        validate_setting("rectified", self.rectified, is_valid, "auto, true or false")
        for name in ("depth_tolerance", "target_fps"):
            value = getattr(self, name)
            is_number = isinstance(value, Real) and not isinstance(value, bool)
            validate_setting(name, value, is_number and 0 <= value < inf, "a finite number >= 0")
        is_valid = isinstance(self.intrinsics, str | None)
        validate_setting("intrinsics", self.intrinsics, is_valid, "[fx, fy, cx, cy] or a file")
        if self.intrinsics:
            try:
                read_intrinsics(self.intrinsics)
            except TokenCutError as error:
                raise SettingsError(str(error)) from None
        if self.metres_per_unit is not None:
            validate_depth_unit(self.metres_per_unit)
        size = self.warmup_size
        is_size = isinstance(size, tuple) and len(size) == 2 and all(map(is_positive_integer, size))
        validate_setting("warmup_size", size, is_size, "[width, height]")


def parse_cut_settings(parameters: Mapping[str, object]) -> dict[str, object]:
    """Convert the `parameters` under `cut` to keyword arguments of `TokenCut`."""
    keywords = {
        name.removeprefix(CUT_PREFIX): _to_python_value(value)
        for name, value in parameters.items()
        if name.startswith(CUT_PREFIX)
    }
    for name in ("roi", "ignore"):
        if name in keywords:
            keywords[name] = _parse_region(name, keywords[name])
    return keywords


def _parse_region(name: str, value: object) -> object:
    """Parse a flat polygon (x1, y1, x2, y2, ...) or a JSON list of shapes: ROS lists cannot nest."""
    if isinstance(value, tuple) and len(value) > 4 and not isinstance(value[0], str):
        validate_setting(name, value, len(value) % 2 == 0, "a box, or a polygon's x, y pairs")
        return list(zip(value[::2], value[1::2], strict=True))
    if isinstance(value, str) and value.startswith("["):
        try:
            return json.loads(value)
        except ValueError as error:
            raise SettingsError(f"{name} is not valid JSON: {value!r}: {error}") from error
    return value


def _to_python_value(value: object) -> Any:
    """Map "none" to None, since ROS has no null, and a list or an `array.array` to a tuple."""
    if isinstance(value, str):
        return None if value.lower() in ("none", "") else value
    if isinstance(value, Sequence):
        return tuple(value) or None
    return value
