"""One frame of following: it applies the prompts and edits, and builds the targets' result."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.runtime.detector.selection import resolve_crop_overlaps
from tokencut_rt.runtime.pipelines.depth_stage import segment_with_depth
from tokencut_rt.runtime.pipelines.recognition_stage import recognise_objects
from tokencut_rt.runtime.structures.class_matches import ClassMatches
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.logit_crops import LogitCrops
from tokencut_rt.runtime.structures.packed_masks import PackedMasks
from tokencut_rt.runtime.structures.prompt import ParsedPrompt, map_prompt_to_crop
from tokencut_rt.runtime.structures.result import Detections
from tokencut_rt.runtime.video.tracking.edits import TargetEdit
from tokencut_rt.runtime.video.tracking.follower import Follower
from tokencut_rt.runtime.video.tracking.frame_view import FrameView
from tokencut_rt.runtime.video.tracking.prompting import (
    create_earlier_view,
    create_sighting,
    segment_edit,
    segment_prompts,
)
from tokencut_rt.runtime.video.tracking.sighting import Sighting

log = logging.getLogger(__name__)

_Part = tuple[Detections, list[int]]
"""Some of a frame's objects, and their ids."""


def follow_targets(
    follower: Follower, view: FrameView, edits: Sequence[TargetEdit], create_id: Callable[[], int]
) -> _Part:
    """Return the visible targets in their order. Call it inside `pipeline.select_device()`.

    The job's prompts replace all targets, and `edits` then apply. An invalid edit is logged and
    discarded, because the thread that queued it cannot receive an exception.
    """
    job = view.job
    prompted = segment_prompts(view, job) if job.prompts else None
    for object_id in list(follower.targets) if job.prompts else ():
        follower.remove_target(object_id)
    edits = _apply_removals(follower, edits)
    for edit in edits:
        if edit.frame:
            _apply_edit(follower, view, edit, edit.mask)
    sightings, parts = follower.locate_targets(view), list[_Part]()
    if prompted is not None:
        parts.append((prompted, ids := []))
        for index in range(len(prompted)):
            sighting = create_sighting(view, prompted, index, job.prompts[index])
            ids.append(follower.find_tracked_id(sighting.box) or create_id())
            follower.set_target(ids[-1], sighting, bool(job.prompts[index].negative_points))
            sightings[ids[-1]] = sighting
    for edit in edits:
        if edit.frame:
            continue
        present = sightings.get(edit.object_id) if edit.is_correction else None
        mask = _paint_mask(view, present) if present else edit.mask
        if applied := _apply_edit(follower, view, edit, mask):
            parts.append((applied[0], [edit.object_id]))
            sightings[edit.object_id] = applied[1]
    follower.update_tracks(view, sightings)

    prompted_ids = {object_id for _, ids in parts for object_id in ids}
    located = {i: sighting for i, sighting in sightings.items() if i not in prompted_ids}
    if located or not parts:
        parts.insert(0, _create_result(view, located))
    return parts[0] if len(parts) == 1 else _join_parts(parts, list(follower.targets))


def _apply_removals(follower: Follower, edits: Sequence[TargetEdit]) -> list[TargetEdit]:
    """Return the edits with a prompt that no later removal cancels."""
    remaining: list[TargetEdit] = []
    for edit in edits:
        if edit.prompt:
            remaining.append(edit)
        else:
            follower.remove_target(edit.object_id)
            remaining = [other for other in remaining if other.object_id != edit.object_id]
    return remaining


def _apply_edit(
    follower: Follower, view: FrameView, edit: TargetEdit, mask: np.ndarray | None
) -> tuple[Detections, Sighting] | None:
    assert edit.prompt
    try:
        view = create_earlier_view(view, edit.frame) if edit.frame else view
        is_usable = mask is not None and mask.shape == view.geometry.source_hw
        result = segment_edit(view, edit.prompt, mask if is_usable else None)
    except TokenCutError as error:
        log.warning("%s; the prompt is dropped", error)
        return None
    cropped = map_prompt_to_crop(edit.prompt, view.geometry.source_hw, view.job.crop)
    sighting = create_sighting(view, result, 0, None if edit.is_correction else cropped)
    is_corrected = edit.is_correction or bool(edit.prompt.negative_points)
    follower.set_target(edit.object_id, sighting, is_corrected, is_current=not edit.frame)
    return result, sighting


def _paint_mask(view: FrameView, sighting: Sighting) -> np.ndarray:
    logits = LogitCrops.from_windows([sighting.window], view.cells_hw)
    return PackedMasks.from_logits(logits, view.geometry).to_dense()[0]


def _create_result(view: FrameView, sightings: dict[int, Sighting]) -> _Part:
    """Return the `sightings` that keep a pixel after overlaps, refinement and the region."""
    pipeline, job, found = view.pipeline, replace(view.job, prompts=()), sightings.values()
    logits = LogitCrops.from_windows([sighting.window for sighting in found], view.cells_hw)
    logits = resolve_crop_overlaps(logits) if logits.count > 1 else logits
    confidence = np.array([sighting.confidence for sighting in found], np.float32)
    attention = np.zeros(job.geometry.grid_hw, np.float32)
    for sighting in found:
        np.maximum(attention, sighting.labelled.labels, out=attention)
    detections, descriptors = GridDetections.from_logits(confidence, logits, attention), None
    if (all_descriptors := view.objects.descriptors) is not None:
        rows = [sighting.descriptor for sighting in found]
        descriptors = np.array(rows, np.float32).reshape(len(rows), all_descriptors.shape[1])
    job.stopwatch.record_lap("following")
    if job.depth is not None and sightings:
        masks = detections.to_packed_masks(job.geometry).to_dense()
        # Each followed mask is a prompt for the depth stage.
        depth_job = replace(job, prompts=list(map(ParsedPrompt.from_mask, masks)))
        detections = segment_with_depth(depth_job, view.outputs, detections, pipeline.segmenter)
    # The ids pass through the later stages as `candidate_indices`, which follow the objects.
    ids = np.array(list(sightings), int)
    detections = replace(detections, candidate_indices=ids, descriptors=descriptors)
    detections = recognise_objects(job, view.outputs, detections, pipeline.settings)
    result = pipeline.postprocess_detections(job, detections, is_followed=True)
    assert result.candidate_indices is not None
    ids, result.candidate_indices = result.candidate_indices, None
    return result, ids.tolist()


def _join_parts(parts: Sequence[_Part], ordered_ids: Sequence[int]) -> _Part:
    """Join `parts` of one frame in the order of `ordered_ids`. An id's last occurrence wins."""
    results, first = [result for result, _ in parts], parts[0][0]

    def join_arrays(name: str, owners: Sequence[object] = results) -> np.ndarray:
        return np.concatenate([getattr(owner, name) for owner in owners])

    matches = [result.matches for result in results]
    joined = replace(
        first,
        xyxy=join_arrays("xyxy"),
        confidence=join_arrays("confidence"),
        patch_masks=join_arrays("patch_masks"),
        descriptors=None if first.descriptors is None else join_arrays("descriptors"),
        packed_masks=PackedMasks.concatenate(
            [result.pixel_masks for result in results], first.geometry.source_hw
        ),
        matches=first.matches
        and ClassMatches(
            join_arrays("ids", matches), join_arrays("scores", matches), first.matches.gallery_names
        ),
        logits=None,
        candidate_indices=None,
    )
    rows = {i: row for row, i in enumerate(i for _, ids in parts for i in ids)}
    ids = [object_id for object_id in ordered_ids if object_id in rows]
    return joined[np.array([rows[object_id] for object_id in ids], int)], ids
