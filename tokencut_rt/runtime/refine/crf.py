"""The dense CRF of Krähenbühl and Koltun (2011), for two labels.

Two labels need only one channel: belief = P(foreground) - P(background). The bilateral term is the
mean of two sparse grids offset by half a cell, so a pixel touches two cells, against six in the
paper's permutohedral lattice.
"""

from functools import lru_cache

import numpy as np

from tokencut_rt.kernels import CRF_LAYERS, GAUSSIAN_RADIUS, Array, CrfTerms, Kernels
from tokencut_rt.runtime.refine.bilateral_grid import to_fixed_point

# The settings in TokenCut's and CutLER's code. The sigmas are in pixels and 8-bit colour levels.
_STEP_COUNT = 10
_GAUSSIAN_SIGMA, _GAUSSIAN_WEIGHT = 3, 7
_SPACE_SIGMA, _COLOUR_SIGMA, _BILATERAL_WEIGHT = 50, 5, 10
# Splatting, a 1-2-1 blur and slicing have a total variance of 2/3 of the squared cell size.
_CELL_SIZE_IN_SIGMAS = 1.5**0.5
_TAP_OFFSETS = np.arange(-GAUSSIAN_RADIUS, GAUSSIAN_RADIUS + 1)
_TAPS = np.exp(-0.5 * (_TAP_OFFSETS / _GAUSSIAN_SIGMA) ** 2).astype(np.float32)


class DenseCrf:
    """The CRF for one uint8 (H, W, 3) guide image, reusable for several masks."""

    def __init__(self, kernels: Kernels, rgb: Array) -> None:
        self._infer_beliefs = kernels.create_dense_crf(rgb, build_crf_terms(rgb.shape[:2]))

    def compute_soft_mask(self, coarse: Array) -> Array:
        """Refine bool (H, W) `coarse` to each pixel's foreground probability."""
        return (self._infer_beliefs(coarse) + 1) / 2


@lru_cache(maxsize=16)
def build_crf_terms(size_hw: tuple[int, int]) -> CrfTerms:
    """Return the CRF's pairwise terms for images of `size_hw`."""
    cell_sizes = np.array([_SPACE_SIGMA] * 2 + [_COLOUR_SIGMA] * 3) * _CELL_SIZE_IN_SIGMAS
    transforms = np.stack([np.eye(5, 6) / cell_sizes[:, None]] * CRF_LAYERS)
    transforms[:, :, 5] = np.arange(CRF_LAYERS)[:, None] / CRF_LAYERS
    weight, taps = _BILATERAL_WEIGHT / CRF_LAYERS, _TAPS * np.float32(_GAUSSIAN_WEIGHT**0.5)
    row_scale, column_scale = map(_compute_gaussian_normaliser, size_hw)
    return CrfTerms(to_fixed_point(transforms), weight, taps, row_scale, column_scale, _STEP_COUNT)


def _compute_gaussian_normaliser(length: int) -> np.ndarray:
    tap_sums = np.convolve(np.ones(length), _TAPS)[GAUSSIAN_RADIUS:-GAUSSIAN_RADIUS]
    return (tap_sums**-0.5).astype(np.float32)
