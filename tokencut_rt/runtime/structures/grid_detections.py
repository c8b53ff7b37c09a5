"""A segmenter's objects on the patch grid, before their conversion to image pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tokencut_rt.runtime.structures.boxes import compute_bounding_box
from tokencut_rt.runtime.structures.class_matches import ClassMatches
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.logit_crops import LogitCrops
from tokencut_rt.runtime.structures.packed_masks import PackedMasks, compute_pixel_boxes

Selection = slice | list[int] | np.ndarray
"""A slice, indices, or a bool for each object."""


@dataclass(frozen=True)
class GridDetections:
    """The objects of one image on the patch grid, in host arrays."""

    masks: np.ndarray  # (n, rows, columns) bool
    boxes: np.ndarray  # (n, 4): left, top, right, bottom
    confidence: np.ndarray  # (n,)
    attention: np.ndarray  # (rows, columns): the eigenvector, or the detector's objectness
    prior: np.ndarray | None = None  # (rows, columns) foreground probabilities
    packed_masks: PackedMasks | None = None  # the masks in pixels, once a stage has computed them
    logits: LogitCrops | None = None  # the detector's masks, on a finer grid
    candidate_indices: np.ndarray | None = (
        None  # (n,) rows of the engine's `scores`, if selected there
    )
    descriptors: np.ndarray | None = None  # (n, channels), from a detector's engine
    matches: ClassMatches | None = None  # with a gallery

    @classmethod
    def from_objects(
        cls,
        objects: Sequence[tuple[np.ndarray, float]],
        attention: np.ndarray,
        prior: np.ndarray | None,
    ) -> "GridDetections":
        """Build detections from (patch mask, confidence) pairs."""
        masks = np.array([mask for mask, _ in objects], bool).reshape(-1, *attention.shape)
        boxes = np.array([compute_bounding_box(mask) for mask in masks], int).reshape(-1, 4)
        confidence = np.array([score for _, score in objects], np.float32)
        return cls(masks, boxes, confidence, attention, prior)

    @classmethod
    def from_logits(
        cls,
        confidence: np.ndarray,
        logits: LogitCrops | np.ndarray,
        attention: np.ndarray,
        candidate_indices: np.ndarray | None = None,
        descriptors: np.ndarray | None = None,
    ) -> "GridDetections":
        """Build detections from `logits`, whose grid is a multiple of `attention`'s.

        An array of logits is (n, h, w).
        """
        from tokencut_rt.kernels.cpu.logit_crops import pool_to_patches

        crops = logits if isinstance(logits, LogitCrops) else LogitCrops.from_dense(logits)
        scale = crops.cells_hw[0] // len(attention)
        masks, boxes = pool_to_patches(crops.values, crops.layout, *attention.shape, scale)
        return cls(
            masks, boxes, confidence, attention, None, None, crops, candidate_indices, descriptors
        )

    def select_objects(self, selection: Selection) -> "GridDetections":
        """Return the objects in `selection`, in its order."""
        indices, candidates = np.arange(len(self.masks))[selection], self.candidate_indices
        return replace(
            self,
            masks=self.masks[indices],
            boxes=self.boxes[indices],
            confidence=self.confidence[indices],
            packed_masks=self.packed_masks and self.packed_masks.select_objects(indices),
            logits=self.logits and self.logits.select_objects(indices),
            candidate_indices=None if candidates is None else candidates[indices],
            descriptors=None if self.descriptors is None else self.descriptors[indices],
            matches=self.matches and self.matches.select_objects(indices),
        )

    def compute_pixel_boxes(self, geometry: Geometry) -> np.ndarray:
        """Return the (n, 4) boxes of the masks in pixels, without computing any mask."""
        if self.packed_masks:
            return self.packed_masks.xyxy.copy()
        if self.logits:
            return compute_pixel_boxes(self.logits, geometry)
        return geometry.map_boxes_to_pixels(self.boxes)

    def to_packed_masks(self, geometry: Geometry) -> PackedMasks:
        """Upsample `logits`, or `masks` if there are none, to `geometry.source_hw`."""
        if self.logits is None:
            return PackedMasks.from_patches(self.masks, geometry)
        return PackedMasks.from_logits(self.logits, geometry)

    def filter_by_confidence(self, min_confidence: float) -> "GridDetections":
        """Return the objects whose confidence is at least `min_confidence`."""
        keep = self.confidence >= min_confidence
        return self if np.count_nonzero(keep) == len(keep) else self.select_objects(keep)
