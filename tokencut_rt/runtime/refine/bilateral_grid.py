"""A sparse bilateral grid: pixels binned by position and colour in five dimensions."""

import numpy as np

from tokencut_rt.kernels import Array, Kernels


def to_fixed_point(transforms: np.ndarray) -> np.ndarray:
    """Convert `transforms` to the kernels' format: int32 with 16 fractional bits."""
    return np.ceil(transforms * 65536).astype(np.int32)


class BilateralGrid:
    """The grid of `rgb`. (layers, 5, 6) `transforms` map (y, x, red, green, blue, 1) to cells."""

    def __init__(self, kernels: Kernels, rgb: Array, transforms: np.ndarray) -> None:
        self.kernels, xp = kernels, kernels.xp
        fixed_point = xp.asarray(to_fixed_point(transforms))
        self.cells, self.neighbours = kernels.build_bilateral_grid(rgb, fixed_point)
        self.counts = self.splat_values(xp.ones(rgb.shape[:2], np.float32))

    def splat_values(self, values: Array) -> Array:
        """Return each cell's sum of float32 (H, W) `values`."""
        return self.kernels.splat_values(self.cells, values, self.neighbours.shape[1])
