"""The probability that each patch moves relative to the background."""

import numpy as np

from tokencut_rt.errors import import_optional
from tokencut_rt.runtime.video.flow.visualisation import MIN_MOTION_PIXELS

_IRLS_ITERATIONS = 8
# A residual scores 0.5 at the larger of these two scales.
_PEAK_RESIDUAL_FRACTION = 0.6  # of the largest residual on any object
_NOISE_MULTIPLE = 3  # of the median residual


def estimate_motion_probability(flow: np.ndarray, objectness: np.ndarray) -> np.ndarray:
    """Score the residual of `flow` after camera motion, from 0 to 1 on the grid of `objectness`.

    The camera's flow is modelled as a quadratic in x and y, which holds for any plane. It is fitted
    by iteratively reweighted least squares to the background, where `objectness` is near 0.
    """
    cv2 = import_optional("cv2")
    rows, columns = objectness.shape
    patch_flow = cv2.resize(flow, (columns, rows), interpolation=cv2.INTER_AREA).reshape(-1, 2)
    y, x = np.indices((rows, columns)).reshape(2, -1) / max(rows, columns) - 0.5
    basis = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y], 1)
    weights = background = np.maximum(1 - objectness.ravel(), 0.02)
    for _ in range(_IRLS_ITERATIONS):
        weighted = basis.T * weights
        normal_matrix = weighted @ basis + 1e-9 * np.eye(len(weighted))  # a thin grid is singular
        camera_flow = basis @ np.linalg.solve(normal_matrix, weighted @ patch_flow)
        residuals = np.hypot(*(patch_flow - camera_flow).T)
        noise = max(MIN_MOTION_PIXELS, _NOISE_MULTIPLE * float(np.median(residuals)))
        weights = background / (1 + (2 * residuals / noise) ** 2)
    peak_residual = float(np.quantile(residuals * (1 - background), 0.99))
    scale = max(noise, _PEAK_RESIDUAL_FRACTION * peak_residual)
    return (residuals**2 / (residuals**2 + scale**2)).reshape(rows, columns).astype(np.float32)
