"""Resampling of masks, logits and other 2D maps."""

from collections.abc import Sequence

import numpy as np

MaskCrop = tuple[np.ndarray, tuple[int, int]]
"""A bool crop that contains a mask's entire foreground, and its (left, top) in the image."""


def get_sample_coordinates(
    pixels: np.ndarray, length: int, extent: float, cell_count: int
) -> np.ndarray:
    """Map the centres of `pixels` to coordinates on an axis of `cell_count` cells.

    The image's `length` pixels span the first `extent` cells; any others are padding.
    """
    return ((pixels + 0.5) * extent / length - 0.5).clip(0, cell_count - 1)


def resize_bilinear(
    values: np.ndarray, size_hw: Sequence[int], extent_hw: Sequence[float] | None = None
) -> np.ndarray:
    """Resize 2D `values` to float32 `size_hw`, with no antialiasing.

    The result spans the first `extent_hw` cells of `values`, by default all of them.
    """
    from tokencut_rt.kernels.cpu.resize import sample_bilinear

    pixels, extent_hw = map(np.arange, size_hw), extent_hw or values.shape
    rows, columns = map(get_sample_coordinates, pixels, size_hw, extent_hw, values.shape)
    return sample_bilinear(np.array(values, np.float32, order="C"), rows, columns)


def resize_nearest(values: np.ndarray, size_hw: Sequence[int]) -> np.ndarray:
    """Resize the first two axes of `values` to `size_hw`, by nearest neighbours."""
    axes = zip(values.shape[:2], size_hw, strict=True)
    return values[np.ix_(*((2 * np.arange(new) + 1) * old // (2 * new) for old, new in axes))]
