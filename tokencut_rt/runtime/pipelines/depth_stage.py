"""The pipeline stage that segments a job's image again with its depth map."""

from dataclasses import replace

import numpy as np

from tokencut_rt.runtime.depth.instances import Instances
from tokencut_rt.runtime.depth.object_points import sample_object_points
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.segmenter import Segmenter
from tokencut_rt.runtime.structures.engine_outputs import EngineOutputs
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.packed_masks import PackedMasks
from tokencut_rt.runtime.structures.prompt import ParsedPrompt


def segment_with_depth(
    job: ImageJob, outputs: EngineOutputs, from_colour: GridDetections, segmenter: Segmenter
) -> GridDetections:
    """Segment with `job.depth`, starting from the objects that colour alone gave.

    The result's packed masks are in the crop's coordinates.
    """
    assert job.depth is not None
    depth = job.depth.crop_to_box(job.crop.xyxy) if job.crop else job.depth
    geometry, settings = job.geometry, segmenter.settings
    if not depth.metres.max() > 0:
        if job.prompts:
            return from_colour
        if settings.depth_range is not None:  # no object is known to be in it
            return from_colour.select_objects([])
        return from_colour.filter_by_confidence(settings.min_confidence)
    allowed = job.crop.allowed if job.crop else None
    instances = segmenter.segment_depth(outputs, job, from_colour, depth, allowed)
    packed, masks = instances.masks, instances.to_grid_masks(geometry.grid_hw)
    confidence = instances.confidence
    if job.prompts:
        matches = [_match_prompt(p, instances) for p in job.prompts[: len(from_colour.masks)]]
        # A prompt that matches no instance keeps its mask from colour.
        indices = np.array(
            [len(instances) + row if i is None else i for row, i in enumerate(matches)], int
        )
        if None in matches:
            packed = PackedMasks.concatenate(
                [packed, from_colour.to_packed_masks(geometry)], depth.size_hw
            )
            masks = np.concatenate([masks, from_colour.masks])
            confidence = np.concatenate([confidence, from_colour.confidence])
    else:
        indices = np.flatnonzero(confidence >= settings.min_confidence)
        if settings.depth_range is not None:
            samples = sample_object_points(
                packed.select_objects(indices), depth, settings.depth_range
            )
            indices = indices[samples.indices[samples.is_in_range]]
        indices = indices[: settings.max_unfiltered_objects]
    objects = list(zip(masks[indices], confidence[indices], strict=True))
    detections = GridDetections.from_objects(objects, from_colour.attention, from_colour.prior)
    job.stopwatch.record_lap("depth")
    return replace(detections, packed_masks=packed.select_objects(indices))


def _match_prompt(prompt: ParsedPrompt, instances: Instances) -> int | None:
    """Return the index of the instance that agrees with every hint of `prompt`, or None."""
    height, width = instances.labels.shape
    matches = {instances.match_point(*point.values) for point in prompt.points}
    if prompt.box:
        matches.add(instances.match_box(prompt.box.values))
    if prompt.mask:
        matches.add(instances.match_mask(prompt.mask.to_mask((height, width))))
    excluded = {instances.match_point(*point.values) for point in prompt.negative_points}
    return matches.pop() if len(matches) == 1 and not matches & excluded else None
