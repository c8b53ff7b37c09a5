"""Dilation of masks on the patch grid or the cell grid."""

import numpy as np


def dilate_masks(masks: np.ndarray) -> np.ndarray:
    """Dilate bool (..., rows, columns) `masks` by one element, with 4-connectivity."""
    dilated = masks.copy()
    dilated[..., 1:, :] |= masks[..., :-1, :]
    dilated[..., :-1, :] |= masks[..., 1:, :]
    dilated[..., 1:] |= masks[..., :-1]
    dilated[..., :-1] |= masks[..., 1:]
    return dilated
