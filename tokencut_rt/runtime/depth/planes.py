"""RANSAC detection of a scene's large planes: tables, floors and walls."""

from dataclasses import dataclass

import numpy as np

from tokencut_rt.runtime.depth.cloud import PointCloud

_MAX_PLANES = 4
_HYPOTHESIS_COUNT = 48
_DRAWS = np.sort(np.random.default_rng(0).random((_MAX_PLANES, _HYPOTHESIS_COUNT)) * 0.999)
SAMPLE_STRIDE = 6


@dataclass(frozen=True, eq=False)
class Planes:
    """Planes of the points p with `coefficients @ p == 1`, in the order found: about the largest first.

    Along a ray r, a plane's inverse depth is `coefficients @ r`.
    """

    coefficients: np.ndarray  # (n, 3)
    tolerances: np.ndarray  # (n,): the maximum residual of an inlier, in inverse depth
    fractions: np.ndarray  # (n,): the weight of the inliers, divided by the count of samples

    def __len__(self) -> int:
        return len(self.coefficients)

    def compute_heights(self, cloud: PointCloud) -> np.ndarray:
        """Return (n, rows, columns) residuals of the cells' inverse depth, in units of each tolerance."""
        from tokencut_rt.kernels.cpu.planes import compute_residuals

        out = np.empty((len(self), *cloud.shape), np.float32)
        compute_residuals(cloud.inverse_depth, cloud.rays, self.coefficients, self.tolerances, out)
        return out

    def to_equations(self) -> np.ndarray:
        """Return (n, 4) unit normals that face the camera, and offsets: a height is `normal @ p + offset`."""
        equations = np.column_stack([-self.coefficients, np.ones(len(self))])
        return equations / np.linalg.norm(self.coefficients, axis=1, keepdims=True)


def find_planes(cloud: PointCloud, weights: np.ndarray) -> Planes:
    """Find planes by sequential RANSAC. `weights`, from 0 to 1, are for every `SAMPLE_STRIDE`th cell."""
    from tokencut_rt.kernels.cpu.planes import fit_planes

    out, weights = np.empty((_MAX_PLANES, 5)), np.array(weights, np.float32, order="C")
    out = out[: fit_planes(cloud.inverse_depth, cloud.rays, weights, SAMPLE_STRIDE, _DRAWS, out)]
    return Planes(out[:, :3].copy(), out[:, 3].copy(), out[:, 4].copy())
