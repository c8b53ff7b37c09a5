"""Refining coarse masks so that their boundaries follow the image's edges."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tokencut_rt.kernels import Kernels
from tokencut_rt.runtime.priors.linear import sigmoid
from tokencut_rt.runtime.refine.bilateral_solver import BilateralSolver
from tokencut_rt.runtime.refine.crf import DenseCrf
from tokencut_rt.runtime.refine.mask_prompts import compute_mask_prior, recover_evidence
from tokencut_rt.runtime.structures.boxes import compute_mask_iou
from tokencut_rt.runtime.structures.frame import Frame
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.packed_masks import PackedMasks
from tokencut_rt.runtime.structures.prompt import ParsedPrompt
from tokencut_rt.runtime.structures.resampling import resize_bilinear, resize_nearest
from tokencut_rt.runtime.structures.shapes import Shape

_MIN_COMPONENT_FRACTION = 0.1  # of the largest component; a smaller one would only inflate the box
_MIN_REFINED_IOU = 0.5  # with the coarse mask
_CONNECTION_MARGIN_PIXELS = 2
_MAX_REFINER_LOGIT = 2  # added to the detector's logit; tuned on half of DUTS and PASCAL-S
_LOGIT_GAIN = 3  # makes a cut-out opaque where the detector and the refiner agree


def refine_detections(
    kernels: Kernels,
    method: str,
    detections: GridDetections,
    frame: Frame,
    geometry: Geometry,
    keep_all_components: bool = False,
    prompts: Sequence[ParsedPrompt] = (),
) -> GridDetections:
    """Return `detections` with `packed_masks` refined on `frame` by `method`, "crf" or "bilateral".

    Set `keep_all_components` if a mask may contain several objects. `prompts` has one prompt for
    each object, or none.
    """
    rgb = kernels.resize_image(frame.pixels, frame.channels, geometry.working_hw)
    refiner = (DenseCrf if method == "crf" else BilateralSolver)(kernels, rgb)

    def compute_levels(coarse: np.ndarray) -> np.ndarray:
        soft = refiner.compute_soft_mask(kernels.xp.asarray(coarse))
        return kernels.to_host((soft * np.float32(255) + np.float32(0.5)).astype(np.uint8))

    return apply_refiner(method, detections, geometry, compute_levels, keep_all_components, prompts)


def apply_refiner(
    method: str,
    detections: GridDetections,
    geometry: Geometry,
    compute_levels: Callable[[np.ndarray], np.ndarray],
    keep_all_components: bool = False,
    prompts: Sequence[ParsedPrompt] = (),
) -> GridDetections:
    """Refine each object with `compute_levels`, from a bool to a uint8 mask at the working size.

    Either method can erase or invert an object, which then falls back to its coarse mask. If it is an
    object of the cut other than the first, it is dropped instead. An object loses the pixels of
    the earlier ones. With `prompts`, each is refined independently instead, and obeys its points.
    """
    from tokencut_rt.kernels.cpu.components import fill_holes, remove_small_components

    working = replace(geometry, source_hw=geometry.working_hw)
    indices, parts = [], []
    occupied, soft = np.zeros(working.source_hw, bool), np.zeros(working.source_hw, np.uint8)
    for index, patch_mask in enumerate(detections.masks):
        prompt = prompts[index] if prompts else None
        if prompt and prompt.mask:
            coarse, levels = _refine_mask_prompt(
                detections, index, prompt.mask, geometry, compute_levels
            )
        elif detections.logits is None:
            coarse = working.map_cells_to_pixels(patch_mask)
            levels = compute_levels(coarse)
        else:
            logits = detections.logits.select_objects(np.array([index]))
            coarse = PackedMasks.from_logits(logits, working).to_dense()[0]
            upsampled = _upsample_logits(logits.to_dense()[0], working)
            levels = _fuse_with_logits(compute_levels(coarse), upsampled)
        mask = (levels > 127) & ~occupied
        if method == "bilateral":
            mask = fill_holes(mask) & ~occupied
        if not (keep_all_components or (prompt and (prompt.mask or len(prompt.points) > 1))):
            mask = remove_small_components(mask, _MIN_COMPONENT_FRACTION if method == "crf" else 1)
        if not mask.any() or compute_mask_iou(mask, coarse) < _MIN_REFINED_IOU:
            if index and detections.logits is None and not prompts:
                continue
            mask = coarse & ~occupied
            levels = mask * np.uint8(255)
        if not prompts:
            occupied |= mask
        for x, y, is_positive in prompt.get_clicks() if prompt else ():
            row, column = (np.add((y, x), 0.5) * mask.shape / geometry.source_hw).astype(int)
            if mask[row, column] != is_positive:
                changed = _connect_pixel(mask == is_positive, coarse == is_positive, row, column)
                mask = np.where(changed, is_positive, mask)
                levels = np.where(changed, np.uint8(255 * is_positive), levels)
        indices.append(index)
        parts.append(PackedMasks.from_masks([mask], None, geometry.source_hw))
        np.maximum(soft, levels, out=soft)
    packed_masks = replace(PackedMasks.concatenate(parts, geometry.source_hw), soft_levels=soft)
    return replace(detections.select_objects(indices), packed_masks=packed_masks)


def _connect_pixel(mask: np.ndarray, coarse: np.ndarray, row: int, column: int) -> np.ndarray:
    """Return the part of `coarse` in the smallest disc around a pixel that reaches into `mask`."""
    distances = np.hypot(np.arange(len(mask))[:, None] - row, np.arange(mask.shape[1]) - column)
    radius = distances.min(initial=np.inf, where=mask) + _CONNECTION_MARGIN_PIXELS
    return coarse & (distances <= radius)


def _refine_mask_prompt(
    detections: GridDetections,
    index: int,
    mask: Shape,
    geometry: Geometry,
    compute_levels: Callable[[np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coarse mask and the refined levels of a mask prompt, at the working size."""
    working = replace(geometry, source_hw=geometry.working_hw)
    pixels = resize_nearest(mask.values, working.source_hw)
    evidence = _upsample_logits(recover_evidence(detections, index, mask, geometry), working)
    logits = compute_mask_prior(pixels.astype(np.float32)) + evidence
    levels = compute_levels(logits > 0)
    return logits > 0, _fuse_with_logits(levels, logits) if detections.logits else levels


def _upsample_logits(logits: np.ndarray, working: Geometry) -> np.ndarray:
    return resize_bilinear(logits, working.source_hw, working.get_extent_in_cells(logits.shape))


def _fuse_with_logits(levels: np.ndarray, logits: np.ndarray) -> np.ndarray:
    """Add the refiner's `levels` to the detector's `logits`, so that only uncertain pixels change.

    The refiner alone removes regions that resemble the background, such as tyres next to a shadow.
    """
    fused = logits + (levels / np.float32(127.5) - 1) * _MAX_REFINER_LOGIT
    return (255 * sigmoid(_LOGIT_GAIN * fused) + 0.5).astype(np.uint8)
