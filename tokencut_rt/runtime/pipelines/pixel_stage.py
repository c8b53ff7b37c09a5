"""The pipeline stage that needs masks in pixels: the region, the area limits, and prompts."""

import math
from dataclasses import replace

import numpy as np

from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.refine.mask_prompts import apply_evidence, recover_evidence
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.packed_masks import PackedMasks


def apply_pixel_rules(
    job: ImageJob, detections: GridDetections, area_limits: Settings | None
) -> GridDetections:
    """Clip the masks to the job's region, complete those of its prompts, and filter by area.

    Packed masks are in the image's coordinates afterwards. If no rule reads them, they are not
    computed. `area_limits` has the `min_area`, `max_area` and `max_objects` to apply, if any.
    """
    crop, packed = job.crop, detections.packed_masks
    if not (job.prompts or area_limits or (crop and (packed or crop.allowed is not None))):
        return detections
    packed = packed or _upsample_masks(job, detections)
    if job.prompts:
        packed = _complete_prompted_masks(job, packed)
    detections = replace(detections, packed_masks=(packed := _clip_to_region(job, packed)))
    if area_limits:
        low, high = area_limits.min_area or 1, area_limits.max_area or math.inf
        indices = np.flatnonzero((packed.areas >= low) & (packed.areas <= high))
        detections = detections.select_objects(indices[: area_limits.max_objects])
    job.stopwatch.record_lap("masks")
    return detections


def _upsample_masks(job: ImageJob, detections: GridDetections) -> PackedMasks:
    """Return the masks in pixels. That of a mask prompt starts from the prompt's pixels."""
    geometry, masks = job.geometry, {}
    for index, prompt in enumerate(job.prompts):
        if prompt.mask:
            evidence = recover_evidence(detections, index, prompt.mask, geometry)
            pixels = apply_evidence(prompt.mask.values, evidence, geometry)
            masks[index] = PackedMasks.from_masks([pixels], None, geometry.source_hw)
    return _replace_masks(detections.to_packed_masks(geometry), masks)


def _replace_masks(packed: PackedMasks, masks: dict[int, PackedMasks]) -> PackedMasks:
    if not masks:
        return packed
    parts = [masks.get(i) or packed.select_objects(np.array([i])) for i in range(len(packed.xyxy))]
    return replace(PackedMasks.concatenate(parts, packed.size_hw), soft_levels=packed.soft_levels)


def _clip_to_region(job: ImageJob, packed: PackedMasks) -> PackedMasks:
    return packed.clip_to_crop(job.crop, job.crop.xyxy[:2]) if job.crop else packed


def _complete_prompted_masks(job: ImageJob, packed: PackedMasks) -> PackedMasks:
    """Make each mask obey the points of its prompt, and have a pixel in the region.

    Earlier stages work on coarser grids, so they can miss by a pixel.
    """
    size_hw, is_visible = packed.size_hw, _clip_to_region(job, packed).is_nonempty

    radius, masks = max(size_hw) / max(job.geometry.grid_hw) / 4, {}  # a quarter of a patch
    for index, prompt in enumerate(job.prompts):
        clicks = prompt.get_clicks()
        if is_visible[index] and all(packed.contains_pixel(index, x, y) == v for x, y, v in clicks):
            continue
        mask = packed.select_objects(np.array([index])).to_dense()[0]
        if not is_visible[index]:
            mask |= prompt.main_shape.to_mask(size_hw)
        _paint_clicks(mask, clicks, radius)
        if not (
            mask if job.crop is None or job.crop.allowed is None else mask & job.crop.allowed
        ).any():
            mask = prompt.main_shape.to_mask(size_hw).copy()  # a disc erased a tiny object
            _paint_clicks(mask, clicks, 0)
        masks[index] = PackedMasks.from_masks([mask], None, size_hw)
    return _replace_masks(packed, masks)


def _paint_clicks(mask: np.ndarray, clicks: list[tuple[int, int, bool]], max_radius: float) -> None:
    """Paint a disc at each click that `mask` violates, up to halfway to a click of the other kind."""
    for x, y, is_positive in clicks:
        if mask[y, x] != is_positive:
            gaps = [math.hypot(x - u, y - v) for u, v, other in clicks if other != is_positive]
            radius = int(min(max_radius, min(gaps, default=math.inf) / 2))
            left, top = max(x - radius, 0), max(y - radius, 0)
            window = mask[top : y + radius + 1, left : x + radius + 1]
            rows, columns = np.arange(len(window)) + top, np.arange(window.shape[1]) + left
            window[np.hypot(rows[:, None] - y, columns - x) <= radius] = is_positive
