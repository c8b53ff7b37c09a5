"""Trimming of the boundary of a video's foreground.

Optical flow bleeds past an object's outline, and a patch that the object only touches is assigned to
the foreground. The foreground therefore has a band of background patches, which appearance identifies.
"""

from collections.abc import Sequence

import numpy as np

from tokencut_rt.kernels import Array, Kernels
from tokencut_rt.runtime.structures.morphology import dilate_masks

# These bounds keep the zero contour near a patch border when the logits are interpolated.
_MIN_INTERIOR_LOGIT = np.float32(0.3)
_MAX_EXTERIOR_LOGIT = np.float32(-0.1)


def compute_appearance_scores(
    kernels: Kernels, keys: Sequence[Array], masks: np.ndarray, cores: np.ndarray
) -> np.ndarray | None:
    """Project each patch's key on the axis from the mean surrounding key (0) to the mean core key (1).

    `keys` holds (patches, channels) for each frame. The foreground `masks`, their `cores` and the
    result have shape (frames, rows, columns). Return None if the axis is undefined.
    """
    surroundings = dilate_masks(dilate_masks(masks)) & ~masks
    if not (surroundings.any() and cores.any()):
        return None
    xp = kernels.xp
    inverse_norms = [1 / xp.sqrt(xp.einsum("nd,nd->n", k, k)) for k in keys]

    def average_unit_keys(selections: np.ndarray) -> Array:
        sums = (
            xp.einsum("n,nd->d", scale * xp.asarray(selection.ravel()), frame_keys)
            for frame_keys, scale, selection in zip(keys, inverse_norms, selections, strict=True)
        )
        return xp.asarray(sum(sums)) / np.float32(selections.sum())

    origin = average_unit_keys(surroundings)
    axis = average_unit_keys(cores) - origin
    if not (squared_length := float((axis * axis).sum())):
        return None
    projections = [
        xp.einsum("nd,d->n", k, axis) * scale for k, scale in zip(keys, inverse_norms, strict=True)
    ]
    scores = (xp.stack(projections) - (origin * axis).sum()) / squared_length
    return kernels.to_host(scores).reshape(masks.shape)


def trim_boundary(masks: np.ndarray, scores: np.ndarray, margin: float) -> np.ndarray:
    """Return logits that are positive on `masks`, except on boundary patches that score below `margin`."""
    logits = (scores - margin).astype(np.float32)
    logits = np.where(masks, logits, np.minimum(logits, _MAX_EXTERIOR_LOGIT))
    return np.where(dilate_masks(~masks), logits, np.maximum(logits, _MIN_INTERIOR_LOGIT))
