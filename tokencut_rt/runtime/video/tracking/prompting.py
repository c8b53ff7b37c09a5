"""The segmentation of the prompts that create and correct targets."""

from dataclasses import replace

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.models.detector import MASK_SCALE
from tokencut_rt.runtime.pipelines.job import ImageJob
from tokencut_rt.runtime.pipelines.recognition_stage import recognise_objects
from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.packed_masks import PackedMasks
from tokencut_rt.runtime.structures.prompt import (
    ParsedPrompt,
    compute_prompt_coverage,
    map_prompt_to_crop,
)
from tokencut_rt.runtime.structures.result import Detections
from tokencut_rt.runtime.structures.shapes import Shape
from tokencut_rt.runtime.video.tracking.frame_view import FrameView
from tokencut_rt.runtime.video.tracking.propagation import compute_distances, gather_unit_keys
from tokencut_rt.runtime.video.tracking.sighting import Sighting

_MAX_JOIN_DISTANCE_PATCHES = 2  # a correction further from the mask selects another object
_MIN_CLICKED_LABEL = 0.05
_CLICK_SIMILARITY_RANGE = 0.5, 0.9  # of the mask's upper-quartile cosine; chosen on DAVIS


def segment_prompts(view: FrameView, job: ImageJob) -> Detections:
    """Return one object for each of the job's prompts. A mask defines its target, so it is unchanged."""
    pipeline, prompts = view.pipeline, job.prompts
    detections = pipeline.filter_detections(view.outputs, job)
    if any(prompt.is_mask_only for prompt in prompts):
        packed = detections.packed_masks or detections.to_packed_masks(job.geometry)
        objects, crops = [], []
        for index, prompt in enumerate(prompts):
            if prompt.is_mask_only:
                coverage = compute_prompt_coverage(prompt.main_shape, job.geometry)
                objects.append((coverage >= min(0.5, coverage.max()), 1.0))
                crops.append((prompt.main_shape.values, (0, 0)))
            else:
                objects.append((detections.masks[index], detections.confidence[index]))
                crops.append((packed.unpack_crop(index), tuple(packed.xyxy[index, :2])))
        detections = GridDetections.from_objects(objects, detections.attention, detections.prior)
        packed = PackedMasks.from_crops(crops, job.geometry.source_hw)
        detections = replace(detections, packed_masks=packed)
        detections = recognise_objects(job, view.outputs, detections, pipeline.settings)
    return pipeline.postprocess_detections(job, detections)


def segment_edit(view: FrameView, prompt: ParsedPrompt, mask: np.ndarray | None) -> Detections:
    """Return the object of `prompt`, whose points correct the present bool (H, W) `mask`, if any.

    A box or a mask replaces the object. So do points that select an object apart from it.

    Raises:
        TokenCutError: The prompt lies outside the region, or leaves no object.
    """
    job, size_hw = view.job, view.geometry.source_hw

    def segment_prompt(hints: ParsedPrompt) -> Detections:
        cropped = map_prompt_to_crop(hints, size_hw, job.crop)
        if not len(result := segment_prompts(view, replace(job, prompts=[cropped]))):
            raise TokenCutError("the prompt leaves no pixel of its object")
        return result

    covered = None if mask is None else view.geometry.compute_cell_coverage(mask) > 0
    if prompt.selects_object:
        result = segment_prompt(prompt)
        if covered is None or not covered.any() or prompt.box or prompt.mask:
            return result
        distances = compute_distances(covered)[result.patch_masks[0]]
        if distances.min(initial=np.inf) > _MAX_JOIN_DISTANCE_PATCHES:
            return result
    if mask is None:
        raise TokenCutError("a hidden object needs a point, box or mask, got only negative_points")
    return segment_prompt(replace(prompt, mask=Shape("mask", mask, "mask")))


def create_sighting(
    view: FrameView, result: Detections, index: int, prompt: ParsedPrompt | None
) -> Sighting:
    """Return the sighting of object `index` in `result`. `prompt` is None for a correction.

    The mask of a single click is only a guess, which can include a neighbour or spray. Its `core`
    therefore has the patches that resemble the clicked one.
    """
    (mask,) = result.pixel_masks.select_objects(np.array([index])).to_dense()
    coverage = view.geometry.compute_cell_coverage(mask, MASK_SCALE)
    sighting = Sighting.from_cells(view, coverage / coverage.max())
    if not (prompt and prompt.points and len(prompt.shapes) == 1 and view.candidates.count):
        return sighting
    kernels, labels = view.pipeline.kernels, sighting.labelled.labels.copy()
    clicked = compute_prompt_coverage(prompt.points[0], view.job.geometry).argmax()
    indices = np.flatnonzero(labels >= _MIN_CLICKED_LABEL)
    keys = gather_unit_keys(kernels, view.keys, np.append(indices, clicked))
    cosines = kernels.to_host(kernels.xp.einsum("nd,d->n", keys[:-1], keys[-1]))
    typical = max(np.quantile(cosines[labels.flat[indices] > 0.5], 0.75), 1e-6)
    labels.flat[indices] *= np.interp(cosines / typical, _CLICK_SIMILARITY_RANGE, (0, 1))
    return replace(sighting, core=view.label_frame(labels)) if labels.max() > 0.5 else sighting


def create_earlier_view(view: FrameView, frame: Frame) -> FrameView:
    """Run the engine on `frame`, with the region and the input size of `view`."""
    job = view.job
    if frame.size_hw != view.geometry.source_hw:
        raise TokenCutError(
            f"reference has shape {frame.size_hw}, expected the stream's {view.geometry.source_hw}"
        )
    frame = frame.crop_to_box(job.crop.xyxy) if job.crop else frame
    job = replace(job, frame=frame, guide=job.guide and frame, depth=None)
    return FrameView(view.pipeline, job, view.pipeline.run_engine(job))
