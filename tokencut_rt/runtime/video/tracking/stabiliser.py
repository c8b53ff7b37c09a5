"""Temporal hysteresis that stops the cut's masks from flickering in a stream."""

from dataclasses import replace

import numpy as np

from tokencut_rt.runtime.cut.eigen import get_start_vector
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.boxes import compute_bounding_box, compute_mask_iou
from tokencut_rt.runtime.structures.grid_detections import GridDetections

_COLD_START_WEIGHT = 0.05  # keeps a warm start from being orthogonal to a new scene's eigenvector
_MIN_SAME_CUT_CORRELATION = 0.6  # between the eigenvectors of consecutive frames
_HYSTERESIS_SIGMAS = 0.15  # the distance past the split at which a patch changes sides
_SWITCH_DELAY_FRAMES = 12  # for which another side or component must win to replace the mask
_MIN_PRIOR_ADVANTAGE = 0.25  # a larger gain in mean prior probability switches sides immediately


class MaskStabiliser:
    """Stabilises the cut's first object, and provides the eigensolver's warm start."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._previous: GridDetections | None = None
        self._mismatch_count = 0  # consecutive frames whose cut disagreed with the retained mask

    def get_initial_vector(self, grid_hw: tuple[int, int]) -> np.ndarray | None:
        """Return a warm start for the next eigenvector, or None without a previous one of this size."""
        if not self._previous or self._previous.attention.shape != grid_hw:
            return None
        vector = _standardise_vector(self._previous.attention).ravel()
        return vector + np.float32(_COLD_START_WEIGHT) * get_start_vector(len(vector))

    def apply_hysteresis(
        self, detections: GridDetections, ignored: np.ndarray | None = None
    ) -> GridDetections:
        """Filter `detections` by confidence, and suppress small changes from the previous frame."""
        previous, min_confidence = self._previous, self.settings.min_confidence
        if (
            previous
            and len(previous.masks)
            and len(detections.masks)
            and previous.attention.shape == detections.attention.shape
        ):
            first, second = map(_standardise_vector, (previous.attention, detections.attention))
            correlation = float((first * second).mean())
            if abs(correlation) > _MIN_SAME_CUT_CORRELATION:
                min_confidence /= 2  # hysteresis on presence
                if (self.settings.method, self.settings.split) == ("tokencut", "mean"):
                    mask, is_flipped = previous.masks[0], correlation < 0
                    detections = self._update_mask(detections, mask, is_flipped, ignored)
        self._previous = detections.filter_by_confidence(min_confidence)
        return self._previous

    def _update_mask(
        self,
        detections: GridDetections,
        previous_mask: np.ndarray,
        is_flipped: bool,
        ignored: np.ndarray | None,
    ) -> GridDetections:
        """Replace the first mask by the component that continues `previous_mask`, if there is one."""
        from tokencut_rt.kernels.cpu.components import label_components

        if is_flipped and (prior := detections.prior) is not None:
            advantage = prior[detections.masks[0]].mean() - prior[previous_mask].mean()
            if advantage > _MIN_PRIOR_ADVANTAGE:
                return detections
        attention = -detections.attention if is_flipped else detections.attention
        thresholds = np.where(previous_mask, -_HYSTERESIS_SIGMAS, _HYSTERESIS_SIGMAS)
        foreground = _standardise_vector(attention) > thresholds
        if ignored is not None:
            foreground &= ~ignored
        labels, sizes = label_components(foreground & ~detections.masks[1:].any(0))
        intersections = np.bincount(labels[previous_mask], minlength=len(sizes))[1:]
        if not intersections.any():
            return detections
        mask = labels == intersections.argmax() + 1
        is_match = compute_mask_iou(mask, detections.masks[0]) > 0.1
        self._mismatch_count = 0 if is_match else self._mismatch_count + 1
        if self._mismatch_count > (_SWITCH_DELAY_FRAMES if self.settings.max_objects == 1 else 0):
            self._mismatch_count = 0
            return detections
        masks, boxes = detections.masks.copy(), detections.boxes.copy()
        masks[0], boxes[0] = mask, compute_bounding_box(mask)
        return replace(detections, masks=masks, boxes=boxes, attention=attention)


def _standardise_vector(values: np.ndarray) -> np.ndarray:
    return (values - values.mean()) / (values.std() or np.float32(1))
