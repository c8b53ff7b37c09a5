"""An object's soft alpha and foreground colour, estimated in a narrow band around its mask's edge.

The band is solved at a resolution at which it is a few pixels wide, so the solve takes the same time
for any image size. Alpha is locally linear in the colour, which carries it to full resolution.
"""

import math

import numpy as np

from tokencut_rt.errors import import_optional
from tokencut_rt.runtime.structures.boxes import Box

# The band's radius is the smaller of these fractions of the image's long side and the object's size.
_BAND_IMAGE_FRACTION, _BAND_OBJECT_FRACTION = 1 / 100, 1 / 12
_MIN_BAND_RADIUS, _MAX_SOLVED_RADIUS = 3, 6  # pixels
_MARGIN = 5  # solved pixels around the band, for the filters
# These were chosen on composites of scikit-image's photos.
_COLOUR_VARIANCE = 2.0  # squared levels; weaker colour changes are noise
_MIN_MASK_WEIGHT, _MAX_MASK_WEIGHT = 0.003, 2.0  # where the sides' colours differ, and where not
_SEPARATION_SCALE = 0.7
_MASK_SIGMA = 0.8  # pixels
_MIN_THIN_LENGTH = 1.5  # band radii from a thick part; a shorter protrusion is the mask's noise
_ALPHA_CLIP = 0.1  # alpha this close to 0 or 1 is noise
_FIXED_WEIGHT = 10.0
_MAX_ITERATIONS = 60
_TOLERANCE = 1e-3  # of the root-mean-square residual


def cut_out_object(pixels: np.ndarray, mask: np.ndarray, box: Box) -> tuple[np.ndarray, Box]:
    """Cut the object whose bool `mask` fills `box` out of uint8 (H, W, 3 or 4) `pixels`.

    Return its straight RGBA pixels, which are zero where transparent, and the box that they fill.
    """
    from tokencut_rt.kernels.cpu.matting import apply_matte

    cv2, (height, width) = import_optional("cv2"), pixels.shape[:2]
    if not mask.size:
        return np.zeros((*mask.shape, 4), np.uint8), box
    radius = min(_BAND_IMAGE_FRACTION * max(height, width), _BAND_OBJECT_FRACTION * mask.size**0.5)
    scale = max(1.0, radius / _MAX_SOLVED_RADIUS)
    radius = max(_MIN_BAND_RADIUS, radius / scale)
    margin = math.ceil((radius + _MARGIN) * scale)
    left, top = max(0, box[0] - margin), max(0, box[1] - margin)
    right, bottom = min(width, box[2] + margin), min(height, box[3] + margin)
    window = pixels[top:bottom, left:right]
    rgba = window.copy() if pixels.shape[2] == 4 else cv2.cvtColor(window, cv2.COLOR_RGB2RGBA)
    padding = (box[1] - top, bottom - box[3]), (box[0] - left, right - box[2])
    size_wh = math.ceil((right - left) / scale), math.ceil((bottom - top) / scale)
    small, coverage = (
        cv2.resize(array, size_wh, interpolation=cv2.INTER_AREA)
        for array in (rgba, np.pad(mask * np.uint8(255), padding))
    )
    image = small[:, :, :3].astype(np.float32)
    is_object = coverage > int(coverage.max()) // 2
    alpha, in_band = _solve_alpha(image, is_object, small[:, :, 3] == 0, radius)
    coefficients = np.dstack([
        _fit_linear_model(image, alpha) if scale > 1 else np.dstack([0 * image, alpha]),
        *(_average_colours(image, weights**4, radius) for weights in (alpha, 1 - alpha)),
    ])  # fmt: skip
    in_band = cv2.dilate(in_band.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool)
    coefficients[~in_band, :4] = np.outer(alpha[~in_band], (0, 0, 0, 1))
    apply_matte(coefficients, in_band, rgba)
    return rgba, (left, top, right, bottom)


def _solve_alpha(
    image: np.ndarray, mask: np.ndarray, is_transparent: np.ndarray, radius: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 alpha, and the band within `radius` of the edge of `mask` where it was solved."""
    from tokencut_rt.kernels.cpu.matting import STENCIL_SIDE, accumulate_laplacian

    cv2, kernel = import_optional("cv2"), np.ones((3, 3), np.uint8)
    in_band, is_fixed = np.zeros_like(mask), np.zeros_like(mask)
    side_weights = []
    for side in (mask, ~mask):
        distances = cv2.distanceTransform(side.view(np.uint8), cv2.DIST_L2, 5)
        in_band |= side & (distances <= radius)
        # A thin part or gap lies wholly in the band, so its medial axis must keep its value.
        to_core = cv2.distanceTransform((distances <= radius).view(np.uint8), cv2.DIST_L2, 5)
        is_axis = distances > cv2.dilate(distances, kernel) - 0.5
        is_fixed |= side & is_axis & (to_core > _MIN_THIN_LENGTH * radius)
        side_weights.append(np.square(distances.clip(0, radius) / np.float32(radius)))
    # The input's own transparency cuts its pixels, so they must not erode their neighbours too.
    is_fixed |= is_transparent
    target = (mask | (is_transparent & in_band)).astype(np.float32)
    prior = np.where(is_fixed | ~in_band, target, cv2.GaussianBlur(target, (5, 5), _MASK_SIGMA))
    prior = np.pad(prior, 2, "edge")
    separation = _measure_separation(image, side_weights, in_band, radius)
    weights = _MIN_MASK_WEIGHT + _MAX_MASK_WEIGHT / (1 + separation / _SEPARATION_SCALE) ** 2
    weights[is_fixed[in_band]] = _FIXED_WEIGHT

    image, is_unknown = np.pad(image, ((2, 2), (2, 2), (0, 0)), "edge"), np.pad(in_band, 2)
    unknown_indices = np.full(is_unknown.shape, -1, np.int32)
    unknown_indices[is_unknown] = np.arange(len(weights))
    is_centre = cv2.dilate(is_unknown.view(np.uint8), kernel).view(bool)
    centres, positions = (np.ascontiguousarray(np.argwhere(a)) for a in (is_centre, is_unknown))
    stencils = np.zeros((len(weights), STENCIL_SIDE, STENCIL_SIDE))
    inverses = _invert_covariances(image, centres)
    accumulate_laplacian(image, centres, inverses, unknown_indices, stencils)
    prior[is_unknown] += _solve_correction(stencils, positions, weights, prior)
    alpha = (prior[2:-2, 2:-2] - _ALPHA_CLIP) / (1 - 2 * _ALPHA_CLIP)
    return alpha.clip(0, 1), in_band


def _measure_separation(
    image: np.ndarray, side_weights: list[np.ndarray], in_band: np.ndarray, radius: float
) -> np.ndarray:
    """Return Fisher's criterion for the colours of the two sides around each pixel `in_band`."""
    cv2, window = import_optional("cv2"), (4 * math.ceil(radius) + 1,) * 2
    moments = cv2.merge([image, np.einsum("yxc,yxc->yx", image, image)])
    means, variance = [], _COLOUR_VARIANCE
    for weights in side_weights:
        sums = cv2.blur(moments * weights[:, :, None], window)[in_band]
        local = sums / np.maximum(cv2.blur(weights, window)[in_band, None], 1e-6)
        means.append(local[:, :3])
        variance += np.maximum(local[:, 3] - np.square(local[:, :3]).sum(1), 0)
    return np.square(means[0] - means[1]).sum(1) / variance


def _solve_correction(
    stencils: np.ndarray, positions: np.ndarray, weights: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    """Solve (L + diag(weights)) x = -L prior, by conjugate gradients with a Jacobi preconditioner."""
    from tokencut_rt.kernels.cpu.matting import apply_stencils

    values = prior.astype(np.float64)
    flat_indices = positions @ (prior.shape[1], 1)
    residual, product, correction = np.zeros((3, len(weights)))
    apply_stencils(stencils, positions, -values, residual)
    stencils[:, 2, 2] += weights
    values[:], diagonal = 0, stencils[:, 2, 2].copy()
    direction, previous_norm = np.zeros(len(weights)), 1.0
    for _ in range(_MAX_ITERATIONS):
        if np.square(residual).sum() <= _TOLERANCE**2 * len(weights):
            break
        norm = (residual * (preconditioned := residual / diagonal)).sum()
        direction, previous_norm = preconditioned + norm / previous_norm * direction, norm
        values.ravel()[flat_indices] = direction
        apply_stencils(stencils, positions, values, product)
        step = norm / (direction * product).sum()
        correction += step * direction
        residual -= step * product
    return correction


def _gather_windows(values: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the 3 x 3 windows of (H, W, C) `values` at (k, 2) `centres`, as (k, 9, C)."""
    width = values.shape[1]
    offsets = (np.arange(-1, 2)[:, None] * width + np.arange(-1, 2)).ravel()
    return values.reshape(-1, values.shape[2]).take((centres @ (width, 1))[:, None] + offsets, 0)


def _invert_covariances(image: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Return the (k, 3, 3) inverse of each window's regularised colour covariance."""
    windows = _gather_windows(image, centres).astype(np.float64)
    windows -= windows.mean(1, keepdims=True)
    return np.linalg.inv(windows.swapaxes(1, 2) @ windows / 9 + _COLOUR_VARIANCE * np.eye(3))


def _fit_linear_model(image: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Return the (H, W, 4) local coefficients of alpha = (r, g, b, 1) . coefficients.

    They are those of the guided filter (He et al., 2013).
    """
    cv2, kernel = import_optional("cv2"), np.ones((3, 3), np.uint8)
    is_varying = cv2.morphologyEx(alpha, cv2.MORPH_GRADIENT, kernel) > 0
    padded = np.pad(np.dstack([image, alpha]), ((1, 1), (1, 1), (0, 0)), "edge")
    centres = np.argwhere(is_varying) + 1
    windows = _gather_windows(padded, centres)
    means = windows.mean(1)
    offsets = windows - means[:, None]
    covariances = offsets[:, :, :3].swapaxes(1, 2) @ offsets[:, :, 3:] / 9
    slopes = (_invert_covariances(padded[:, :, :3], centres) @ covariances)[:, :, 0]
    model = np.dstack([0 * image, alpha])
    model[is_varying] = np.column_stack([slopes, means[:, 3] - (slopes * means[:, :3]).sum(1)])
    return cv2.blur(model, (3, 3))


def _average_colours(image: np.ndarray, weights: np.ndarray, radius: float) -> np.ndarray:
    """Return the local weighted mean of `image`, over a wider window where nearby `weights` are low."""
    cv2, weighted = import_optional("cv2"), np.dstack([image * weights[:, :, None], weights])
    wide_side = 4 * math.ceil(radius) + 1
    sums = cv2.blur(weighted, (5, 5)) + 0.02 * cv2.blur(weighted, (wide_side, wide_side))
    return (sums[:, :, :3] + 1e-5 * image) / (np.maximum(sums[:, :, 3:], 0) + 1e-5)
