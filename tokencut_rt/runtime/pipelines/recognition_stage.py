"""The pipeline stage that gives a detector's objects their descriptors and gallery classes."""

from dataclasses import replace

import numpy as np

from tokencut_rt.models.detector import MASK_SCALE
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.recognition.example_set import ExampleSet
from tokencut_rt.runtime.recognition.pooling import pool_descriptors
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.prompt import compute_prompt_coverage


def recognise_objects(
    job: ImageJob, outputs: EngineOutputs, detections: GridDetections, settings: Settings
) -> GridDetections:
    """Add descriptors to `detections` and, with a gallery, classes. The cut's get neither."""
    if "descriptors" not in outputs:
        return detections
    descriptors, matches = detections.descriptors, None
    if descriptors is None:
        descriptors = pool_descriptors(outputs, _get_cell_masks(job, detections))
        job.stopwatch.record_lap("recognition")
    if isinstance(settings.gallery, ExampleSet):
        matches = settings.gallery.match_objects(descriptors)
        job.stopwatch.record_lap("recognition")
    elif descriptors is detections.descriptors:
        return detections
    return replace(detections, descriptors=descriptors, matches=matches)


def select_classes(detections: GridDetections, settings: Settings) -> GridDetections:
    """Return the first `max_objects` objects of `settings.classes`, or all if that is None."""
    if settings.classes is None or detections.matches is None:
        return detections
    indices = np.flatnonzero([name in settings.classes for name in detections.matches.names])
    limit = None if settings.limits_area else settings.max_objects  # it follows the area limits
    return detections.select_objects(indices[:limit])


def _get_cell_masks(job: ImageJob, detections: GridDetections) -> np.ndarray:
    """Return (n, h, w) weights from 0 to 1 on the grid of the detector's logits.

    The object of a mask prompt is described by that mask, which says exactly what the caller means.
    """
    masks = detections.masks.repeat(MASK_SCALE, 1).repeat(MASK_SCALE, 2).astype(np.float32)
    cells: np.ndarray = masks
    if packed := detections.packed_masks:
        values = np.arange(1, len(masks) + 1)
        rows, columns = (
            (start + end) // 2 for start, end in job.geometry.get_cell_spans(MASK_SCALE)
        )
        cells = (
            packed.paint_values(values, np.uint16)[np.ix_(rows, columns)] == values[:, None, None]
        )
    elif detections.logits:
        cells = detections.logits.to_dense() > 0
    np.copyto(masks, cells, where=cells.any((1, 2), keepdims=True))  # a tiny mask keeps its patch
    if len(job.prompts) == len(masks):
        for mask, prompt in zip(masks, job.prompts, strict=True):
            if prompt.mask and prompt.is_mask_only:
                mask[:] = compute_prompt_coverage(prompt.mask, job.geometry, MASK_SCALE)
    return masks
