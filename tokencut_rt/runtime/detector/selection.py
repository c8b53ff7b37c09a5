"""Selection of the reported objects among the detector's candidates."""

import numpy as np

from tokencut_rt.models.detector import DEFAULT_MIN_CONFIDENCE
from tokencut_rt.runtime.structures.logit_crops import LogitCrops

MIN_UNCOVERED_FRACTION = 0.5  # a mask mostly inside higher-ranked masks is their subset or union
MIN_REGION_FRACTION = 0.4  # of a mask's largest region; smaller ones mostly lie on similar objects


def select_candidates(
    logits: LogitCrops, min_confidence: float, max_objects: int
) -> tuple[np.ndarray, LogitCrops]:
    """Return the indices and the final logits of the objects among ranked, confident candidates.

    If `min_confidence` is at least DEFAULT_MIN_CONFIDENCE, the masks are disjoint. Otherwise they
    may be nested.
    """
    from tokencut_rt.kernels.cpu.logit_crops import select_uncovered

    logits = remove_small_crop_regions(logits)
    if min_confidence < DEFAULT_MIN_CONFIDENCE:
        indices = np.flatnonzero(logits.areas)[:max_objects]
        return indices, logits.select_objects(indices)
    arguments = *logits.cells_hw, MIN_UNCOVERED_FRACTION, max_objects
    indices = select_uncovered(logits.values, logits.layout, *arguments)
    return indices, resolve_crop_overlaps(logits.select_objects(indices))


def remove_small_crop_regions(logits: LogitCrops) -> LogitCrops:
    """Negate the logits of each mask's small regions that an empty row or column separates.

    Unlike connected-component labelling, this can be expressed in a static ONNX graph.
    """
    from tokencut_rt.kernels.cpu import logit_crops as kernels

    arguments = logits.values, logits.layout, *logits.cells_hw, MIN_REGION_FRACTION
    return LogitCrops(kernels.remove_small_regions(*arguments), logits.layout, logits.cells_hw)


def resolve_crop_overlaps(logits: LogitCrops) -> LogitCrops:
    """Assign each cell to the mask with the highest logit there, which may leave a mask empty.

    The logits of any two masks then sum to at most 0, so the masks stay disjoint when resized.
    """
    from tokencut_rt.kernels.cpu.logit_crops import resolve_overlaps

    values = resolve_overlaps(logits.values, logits.layout, *logits.cells_hw)
    return LogitCrops(values, logits.layout, logits.cells_hw)


def select_objects(
    scores: np.ndarray, logits: np.ndarray, min_confidence: float, max_objects: int
) -> tuple[np.ndarray, np.ndarray]:
    """Apply `select_candidates` to ranked `scores` and (n, h, w) `logits`, and return both."""
    confident = find_confident_candidates(scores, min_confidence)
    indices, selected = select_candidates(
        _wrap_dense(logits[confident]), min_confidence, max_objects
    )
    is_nonempty = selected.areas > 0
    return scores[confident[indices]][is_nonempty], selected.to_dense()[is_nonempty]


def find_confident_candidates(scores: np.ndarray, min_confidence: float) -> np.ndarray:
    """Return the indices of the `scores` that reach `min_confidence`. A score of 0 is padding."""
    return (scores >= min_confidence if min_confidence else scores > 0).nonzero()[0]


def remove_small_regions(logits: np.ndarray) -> np.ndarray:
    """Apply `remove_small_crop_regions` to one mask's (h, w) `logits`."""
    return remove_small_crop_regions(_wrap_dense(logits[None])).values.reshape(logits.shape)


def _wrap_dense(logits: np.ndarray) -> LogitCrops:
    return LogitCrops.from_windows([(mask, (0, 0)) for mask in logits], logits.shape[1:])
