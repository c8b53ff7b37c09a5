"""A prompted object, and the search for it in a frame where the detector has no mask of it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tokencut_rt.models.detector import MASK_SCALE
from tokencut_rt.runtime.detector.selection import remove_small_regions
from tokencut_rt.runtime.structures.logit_crops import BACKGROUND_LOGIT
from tokencut_rt.runtime.video.tracking.frame_view import FrameView
from tokencut_rt.runtime.video.tracking.mask_fusion import (
    MIN_PEAK_LABEL,
    SEARCH_RADIUS_PATCHES,
    convert_labels,
    fuse_labels,
    penalise_distance,
)
from tokencut_rt.runtime.video.tracking.propagation import LabelPropagator, compute_distances
from tokencut_rt.runtime.video.tracking.sighting import Sighting
from tokencut_rt.runtime.video.tracking.tracker import Track

# Mean cosines between the keys of the same patches in two frames.
_MIN_STATIC_COSINE = 0.97  # sensor noise and compression leave more
_MAX_MOVED_COSINE = 0.85
# The similarity of mean keys, on a scale from the backbone's tau (0) to identical (1).
_MIN_KEY_SIMILARITY = 0.5
_REID_MIN_KEY_SIMILARITY = 0.7
_REID_MIN_AREA_FRACTION = 0.2  # of the last area, for a hidden target to become visible


class Target:
    """A prompted object. It stores its prompted frame and its latest one, so memory is constant.

    Attributes:
        is_corrected: Whether the user has overruled the detector, whose masks are then not used.
        is_detected: Whether the last mask was about equal to one of the detector's objects.
        has_left: Whether it is hidden because it moved out of the region.
        last_time: When it was last visible, on the tracker's clock.
        parent: The tracked object that it was then a part of, as a hat is of a person.
    """

    def __init__(self, track: Track, first: Sighting, is_corrected: bool) -> None:
        self.track, self.is_corrected = track, is_corrected
        self.first = self.latest = first
        self.is_visible, self.is_detected, self.has_left = True, False, False
        self.last_time = -np.inf
        self.parent: Track | None = None
        self._is_part = False  # whether it had a parent when it was prompted
        self._propagator = LabelPropagator(first.labelled)

    def record_sighting(self, sighting: Sighting, time: float, parent: Track | None) -> None:
        if self.last_time < 0:
            self._is_part = parent is not None
        self.parent = parent
        self.latest, self.last_time = sighting, time
        self.is_visible, self.has_left = True, False

    def is_static(self, view: FrameView) -> bool:
        """Return whether the last mask still holds. Keeping it prevents both jitter and erosion."""
        if view.geometry != self.latest.geometry:
            return False
        return self.latest.labelled.compare_keys(view.keys, margin=1) >= _MIN_STATIC_COSINE

    def propagate_mask(
        self, view: FrameView, boxes: Sequence[np.ndarray] | None, excluded: np.ndarray
    ) -> Sighting | None:
        """Search near the last mask, moved to each of `boxes`, or with None in the whole region.

        `excluded` is a bool mask of the patches that belong to other objects, or to no region.
        """
        self._narrow_click(view)
        labels = self._predict_labels(view, boxes, excluded)
        if labels is None:
            return None
        if self.is_corrected:  # the detector and the colours would undo the correction
            cells = convert_labels(view, labels, self.latest.area)
        else:
            examples = self.first, self.latest
            cells = fuse_labels(view, labels, examples, view.candidates, self._is_part)
        cells[excluded.repeat(MASK_SCALE, 0).repeat(MASK_SCALE, 1)] = 0
        # This drops a distractor that emerges from behind the target, once the two are disconnected.
        cells = remove_small_regions(cells - np.float32(0.5)) + np.float32(0.5)
        if not (cells > 0.5).any():
            return None
        sighting = Sighting.from_cells(view, cells)
        is_tracked = self.is_visible and boxes is not None
        if not is_tracked and sighting.area < _REID_MIN_AREA_FRACTION * self.latest.area:
            return None
        min_similarity = _MIN_KEY_SIMILARITY if is_tracked else _REID_MIN_KEY_SIMILARITY
        tau, key = view.pipeline.engine.model.architecture.tau, sighting.labelled.mean_key
        cosine = max(key @ earlier.labelled.mean_key for earlier in (self.first, self.latest))
        return sighting if cosine >= tau + (1 - tau) * min_similarity else None

    def _narrow_click(self, view: FrameView) -> None:
        """Once a clicked object moves, learn only from its core, since the rest may stay behind."""
        first, core = self.first, self.first.core
        if core is None or view.geometry != first.geometry:
            return
        if core.compare_keys(view.keys, margin=0) < _MAX_MOVED_COSINE:
            self.first = replace(first, labelled=core, core=None)
            self.latest = self.first if self.latest is first else self.latest
            self._propagator = LabelPropagator(core)

    def _predict_labels(
        self, view: FrameView, boxes: Sequence[np.ndarray] | None, excluded: np.ndarray
    ) -> np.ndarray | None:
        """Return each patch's label less its distance penalty, or None if there is no position."""
        from tokencut_rt.kernels.cpu.components import iter_components_by_size

        labels, is_searched = np.full(excluded.shape, BACKGROUND_LOGIT, np.float32), ~excluded
        if boxes is not None:
            expected = self._project_last_mask(view, boxes)
            if not expected.any():
                return None
            distances = compute_distances(expected)
            is_searched &= distances <= SEARCH_RADIUS_PATCHES
        if not is_searched.any():
            return None
        indices, latest = np.flatnonzero(is_searched), self.latest.labelled
        labels[is_searched] = self._propagator.predict_labels(latest, view.keys, indices)
        if boxes is None:
            if (largest := next(iter_components_by_size(labels > MIN_PEAK_LABEL), None)) is None:
                return None
            distances = compute_distances(largest)
        return penalise_distance(labels, distances)

    def _project_last_mask(self, view: FrameView, boxes: Sequence[np.ndarray]) -> np.ndarray:
        """Return a bool mask of patches: the last mask, resized to fill each of `boxes`."""
        points = np.argwhere(self.latest.labelled.mask)[:, ::-1] + 0.5
        points -= points.min(0) - 0.5
        points /= points.max(0) + 0.5
        expected = np.zeros(view.geometry.grid_hw, bool)
        for box in map(view.to_patch_units, boxes):
            indices = np.floor(box[:2] + points * (box[2:] - box[:2])).astype(int)
            x, y = indices[((indices >= 0) & (indices < expected.shape[::-1])).all(1)].T
            expected[y, x] = True
        return expected
