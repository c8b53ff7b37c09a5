"""Ranking of the detector's candidates by salience, which the head learns from the cut."""

from functools import lru_cache

import numpy as np

from tokencut_rt.runtime.structures.logit_crops import LogitCrops
from tokencut_rt.runtime.structures.morphology import dilate_masks

# Tuned on half of the images of DUTS, PASCAL-S, VOC and COCO.
_SALIENCE_EXPONENT = 0.5
_AREA_EXPONENT = 0.15
_CENTRE_SIGMA = 0.3  # of the Gaussian that weights mask area, as a fraction of the image size
_MIN_MERGE_SALIENCE = 0.8


def rank_by_salience(
    scores: np.ndarray, logits: LogitCrops, salience: np.ndarray, merge_adjacent: bool
) -> tuple[np.ndarray, LogitCrops]:
    """Return the order of the masks, main object first, and `logits` in that order.

    `salience` has a value from 0 to 1 for each cell. With `merge_adjacent`, salient masks that touch
    the first are merged into it (a rider and a horse).
    """
    means = logits.sum_weights(salience) / np.maximum(logits.areas, 1)
    areas = logits.sum_weights(_compute_centre_weights(logits.cells_hw))
    order = np.argsort(-scores * means**_SALIENCE_EXPONENT * areas**_AREA_EXPONENT, kind="stable")
    logits = logits.select_objects(order)
    if merge_adjacent and len(order):
        logits = _merge_into_first(logits, means[order] >= _MIN_MERGE_SALIENCE)
    return order, logits


def _merge_into_first(logits: LogitCrops, is_salient: np.ndarray) -> LogitCrops:
    (first,) = logits.select_objects(np.array([0])).to_dense()
    is_merged = is_salient & (logits.sum_weights(dilate_masks(first > 0)) > 0)
    if not is_merged[1:].any():
        return logits
    union = np.maximum(first, logits.select_objects(np.flatnonzero(is_merged)).to_dense().max(0))
    others = map(logits.get_window, range(1, logits.count))
    windows = [LogitCrops.from_dense(union[None]).get_window(0), *others]
    return LogitCrops.from_windows(windows, logits.cells_hw)


@lru_cache(maxsize=8)
def _compute_centre_weights(cells_hw: tuple[int, int]) -> np.ndarray:
    y, x = ((np.arange(length) + 0.5) / length - 0.5 for length in cells_hw)
    return np.exp(-(x**2 + y[:, None] ** 2) / (2 * _CENTRE_SIGMA**2)).astype(np.float32)
