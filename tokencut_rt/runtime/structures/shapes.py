"""The points, boxes, polygons and masks that prompts and regions are made of.

Coordinates are pixels of the upright image; right and bottom are exclusive.
"""

from dataclasses import dataclass
from typing import Literal, cast

import numpy as np
from PIL import Image, ImageDraw

from tokencut_rt.errors import SettingsError, TokenCutError
from tokencut_rt.runtime.structures.arrays import to_host
from tokencut_rt.runtime.structures.boxes import Box, compute_bounding_box

ShapeKind = Literal["point", "box", "polygon", "mask"]
_KIND_DESCRIPTIONS = {
    "point": "a point (x, y)",
    "box": "a box (left, top, right, bottom)",
    "polygon": "a polygon of three or more (x, y)",
    "mask": "a mask of the image's size",
}
_MAX_COORDINATE = 1e7  # pixels; Pillow draws with 32-bit coordinates


@dataclass(frozen=True, eq=False)
class Shape:
    """A validated point, box, polygon or mask."""

    kind: ShapeKind
    values: np.ndarray  # (2,), (4,), (vertices, 2), or bool (H, W)
    name: str  # the parameter that it was passed as, for error messages

    def to_mask(self, size_hw: tuple[int, int]) -> np.ndarray:
        """Rasterise the shape as a bool mask of `size_hw`."""
        if self.kind == "mask":
            self._check_size(size_hw)
            return self.values
        if self.kind == "polygon":
            image = Image.new("1", size_hw[::-1])
            ImageDraw.Draw(image).polygon(self.values.ravel().tolist(), fill=1)
            return np.asarray(image.convert("L")) > 0
        mask = np.zeros(size_hw, bool)
        left, top, right, bottom = self.get_bounds(size_hw)
        mask[top:bottom, left:right] = True
        return mask

    def get_bounds(self, size_hw: tuple[int, int]) -> Box:
        """Return the bounding box, clipped to `size_hw`. It is empty for a shape outside the image."""
        if self.kind == "mask":
            self._check_size(size_hw)
            return compute_bounding_box(self.values)
        vertices = self.values.reshape(-1, 2)
        start = np.floor(vertices.min(0))
        end = np.ceil(vertices.max(0)) if self.kind == "box" else np.floor(vertices.max(0)) + 1
        left, top, right, bottom = map(int, np.clip([start, end], 0, size_hw[::-1]).ravel())
        return left, top, right, bottom

    def to_crop_coordinates(self, crop: Box) -> "Shape":
        """Return the shape relative to the top left corner of `crop`."""
        left, top, right, bottom = crop
        if self.kind == "mask":
            return Shape(self.kind, self.values[top:bottom, left:right], self.name)
        translated = self.values.reshape(-1, 2) - (left, top)
        return Shape(self.kind, translated.reshape(self.values.shape), self.name)

    def __str__(self) -> str:
        if self.kind in ("mask", "polygon"):
            return f"the {self.kind} of `{self.name}`"
        return f"{self.name}=({', '.join(f'{value:g}' for value in self.values)})"

    def _check_size(self, size_hw: tuple[int, int]) -> None:
        if self.values.shape != size_hw:
            height, width = self.values.shape
            raise TokenCutError(
                f"{self} is {width} x {height}, but the image is {size_hw[1]} x {size_hw[0]}"
            )


def parse_shapes(name: str, value: object, *kinds: ShapeKind) -> list[Shape]:
    """Parse the `value` of parameter `name`: one shape of these `kinds`, a list of them, or None."""
    if value is None:
        return []
    value = _convert_arrays(value)
    if shape := _try_parse_shape(name, value, kinds):
        return [shape]
    dimensions = getattr(value, "shape", ())
    if isinstance(value, list | tuple) or len(dimensions) > 1 or dimensions == (0,):
        shapes = [_try_parse_shape(name, item, kinds) for item in cast(list[object], value)]
        if all(shapes):
            return list(filter(None, shapes))
    actual = f"an array of shape {value.shape}" if hasattr(value, "shape") else repr(value)[:200]
    expected = " or ".join(_KIND_DESCRIPTIONS[kind] for kind in kinds)
    raise SettingsError(f"{name} must be {expected}, or a list of them, got {actual}")


def _convert_arrays(value: object) -> object:
    """Apply `to_host` to `value`, or to each item of nested lists and tuples."""
    if not isinstance(value, list | tuple):
        return to_host(value)
    if set(map(type, value)) <= {bool, int, float}:
        return value
    items = [_convert_arrays(item) for item in value]
    return items if isinstance(value, list) else tuple(items)


def _try_parse_shape(name: str, value: object, kinds: tuple[ShapeKind, ...]) -> Shape | None:
    if isinstance(value, Shape):
        return value
    try:
        values = np.asarray(value)
    except ValueError:  # a ragged list
        return None
    if values.dtype.kind not in "biuf" or not values.size:
        return None
    # Where boxes are accepted, 2 or 4 numeric columns are vertices or boxes rather than a mask.
    is_coordinates = "box" in kinds and values.dtype != bool and values.shape[-1:] in ((2,), (4,))
    if "mask" in kinds and values.ndim == 2 and not is_coordinates:
        return Shape("mask", values > (0.5 if values.dtype.kind == "f" else 0), name)
    if values.dtype == bool or not (np.abs(values) < _MAX_COORDINATE).all():
        return None
    values = values.astype(float)
    if "point" in kinds and values.shape == (2,):
        return Shape("point", values, name)
    if "box" in kinds and values.shape == (4,):
        box = Shape("box", values, name)
        if not (values[2:] > values[:2]).all():
            raise SettingsError(f"{box} is empty: expected (left, top, right, bottom), not a size")
        return box
    if "polygon" in kinds and values.ndim == 2 and values.shape[1] == 2 and len(values) > 2:
        return Shape("polygon", values, name)
    return None
