"""The confidence of an object that the cut finds."""

import numpy as np

from tokencut_rt.runtime.priors.linear import ForegroundPrior
from tokencut_rt.runtime.structures.boxes import compute_mask_iou

MIN_OVERLAP_FACTOR = 0.2  # a clean cut that misses the prior gets a low score, not zero
# Confidence rises linearly from 0 to its full value between these presence probabilities. On held-out
# unlabelled images, 97% of backgrounds are under 0.1, and 99% of objects are over 0.45.
MIN_PRESENCE_PROBABILITY = 0.2
FULL_PRESENCE_PROBABILITY = 0.5


def compute_cut_score(eigenvalue: float, mask: np.ndarray, prior_mask: np.ndarray | None) -> float:
    """Score a cut from 0 to 1, by its `eigenvalue` and the IoU of `mask` with `prior_mask`."""
    eigenvalue = min(max(eigenvalue, 0.0), 1.0)
    if prior_mask is None:
        return eigenvalue
    if not prior_mask.any():
        return 0.0
    iou = compute_mask_iou(mask, prior_mask)
    return eigenvalue**2 * (MIN_OVERLAP_FACTOR + (1 - MIN_OVERLAP_FACTOR) * iou)


def compute_confidence(eigenvalue: float, mask: np.ndarray, prior: ForegroundPrior | None) -> float:
    """Return the cut score of `mask`, scaled towards 0 if the presence unit predicts an empty scene.

    Images, offline video and live streams all use this function.
    """
    if prior is None:
        return compute_cut_score(eigenvalue, mask, None)
    margin = prior.compute_presence_probability(mask) - MIN_PRESENCE_PROBABILITY
    weight = margin / (FULL_PRESENCE_PROBABILITY - MIN_PRESENCE_PROBABILITY)
    return compute_cut_score(eigenvalue, mask, prior.mask) * min(max(weight, 0.0), 1.0)
