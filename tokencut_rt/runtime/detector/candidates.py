"""Conversion of the detector's outputs for one image to detections."""

import numpy as np

from tokencut_rt.models.detector import MASK_SCALE
from tokencut_rt.runtime.detector.salience import rank_by_salience
from tokencut_rt.runtime.detector.selection import find_confident_candidates, select_candidates
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.logit_crops import LogitCrops

_MIN_ALLOWED_FRACTION = 0.5  # a mask mostly on ignored patches is of the ignored object


def detect_objects(
    outputs: EngineOutputs, settings: Settings, ignored: np.ndarray | None = None
) -> GridDetections:
    """Rank and select one image's objects. `ignored` is a bool mask on the patch grid.

    Only `scores`, `patch_scores`, `descriptors`, and `masks` or `mask_crops` of `outputs` are read.
    """
    indices, logits = crop_candidates(outputs, settings.min_confidence, ignored)
    if settings.rank == "salience":
        salience = _repeat_to_cells(get_salience_map(outputs))
        should_merge = settings.max_unfiltered_objects == 1
        order, logits = rank_by_salience(outputs["scores"][indices], logits, salience, should_merge)
        indices = indices[order]
    selected, logits = select_candidates(
        logits, settings.min_confidence, settings.max_unfiltered_objects
    )
    indices = indices[selected]
    scores, objectness = outputs["scores"][indices], get_objectness_map(outputs)
    descriptors = outputs["descriptors"][indices] if "descriptors" in outputs else None
    return GridDetections.from_logits(scores, logits, objectness, indices, descriptors)


def crop_candidates(
    outputs: EngineOutputs, min_confidence: float, ignored: np.ndarray | None = None
) -> tuple[np.ndarray, LogitCrops]:
    """Return the indices and logits of the confident candidates not mostly on `ignored` patches."""
    indices = find_confident_candidates(outputs["scores"], min_confidence)
    if "mask_crops" in outputs and min_confidence >= outputs["min_cropped_score"]:
        logits = outputs["mask_crops"].select_objects(indices)
    else:
        logits = LogitCrops.from_dense(outputs["masks"], indices)
    if ignored is None:
        return indices, logits
    allowed_areas = logits.sum_weights(_repeat_to_cells(~ignored))
    kept = np.flatnonzero(allowed_areas > _MIN_ALLOWED_FRACTION * logits.areas)
    return indices[kept], logits.select_objects(kept)


def get_objectness_map(outputs: EngineOutputs) -> np.ndarray:
    """Return each patch's probability of belonging to an object, as (rows, columns)."""
    return _get_score_map(outputs, 0)


def get_salience_map(outputs: EngineOutputs) -> np.ndarray:
    """Return each patch's probability of belonging to the main object, as (rows, columns)."""
    return _get_score_map(outputs, 2)


def _get_score_map(outputs: EngineOutputs, channel: int) -> np.ndarray:
    cells_hw = (
        outputs["mask_crops"].cells_hw if "mask_crops" in outputs else outputs["masks"].shape[1:]
    )
    return outputs["patch_scores"][:, channel].reshape(cells_hw[0] // MASK_SCALE, -1).copy()


def _repeat_to_cells(patches: np.ndarray) -> np.ndarray:
    return patches.repeat(MASK_SCALE, 0).repeat(MASK_SCALE, 1)
