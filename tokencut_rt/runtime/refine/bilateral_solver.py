"""The fast bilateral solver of Barron and Poole (2016)."""

import numpy as np

from tokencut_rt.kernels import Array, Kernels
from tokencut_rt.runtime.refine.bilateral_grid import BilateralGrid

_SPACE_SIGMA, _LUMA_SIGMA, _CHROMA_SIGMA = 16, 16, 8
_SMOOTHNESS, _CONFIDENCE = np.float32(256), np.float32(0.999)
_BISTOCHASTISATION_STEPS, _SOLVER_STEPS = 10, 25
_CENTRE_WEIGHT = 10.0  # of the sum of 1-2-1 blurs along five axes
_YXRGB_TO_YXYUV = np.array([
    (1, 0, 0, 0, 0, 0),
    (0, 1, 0, 0, 0, 0),
    (0, 0, 0.299, 0.587, 0.114, 0),
    (0, 0, -0.168736, -0.331264, 0.5, 128),
    (0, 0, 0.5, -0.418688, -0.081312, 128),
])  # fmt: skip


class BilateralSolver:
    """The solver for one uint8 (H, W, 3) guide image, reusable for several masks."""

    def __init__(self, kernels: Kernels, rgb: Array) -> None:
        self.kernels, xp = kernels, kernels.xp
        sigmas = np.array([_SPACE_SIGMA, _SPACE_SIGMA, _LUMA_SIGMA, _CHROMA_SIGMA, _CHROMA_SIGMA])
        self.grid = grid = BilateralGrid(kernels, rgb, _YXRGB_TO_YXYUV[None] / sigmas[:, None])
        # Bistochastise: scale the blur until each row sums to its cell's pixel count.
        scale = xp.minimum(grid.counts, 1)
        for _ in range(_BISTOCHASTISATION_STEPS):
            scale = xp.sqrt(scale * grid.counts / xp.maximum(self._blur_cells(scale), 1e-20))
        self._scale = scale
        self._degrees = _SMOOTHNESS * scale * self._blur_cells(scale) + _CONFIDENCE * grid.counts
        diagonal = self._degrees - _SMOOTHNESS * _CENTRE_WEIGHT * scale**2
        self._preconditioner = 1 / xp.maximum(diagonal, 1e-5)

    def compute_soft_mask(self, coarse: Array) -> Array:
        """Refine bool (H, W) `coarse` to float32 from 0 to 1, by preconditioned conjugate gradients.

        The step count is fixed, so that a GPU never waits for a convergence test on the host.
        """
        xp, epsilon = self.kernels.xp, np.float32(1e-20)
        sums = self.grid.splat_values(coarse.astype(np.float32))
        solution = sums / xp.maximum(self.grid.counts, 1)
        residual = _CONFIDENCE * sums - self._apply_matrix(solution)
        direction = self._preconditioner * residual
        error = (residual * direction).sum()
        for _ in range(_SOLVER_STEPS):
            product = self._apply_matrix(direction)
            step_size = error / ((direction * product).sum() + epsilon)
            solution, residual = solution + step_size * direction, residual - step_size * product
            preconditioned = self._preconditioner * residual
            error, previous_error = (residual * preconditioned).sum(), error
            direction = preconditioned + error / (previous_error + epsilon) * direction
        return solution.clip(0, 1).take(self.grid.cells[0])

    def _apply_matrix(self, values: Array) -> Array:
        blurred = self._blur_cells(self._scale * values)
        return self._degrees * values - _SMOOTHNESS * self._scale * blurred

    def _blur_cells(self, values: Array) -> Array:
        return self.kernels.blur_cells(self.grid.neighbours, values, _CENTRE_WEIGHT)
