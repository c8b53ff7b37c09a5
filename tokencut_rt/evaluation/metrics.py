"""The metrics of object discovery, saliency and instance segmentation."""

from typing import NamedTuple

import numpy as np

from tokencut_rt.runtime.structures.boxes import compute_box_iou

_BETA_SQUARED = 0.3  # standard in the saliency literature, which TokenCut follows
_ACCURATE_F_MEASURE = 0.75  # the threshold of the %75 metric
_THIN_DISC_RADIUS = 6  # a diameter of 13 pixels


def is_localised(boxes: np.ndarray, true_boxes: np.ndarray) -> bool:
    """Return whether any of `boxes` has an IoU of at least 0.5 with a true box, as CorLoc requires."""
    return bool((compute_box_iou(boxes, true_boxes) >= 0.5).any())


def compute_f_measure_curve(soft_mask: np.ndarray, true_mask: np.ndarray) -> np.ndarray:
    """Return the F-measure of `soft_mask`, from 0 to 1, at each of 255 descending thresholds."""
    levels = np.rint(soft_mask * np.float32(255)).astype(np.uint8)
    positives, true_positives = (
        np.bincount(values, minlength=256)[:0:-1].cumsum()
        for values in (levels.ravel(), levels[true_mask])
    )
    denominator = _BETA_SQUARED * np.count_nonzero(true_mask) + positives
    return (1 + _BETA_SQUARED) * true_positives / np.maximum(denominator, 1e-12)


def find_thin_pixels(labels: np.ndarray) -> np.ndarray:
    """Return the pixels that an opening with a 13-pixel disc removes from their object.

    `labels` is a bool mask, or a label image with 0 for the background. The image's border does not
    erode an object.
    """
    import cv2  # deferred, to keep it out of CLI start-up

    offsets = np.arange(-_THIN_DISC_RADIUS, _THIN_DISC_RADIUS + 1)
    disc = (np.hypot(offsets[:, None], offsets) <= _THIN_DISC_RADIUS + 0.5).astype(np.uint8)
    values = labels.astype(np.float32)
    is_centre = (cv2.erode(values, disc) == cv2.dilate(values, disc)) & (labels != 0)
    return (labels != 0) & (cv2.dilate(is_centre.astype(np.uint8), disc) == 0)


class OverlapScore(NamedTuple):
    """The agreement of a predicted label image with the ground truth."""

    f_measure: float
    """Overlap F (Dave et al., 2019), from 0 to 1. A dataset's score is the mean over images."""
    accurate_count: int
    """The number of ground-truth objects matched with an F-measure over 0.75."""
    object_count: int
    """The number of ground-truth objects."""
    matches: dict[int, int]
    """The ground-truth label of each matched predicted label."""

    @property
    def accurate_fraction(self) -> float:
        """The %75 metric, from 0 to 1. A dataset's score is the mean over images."""
        return self.accurate_count / self.object_count if self.object_count else self.f_measure


def compute_overlap(
    labels: np.ndarray, true_labels: np.ndarray, valid: np.ndarray | None = None
) -> OverlapScore:
    """Match the objects of two label images one to one, maximising the total F-measure.

    Label 0 is the background. If the bool mask `valid` is given, only its pixels count.
    """
    from scipy.optimize import linear_sum_assignment  # deferred, to keep it out of CLI start-up

    if valid is not None:
        labels, true_labels = labels[valid], true_labels[valid]
    (ids, indices), (true_ids, true_indices) = map(_compact_labels, (labels, true_labels))
    counts = np.bincount(indices * len(true_ids) + true_indices, minlength=len(ids) * len(true_ids))
    confusion = counts.reshape(len(ids), len(true_ids))
    overlaps, areas, true_areas = confusion[1:, 1:], confusion[1:].sum(1), confusion[:, 1:].sum(0)
    f_measures = 2 * overlaps / (areas[:, None] + true_areas)
    assignment = zip(*linear_sum_assignment(f_measures, maximize=True), strict=True)
    pairs = [pair for pair in assignment if overlaps[pair]]
    total = areas.sum() + true_areas.sum()
    return OverlapScore(
        f_measure=float(2 * sum(overlaps[pair] for pair in pairs) / total) if total else 1.0,
        accurate_count=sum(bool(f_measures[pair] > _ACCURATE_F_MEASURE) for pair in pairs),
        object_count=len(true_areas),
        matches={int(ids[row + 1]): int(true_ids[column + 1]) for row, column in pairs},
    )


def _compact_labels(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the unique values of `labels`, always starting with 0, and each pixel's index in them."""
    ids = np.union1d(labels, [0])
    return ids, np.searchsorted(ids, labels.ravel())
