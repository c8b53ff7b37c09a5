"""Bounding boxes and intersection over union (IoU)."""

import numpy as np
from numpy.typing import ArrayLike

Box = tuple[int, int, int, int]
"""(left, top, right, bottom), with right and bottom exclusive."""


def compute_box_iou(boxes: ArrayLike, others: ArrayLike) -> np.ndarray:
    """Return the (n, m) pairwise IoU of (n, 4) `boxes` and (m, 4) `others`."""
    a, b = np.asarray(boxes, float).reshape(-1, 1, 4), np.asarray(others, float).reshape(1, -1, 4)
    overlap_wh = np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])
    intersection = overlap_wh.clip(0).prod(2)
    union = (a[..., 2:] - a[..., :2]).prod(2) + (b[..., 2:] - b[..., :2]).prod(2) - intersection
    return intersection / np.maximum(union, 1e-12)


def compute_bounding_box(mask: np.ndarray) -> Box:
    """Return the bounding box of a 2D bool `mask`, or zeros if it is empty."""
    rows = np.flatnonzero(mask.any(1))
    if not len(rows):
        return 0, 0, 0, 0
    columns = np.flatnonzero(mask[rows[0] : rows[-1] + 1].any(0))
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


def compute_mask_iou(mask: np.ndarray, other: np.ndarray) -> float:
    """Return the IoU of two bool masks of one shape, or 1 if both are empty."""
    union = np.count_nonzero(mask | other)
    return np.count_nonzero(mask & other) / union if union else 1.0
