"""Refinement of a mask prompt: its pixels stay, except where the image gives strong evidence.

On the grid of cells, the logits are the mask's coverage, scaled to +-`_MASK_LOGIT`, plus the evidence.
In pixels, the evidence is recovered from them and added to the mask itself, so that details finer
than a cell survive.
"""

import numpy as np

from tokencut_rt.errors import import_optional
from tokencut_rt.runtime.refine.appearance import Appearance
from tokencut_rt.runtime.refine.corrections import dilate_cells
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.packed_masks import PackedMasks
from tokencut_rt.runtime.structures.prompt import compute_prompt_coverage
from tokencut_rt.runtime.structures.shapes import Shape

_MASK_LOGIT = np.float32(2)
# The following constants were tuned on half of the VOC 2012 objects in docs/prompts.md.
_CONTRAST_GAIN = 3
_MIN_BAND_CELLS = 2
_BAND_PER_SIZE = 0.2  # the size is the square root of the mask's area
_SURROUNDING_BANDS = 3


def compute_mask_prior(coverage: np.ndarray) -> np.ndarray:
    """Return the logits of a mask that covers each cell by the fraction `coverage`."""
    return _MASK_LOGIT * (2 * coverage - 1)


def compute_boundary_evidence(
    coverage: np.ndarray, appearance: Appearance, object_logits: np.ndarray | float = 0
) -> np.ndarray:
    """Return the logits to add to a mask's prior, which fade with the distance from its boundary.

    They are `object_logits` plus the contrast between the mask and its surroundings.
    """
    cv2, is_inside = import_optional("cv2"), coverage >= min(0.5, coverage.max())
    sides = is_inside, ~is_inside
    distances = sum(cv2.distanceTransform(side.view(np.uint8), cv2.DIST_L2, 3) for side in sides)
    bands = np.minimum(distances / (_MIN_BAND_CELLS + _BAND_PER_SIZE * np.sqrt(coverage.sum())), 9)
    contrast = appearance.compute_contrast(coverage, (1 - coverage) * (bands < _SURROUNDING_BANDS))
    return ((object_logits + _CONTRAST_GAIN * contrast) * np.exp(-(bands**2))).astype(np.float32)


def recover_evidence(
    detections: GridDetections, index: int, mask: Shape, geometry: Geometry
) -> np.ndarray:
    """Return what a segmenter added to the prior of `mask`, the prompt of object `index`."""
    if detections.logits is None:  # the cut reports only the patches that flipped
        patches, coverage = detections.masks[index], compute_prompt_coverage(mask, geometry)
        is_flipped = patches != (coverage >= min(0.5, coverage.max()))
        # A flip extends to the partly covered neighbours, which would otherwise remain as a rim.
        added, removed = (dilate_cells(is_flipped & side) & side for side in (patches, ~patches))
        return 2 * _MASK_LOGIT * (added.astype(np.float32) - removed)
    logits = detections.logits.select_objects(np.array([index])).to_dense()[0]
    coverage = compute_prompt_coverage(mask, geometry, len(logits) // geometry.grid_hw[0])
    return logits - compute_mask_prior(coverage)


def apply_evidence(mask: np.ndarray, evidence: np.ndarray, geometry: Geometry) -> np.ndarray:
    """Return the bool (H, W) `mask` with the pixels flipped where `evidence` outweighs it."""
    thresholds = np.array([evidence + _MASK_LOGIT, evidence - _MASK_LOGIT])
    is_kept, is_added = PackedMasks.from_logits(thresholds, geometry).to_dense()
    return (mask & is_kept) | is_added
