"""Prompted segmentation with the cut: a prompt selects a connected component of a partition."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import tee
from typing import NamedTuple, Protocol

import numpy as np

from tokencut_rt.kernels import Array, Kernels
from tokencut_rt.runtime.cut.eigen import solve_eigenpair
from tokencut_rt.runtime.cut.graph import PatchGraph
from tokencut_rt.runtime.cut.grid import PatchGrid
from tokencut_rt.runtime.cut.maskcut import MIN_PRIOR_PRECISION
from tokencut_rt.runtime.cut.partition import select_foreground_patches
from tokencut_rt.runtime.priors.linear import ForegroundPrior
from tokencut_rt.runtime.refine.appearance import Appearance, Cell
from tokencut_rt.runtime.refine.corrections import Click, fit_clicks, locate_clicks
from tokencut_rt.runtime.refine.mask_prompts import compute_boundary_evidence, compute_mask_prior
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures import boxes
from tokencut_rt.runtime.structures.frame import Stopwatch
from tokencut_rt.runtime.structures.geometry import Geometry
from tokencut_rt.runtime.structures.grid_detections import GridDetections
from tokencut_rt.runtime.structures.prompt import ParsedPrompt, compute_prompt_coverage

_MAX_CUTS = 4
_MIN_MATCH_IOU = 0.5  # as in detection benchmarks
_MIN_REFINING_IOU = 0.6  # a mask prompt that resembles no component is a deliberate part
_KEY_WEIGHT = 1.5  # a click then flips patches within a cosine distance of 0.6


class CutParameters(Protocol):
    """The members of `CutSegmenter` that a prompted cut uses."""

    kernels: Kernels
    settings: Settings
    tau: float

    def compute_prior(
        self, keys: Array, grid_hw: tuple[int, int], ignored: np.ndarray | None
    ) -> ForegroundPrior | None: ...


class _Bipartition(NamedTuple):
    foreground: np.ndarray
    background: np.ndarray
    eigenvector: np.ndarray
    eigenvalue: float


@dataclass
class _KeyModel:
    """The cut's `ClickModel`, which has only the keys."""

    appearance: Appearance

    def compute_dissimilarity(self, cell: Cell) -> np.ndarray:
        return _KEY_WEIGHT * self.appearance.compute_feature_distances(cell)

    def compute_exclusion(self, click: Click, earlier: list[Click]) -> float:
        return 0


def segment_prompts(
    segmenter: CutParameters,
    keys: Array,
    geometry: Geometry,
    prompts: Sequence[ParsedPrompt],
    stopwatch: Stopwatch,
    ignored: np.ndarray | None = None,
) -> GridDetections:
    """Return one object for each of `prompts`, with its cut's squared eigenvalue as the confidence.

    If no foreground component matches a prompt, the background is cut again, as in MaskCut. If no
    cut has a match, the result is the best-matching component of either partition.
    """
    coverages = [compute_prompt_coverage(prompt.main_shape, geometry) for prompt in prompts]
    masks = [coverage >= min(0.5, coverage.max()) for coverage in coverages]
    if ignored is not None:  # a prompt may lie on the allowed pixels of ignored patches
        ignored = ignored & ~np.any([mask for mask in masks if ignored[mask].all()], axis=0)
    prior = segmenter.compute_prior(keys, geometry.grid_hw, ignored)
    prior_mask, heatmap = (prior.mask, prior.heatmap) if prior else (None, None)
    cuts = _iter_cuts(segmenter, keys, PatchGrid(geometry.grid_hw, ignored), prior_mask)
    cuts, *cuts_per_prompt = tee(cuts, 1 + len(prompts))
    kinds = (prompt.main_shape.kind for prompt in prompts)
    objects = list(map(_match_prompt, cuts_per_prompt, masks, kinds))
    model = None
    for index, prompt in enumerate(prompts):
        if prompt.mask or len(prompt.shapes) > 1:
            model = model or _KeyModel(
                Appearance(segmenter.kernels.to_host(keys), geometry.grid_hw, 1)
            )
            mask, confidence = objects[index]
            objects[index] = _apply_hints(mask, prompt, geometry, model), confidence
    detections = GridDetections.from_objects(objects, next(cuts).eigenvector, heatmap)
    stopwatch.record_lap("partition")
    return detections


def _apply_hints(
    component: np.ndarray, prompt: ParsedPrompt, geometry: Geometry, model: _KeyModel
) -> np.ndarray:
    """Return the patches of the prompt's mask, or else of `component`, corrected by its other hints."""
    logits = compute_mask_prior(component.astype(np.float32))
    if prompt.mask:
        coverage = compute_prompt_coverage(prompt.mask, geometry)
        patches = coverage >= min(0.5, coverage.max())
        logits = compute_mask_prior(patches.astype(np.float32))
        if boxes.compute_mask_iou(component, patches) >= _MIN_REFINING_IOU:
            # A partly covered patch stays, because there the mask is finer than the cut.
            is_disputed = coverage == ~component
            logits += is_disputed * compute_boundary_evidence(coverage, model.appearance)
    if prompt.box:
        logits = np.where(compute_prompt_coverage(prompt.box, geometry) > 0, logits, -abs(logits))
    clicks = locate_clicks(prompt, geometry, 1)
    return fit_clicks(logits, clicks, model, not (prompt.mask or prompt.box)) > 0


def _iter_cuts(
    segmenter: CutParameters, keys: Array, grid: PatchGrid, prior_mask: np.ndarray | None
) -> Iterator[_Bipartition]:
    """Yield the cut of the image, and then recursively the cut of each background."""
    from tokencut_rt.kernels.cpu.components import iter_components_by_size

    kernels, settings = segmenter.kernels, segmenter.settings
    for depth in range(_MAX_CUTS):
        graph = PatchGraph.from_keys(kernels, grid.gather_nodes(keys, kernels.xp), segmenter.tau)
        pair = solve_eigenpair(graph, settings.solver)
        if depth and not pair.value:
            return
        flat = select_foreground_patches(graph, pair, settings.split, prior_mask, grid, depth > 0)
        foreground, vector = (values.reshape(grid.shape) for values in flat)
        background = ~foreground if grid.ignored is None else ~foreground & ~grid.ignored
        if depth and prior_mask is not None:  # reject background regions, such as a wall or a floor
            for component in iter_components_by_size(foreground):
                if prior_mask[component].mean() < MIN_PRIOR_PRECISION:
                    foreground = foreground & ~component
        yield _Bipartition(foreground, background, vector, pair.value)
        if not background.any():
            return
        grid = PatchGrid(grid.shape, ~background)


def _match_prompt(
    cuts: Iterator[_Bipartition], prompt_mask: np.ndarray, kind: str
) -> tuple[np.ndarray, float]:
    """Return the mask and the confidence of the component of `cuts` that matches `prompt_mask`."""
    candidates = []
    for depth, cut in enumerate(cuts):
        iou, mask = _find_best_component(cut.foreground, prompt_mask, kind)
        if iou >= _MIN_MATCH_IOU:
            return mask, cut.eigenvalue**2
        candidates.append((iou, mask, cut.eigenvalue))
        if depth == 0:
            iou, mask = _find_best_component(cut.background, prompt_mask, kind)
            candidates.append((iou, mask, cut.eigenvalue))
    _, mask, eigenvalue = max(candidates, key=lambda candidate: candidate[0])
    return mask, eigenvalue**2


def _find_best_component(
    partition: np.ndarray, prompt_mask: np.ndarray, kind: str
) -> tuple[float, np.ndarray]:
    """Return the IoU and the mask of the component of `partition` that best matches `prompt_mask`.

    A point matches with IoU 1. A box is compared with bounding boxes, and clips the mask.
    """
    from tokencut_rt.kernels.cpu.components import label_components

    labels, _ = label_components(partition)
    best = 0.0, prompt_mask
    for label in np.unique(labels[prompt_mask & partition]):
        mask = labels == label
        if kind == "point":
            return 1.0, mask
        if kind == "box":
            iou = boxes.compute_box_iou(
                *map(boxes.compute_bounding_box, (mask, prompt_mask))
            ).item()
            mask &= prompt_mask
        else:
            iou = boxes.compute_mask_iou(mask, prompt_mask)
        if iou > best[0]:
            best = iou, mask
    return best
