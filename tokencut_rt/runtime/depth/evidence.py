"""The colour image's predictions, as the input of depth segmentation."""

from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from tokencut_rt.runtime.depth.label_images import count_overlaps
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.packed_masks import PackedMasks

_MASK_LOGIT = 1.4  # a probability of 0.8: enough to merge a bowl's surfaces, but not a stack's


@dataclass(frozen=True, eq=False)
class ColourEvidence:
    """The objects detected from colour alone. Each grid spans the entire image."""

    scores: np.ndarray  # (n,) confidences, descending
    logits: np.ndarray  # (n, h, w) masks, which do not overlap
    objectness: np.ndarray  # (rows, columns): the probability that each patch is on an object
    kernels: np.ndarray  # (channels, rows, columns): each patch's dynamic convolution kernel
    mask_features: np.ndarray  # (channels, h, w): times a kernel, the logits of that patch's object
    is_coarse: bool = field(default=False, kw_only=True)  # a mask may cover several objects

    @classmethod
    def from_masks(cls, masks: np.ndarray, confidence: np.ndarray) -> "ColourEvidence":
        """Build evidence from (n, rows, columns) bool `masks`, which may each cover several objects."""
        logits = np.where(masks, _MASK_LOGIT, -_MASK_LOGIT).astype(np.float32)
        return cls(
            confidence,
            logits,
            np.asarray(masks.any(0)),
            masks.astype(np.float32),
            logits,
            is_coarse=True,
        )

    def paint_labels(self, shape: tuple[int, int]) -> np.ndarray:
        """Return the masks as an int32 label image of `shape`, in which mask i has label i + 1."""
        geometry = Geometry(shape, (self.logits.shape[1], self.logits.shape[2]), 1)
        masks = PackedMasks.from_logits(self.logits, geometry)
        return masks.paint_values(np.arange(1, len(self.logits) + 1), np.int32)

    def compute_affinities(self, labels: np.ndarray, label_count: int) -> np.ndarray:
        """Return the mean probability of each row label's predicted mask over each column label.

        A label's mask is predicted from its mean kernel. Label 0 has no affinity.
        """
        weights, kernels = _get_pooling_weights(labels, label_count, self.kernels)
        mean_kernels = weights @ kernels.T
        weights, features = _get_pooling_weights(labels, label_count, self.mask_features)
        affinities = (0.5 + 0.5 * np.tanh(mean_kernels @ features / 2)) @ weights.T
        affinities[0] = 0
        return affinities


def _get_pooling_weights(
    labels: np.ndarray, label_count: int, maps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return (label_count, m) weights that average the m labelled cells of `maps`, and those cells."""
    height, width = maps.shape[1:]
    indices = _get_map_indices(labels.shape, (height, width)) * (labels > 0)
    counts = count_overlaps(labels, indices, (label_count, height * width))
    counts[0] = 0
    used = np.flatnonzero(counts.max(0))
    weights, (rows, columns) = counts.take(used, 1).astype(np.float32), np.divmod(used, width)
    weights /= weights.sum(1, keepdims=True).clip(1)
    return weights, maps[:, rows, columns]


@lru_cache(maxsize=4)
def _get_map_indices(shape: tuple[int, ...], map_hw: tuple[int, ...]) -> np.ndarray:
    """Return, for each cell of `shape`, the flat index of the cell of `map_hw` that contains its centre."""
    rows, columns = (
        (2 * np.arange(a) + 1) * b // (2 * a) for a, b in zip(shape, map_hw, strict=True)
    )
    return (rows[:, None] * map_hw[1] + columns).astype(np.int32)
