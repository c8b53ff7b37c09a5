"""The region of interest: the pixels of an image in which objects are detected."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.runtime.structures.boxes import Box, compute_bounding_box
from tokencut_rt.runtime.structures.shapes import Shape


@dataclass(frozen=True, eq=False)
class Crop:
    """A `Region`, rasterised for one image size."""

    xyxy: Box  # the bounding box of the region's `roi`
    image_hw: tuple[int, int]
    allowed: np.ndarray | None  # bool, of the crop's size; None if every pixel is allowed

    def has_allowed_pixel(self, shape: Shape) -> bool:
        """Return whether a point, box or mask, in crop coordinates, has an allowed pixel."""
        size_hw = self.xyxy[3] - self.xyxy[1], self.xyxy[2] - self.xyxy[0]
        left, top, right, bottom = shape.get_bounds(size_hw)
        if self.allowed is None:
            return left < right and top < bottom
        if shape.kind == "mask":
            return bool((self.allowed & shape.values).any())
        return bool(self.allowed[top:bottom, left:right].any())


@dataclass(frozen=True, eq=False)
class Region:
    """The union of the `roi` shapes, or the entire image if there are none, minus `ignore`."""

    roi: Sequence[Shape] = ()
    ignore: Sequence[Shape] = ()

    def get_crop(self, size_hw: tuple[int, int]) -> Crop | None:
        """Return the cached crop for an image of `size_hw`, or None if there are no shapes."""
        if not (self.roi or self.ignore):
            return None
        return _rasterise_region(tuple(self.roi), tuple(self.ignore), size_hw)


@lru_cache(maxsize=8)  # each camera of a stream may have a different region
def _rasterise_region(
    roi: tuple[Shape, ...], ignore: tuple[Shape, ...], size_hw: tuple[int, int]
) -> Crop:
    allowed = np.full(size_hw, not roi)
    for shape in roi:
        allowed |= shape.to_mask(size_hw)
    if not allowed.any():
        raise TokenCutError(f"{roi[0]} has no pixel in the {size_hw[1]} x {size_hw[0]} image")
    left, top, right, bottom = xyxy = compute_bounding_box(allowed)
    for shape in ignore:
        allowed &= ~shape.to_mask(size_hw)
    allowed = allowed[top:bottom, left:right]
    return Crop(xyxy, size_hw, None if allowed.all() else allowed.copy())
