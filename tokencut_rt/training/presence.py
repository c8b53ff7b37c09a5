"""Training data for the presence unit: cuts of objects, against cuts of background crops."""

import math
from collections.abc import Callable

import numpy as np

from tokencut_rt.kernels import Kernels
from tokencut_rt.runtime.cut.eigen import solve_eigenpair
from tokencut_rt.runtime.cut.graph import PatchGraph
from tokencut_rt.runtime.cut.partition import extract_seed_component, select_foreground
from tokencut_rt.runtime.structures.boxes import Box, compute_mask_iou
from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.morphology import dilate_masks
from tokencut_rt.training.regression import fit_logistic_regression

MIN_IMAGE_COUNT = 20  # with both an object and a background crop; on fewer, the unit overfits
_MIN_IOU = 0.25  # between the cut's mask and the teacher's, to count as the same object
_MAX_BORDER_FRACTION = 0.5  # a mask that covers more of the border may be half of an empty scene
_MIN_CROP_FRACTION = 0.08  # of the image's area
_MAX_CROP_ASPECT_RATIO = 2.5
_L2_PENALTY = 2e-5  # ten times this value doubles the loss on held-out images

ComputeKeys = Callable[[np.ndarray], np.ndarray]  # from an RGB image


class PresenceTrainingSet:
    """Examples that each concatenate the mean key inside a mask and the mean key of its image."""

    def __init__(self, kernels: Kernels, encode: ComputeKeys, patch_size: int, tau: float) -> None:
        self._kernels, self._encode, self._patch_size, self._tau = kernels, encode, patch_size, tau
        self._rng = np.random.default_rng(0)
        self._positives: list[np.ndarray] = []
        self._negatives: list[list[np.ndarray]] = []  # two for each background crop

    def add_image(self, rgb: np.ndarray, keys: np.ndarray, teacher_mask: np.ndarray) -> None:
        """Add an image's object and a crop of its background, if the cut matches `teacher_mask`."""
        mask, _ = self._compute_cut_masks(keys, teacher_mask.shape, teacher_mask)
        iou = compute_mask_iou(mask, teacher_mask)
        if iou < _MIN_IOU or compute_border_fraction(mask) > _MAX_BORDER_FRACTION:
            return
        self._positives.append(_pool_keys(keys, mask))
        if box := find_largest_background_box(mask | teacher_mask):
            left, top, right, bottom = (self._patch_size * coordinate for coordinate in box)
            self._add_background(rgb[top:bottom, left:right], max(rgb.shape))

    def fit(self) -> np.ndarray | None:
        """Return the parameters for `PriorHead.presence`, or None under MIN_IMAGE_COUNT images."""
        if len(self._negatives) < MIN_IMAGE_COUNT:
            return None
        inputs = np.vstack([self._positives, *self._negatives])
        labels = np.arange(len(inputs)) < len(self._positives)
        parameters = fit_logistic_regression(inputs, labels, _L2_PENALTY)
        mask_weights, image_weights = parameters[:-1].reshape(2, -1)
        return np.array([[*mask_weights, parameters[-1]], [*image_weights, 0]], np.float32)

    def _add_background(self, crop: np.ndarray, image_size: int) -> None:
        # Upscale by a random factor, so that neither blur nor size separates the two classes.
        size = round(self._rng.uniform(max(*crop.shape[:2], image_size / 2), image_size))
        geometry = Geometry.from_source_size((crop.shape[0], crop.shape[1]), size, self._patch_size)
        keys = self._encode(Frame(crop).to_rgb(geometry.input_hw))
        # In an empty scene the prior may select either partition, so both are negatives.
        masks = self._compute_cut_masks(keys, geometry.grid_hw, None)
        self._negatives.append([_pool_keys(keys, mask) for mask in masks])

    def _compute_cut_masks(
        self, keys: np.ndarray, grid_hw: tuple[int, int], prior_mask: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the seed components of the cut's foreground and background partitions."""
        graph = PatchGraph.from_keys(self._kernels, keys, self._tau)
        foreground, vector = select_foreground(graph, solve_eigenpair(graph), "mean", prior_mask)
        mask = extract_seed_component(foreground, vector, grid_hw)
        if foreground.all():
            return mask, mask
        return mask, extract_seed_component(~foreground, -vector, grid_hw)


def find_largest_background_box(foreground: np.ndarray) -> Box | None:
    """Return the largest box at least one patch from `foreground`, within the crop limits above."""
    background = ~dilate_masks(foreground)
    best_box, best_area = None, math.ceil(_MIN_CROP_FRACTION * background.size) - 1
    for top in range(len(background)):
        for height, columns in enumerate(np.logical_and.accumulate(background[top:]), 1):
            runs = np.flatnonzero(np.diff(columns, prepend=False, append=False)).reshape(-1, 2)
            for left, right in runs.tolist():
                width = min(right - left, int(_MAX_CROP_ASPECT_RATIO * height))
                if height <= _MAX_CROP_ASPECT_RATIO * width and width * height > best_area:
                    best_box, best_area = (left, top, left + width, top + height), width * height
    return best_box


def compute_border_fraction(mask: np.ndarray) -> float:
    """Return the fraction of the image border that a 2D bool `mask` covers."""
    return float(np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean())


def _pool_keys(keys: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.concatenate([keys[mask.ravel()].mean(0), keys.mean(0)])
