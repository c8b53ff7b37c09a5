"""The detection of small objects with `tile_size`: the whole view and its tiles, merged."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.models.detector import DEFAULT_MIN_CONFIDENCE
from tokencut_rt.runtime.detector.tiles import (
    ViewObject,
    compute_tile_boxes,
    map_view_objects,
    merge_view_objects,
)
from tokencut_rt.runtime.pipelines.base import Pipeline
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.pipelines.recognition_stage import recognise_objects, select_classes
from tokencut_rt.runtime.structures.boxes import Box
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.packed_masks import PackedMasks
from tokencut_rt.runtime.structures.region import Crop
from tokencut_rt.runtime.structures.result import DetectionsOrError, add_error_source


def run_tiled_job(pipeline: Pipeline, job: ImageJob) -> DetectionsOrError:
    """Run every stage on `job`, whose frame has full resolution. Return the result or the error."""
    settings = pipeline.settings
    if job.depth is not None:
        settings.reject_tiles("depth (for 3D positions, pass it to the result's locate())")
    job.stopwatch.restart_lap()
    try:
        detections = _detect_in_views(pipeline, job)
        if detections.descriptors is not None:
            outputs = EngineOutputs(descriptors=detections.descriptors)
            detections = recognise_objects(job, outputs, detections, settings)
        detections = select_classes(detections, settings)
        if not settings.limits_area:  # otherwise `max_objects` follows the area limits
            detections = detections.select_objects(slice(settings.max_objects))
        with pipeline.select_device():
            return pipeline.postprocess_detections(job, detections)
    except TokenCutError as error:
        return add_error_source(job.source, error)


def _detect_in_views(pipeline: Pipeline, job: ImageJob) -> GridDetections:
    """Return the merged objects. Only one batch of engine outputs is in memory at a time."""
    settings, size_hw = pipeline.settings, job.frame.size_hw
    assert settings.tile_size
    whole = pipeline.detect_candidates(job)
    if not (boxes := compute_tile_boxes(size_hw, settings.tile_size)):
        return whole
    objects = list(map_view_objects(whole, job.geometry, (0, 0, *size_hw[::-1]), size_hw))
    tiles = _create_tile_jobs(job, boxes, settings.size)
    for first in tiles:
        batch = [first, *islice(tiles, pipeline.get_max_batch_size(first[1]) - 1)]
        results = pipeline.detect_candidates_batch([tile for _, tile in batch])
        for (box, tile), detections in zip(batch, results, strict=True):
            objects += map_view_objects(detections, tile.geometry, box, size_hw)
        job.stopwatch.record_lap("merge")
    is_disjoint = settings.min_confidence >= DEFAULT_MIN_CONFIDENCE
    objects = merge_view_objects(objects, job.geometry, is_disjoint)
    merged = _to_grid_detections(objects, whole, job.geometry)
    job.stopwatch.record_lap("merge")
    return merged


def _create_tile_jobs(
    job: ImageJob, boxes: Sequence[Box], size: int | str
) -> Iterator[tuple[Box, ImageJob]]:
    """Yield the box and the job of each tile that has a pixel in the job's region."""
    allowed = job.crop.allowed if job.crop else None
    size = max(job.geometry.input_hw) if size == "auto" else size
    for box in boxes:
        left, top, right, bottom = box
        tile_allowed = None if allowed is None else allowed[top:bottom, left:right]
        if tile_allowed is None or tile_allowed.any():
            frame, crop = job.frame.crop_to_box(box), Crop(box, job.frame.size_hw, tile_allowed)
            geometry = Geometry.from_source_size(frame.size_hw, size, job.geometry.cell_size)
            yield box, ImageJob(frame, geometry, job.stopwatch, crop=crop)


def _to_grid_detections(
    objects: Sequence[ViewObject], whole: GridDetections, geometry: Geometry
) -> GridDetections:
    """Return `objects` on the patch grid of the `whole` view, which has `geometry`."""
    pairs = [(_compute_patch_mask(item.mask, geometry), item.confidence) for item in objects]
    descriptors = whole.descriptors
    if descriptors is not None:
        rows = [item.descriptor for item in objects]
        descriptors = np.array(rows, np.float32).reshape(-1, descriptors.shape[1])
    return replace(
        GridDetections.from_objects(pairs, whole.attention, None),
        packed_masks=PackedMasks.concatenate([item.mask for item in objects], geometry.source_hw),
        descriptors=descriptors,
    )


def _compute_patch_mask(mask: PackedMasks, geometry: Geometry) -> np.ndarray:
    """Return the (rows, columns) patches in which the one `mask` has a pixel."""
    (_, bottoms), (lefts, rights) = geometry.get_cell_spans()
    rows, starts, ends = mask.runs.T
    patches = np.zeros(geometry.grid_hw, bool)
    is_touched = (starts[:, None] < rights) & (ends[:, None] > lefts)
    np.logical_or.at(patches, np.searchsorted(bottoms, rows, "right"), is_touched)
    return patches
