"""The conversion of propagated patch labels to a mask, with the detector's masks and the colours."""

from collections.abc import Sequence

import numpy as np

from tokencut_rt.models.detector import MASK_SCALE
from tokencut_rt.runtime.priors.linear import sigmoid
from tokencut_rt.runtime.structures.logit_crops import LogitCrops
from tokencut_rt.runtime.structures.resampling import resize_bilinear
from tokencut_rt.runtime.video.tracking.colour_model import (
    apply_colour_evidence,
    assign_colour_bins,
)
from tokencut_rt.runtime.video.tracking.frame_view import FrameView
from tokencut_rt.runtime.video.tracking.sighting import Sighting

_DETECTOR_WEIGHT = 0.5  # equal weights for propagation and the detector
MIN_PEAK_LABEL = 0.4  # labels are divided by their peak, since a changed appearance lowers them all
SEARCH_RADIUS_PATCHES = 6  # around the expected mask
_FREE_RADIUS_PATCHES = 3  # a label beyond it has a penalty
_PENALTY_PER_PATCH = 0.15
_LABEL_GAIN = 6.0  # from a label minus its threshold to a logit
_MAX_AREA_RATIO = 1.6  # of the detector's mask to the propagated one
_MIN_IOU_GAIN = 0.03  # for a further mask to join the union
_FULL_WEIGHT_IOU = 0.5  # below it the detector segments other objects, and is down-weighted


def penalise_distance(labels: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Lower the `labels` of the patches whose `distances` from the expected mask are large."""
    return labels - np.float32(_PENALTY_PER_PATCH) * (distances - _FREE_RADIUS_PATCHES).clip(0)


def convert_labels(view: FrameView, labels: np.ndarray, area: float) -> np.ndarray:
    """Return each cell's probability from the patch `labels` of an object of about `area`."""
    patch_count = max(1, round(area / (view.cell_area * MASK_SCALE**2) / 2))
    peak = np.sort(labels, None)[-patch_count:].clip(0).mean().clip(MIN_PEAK_LABEL, 1)
    return upsample_to_cells(sigmoid(np.float32(_LABEL_GAIN) * (labels / peak - np.float32(0.5))))


def fuse_labels(
    view: FrameView,
    labels: np.ndarray,
    examples: Sequence[Sighting],
    candidates: LogitCrops,
    is_part: bool = False,
) -> np.ndarray:
    """Return each cell's probability, from patch `labels` and the `candidates` that agree with them.

    `examples` provide the object's colours, and the last one its expected area. If it `is_part` of a
    larger object, the mask of that whole object may trim it, but not extend it.
    """
    cells = convert_labels(view, labels, examples[-1].area)
    union, iou = _merge_candidates(cells, candidates)
    if union is not None:
        weight = _DETECTOR_WEIGHT * min(1, iou / _FULL_WEIGHT_IOU)
        fused = np.float32(1 - weight) * cells + np.float32(weight) * sigmoid(union)
        is_whole = np.count_nonzero(union > 0) > _MAX_AREA_RATIO * np.count_nonzero(cells > 0.5)
        cells = np.minimum(fused, cells) if is_part and is_whole else fused
    if view.colours is None:
        return cells
    histograms = np.mean([example.colour_histograms for example in examples], 0)
    bins = assign_colour_bins(view.outputs["colours"], view.cells_hw)
    return apply_colour_evidence(cells, bins, histograms)


def _merge_candidates(
    target: np.ndarray, candidates: LogitCrops
) -> tuple[np.ndarray | None, float]:
    """Return the logits of the greedy union that best matches `target`, or None, and its soft IoU."""
    union, total = None, float(target.sum())
    inside, outside, intersection, excess, iou = target, 1 - target, 0.0, 0.0, 0.0
    for _ in range(candidates.count):
        intersections = intersection + candidates.sum_weights(inside)
        excesses = excess + candidates.sum_weights(outside)
        ious = intersections / (total + excesses + 1e-9)
        if ious[best := ious.argmax()] < iou + _MIN_IOU_GAIN:
            break
        (logits,) = candidates.select_objects(np.array([best])).to_dense()
        union = logits if union is None else np.maximum(union, logits)
        intersection, excess, iou = intersections[best], excesses[best], float(ious[best])
        inside, outside = inside * (logits <= 0), outside * (logits <= 0)
    return union, iou


def upsample_to_cells(patches: np.ndarray) -> np.ndarray:
    rows, columns = patches.shape
    return resize_bilinear(patches, (MASK_SCALE * rows, MASK_SCALE * columns))
