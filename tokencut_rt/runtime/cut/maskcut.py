"""MaskCut (Wang et al., CVPR 2023): repeated cuts, each with the earlier objects' nodes isolated."""

from collections.abc import Iterator

import numpy as np

from tokencut_rt.runtime.cut import partition
from tokencut_rt.runtime.cut.confidence import compute_cut_score
from tokencut_rt.runtime.cut.eigen import solve_eigenpair
from tokencut_rt.runtime.cut.graph import PatchGraph
from tokencut_rt.runtime.cut.grid import PatchGrid
from tokencut_rt.runtime.settings import Settings
from tokencut_rt.runtime.structures.boxes import compute_mask_iou

_MIN_AREA_FRACTION = 0.01  # of the image; from MaskCut
MIN_PRIOR_PRECISION = 0.5  # the fraction of a mask inside the prior; from UnionCut
_STOP_PRIOR_RECALL = 0.8  # stop when the masks cover this fraction of the prior; from UnionCut
_EXTRA_ROUNDS = 2  # with a prior, to allow for rounds that find only background


def find_additional_objects(
    graph: PatchGraph,
    grid: PatchGrid,
    first_mask: np.ndarray,
    prior_mask: np.ndarray | None,
    settings: Settings,
) -> Iterator[tuple[np.ndarray, float]]:
    """Yield (mask, confidence) for the objects after `first_mask`.

    `settings.max_objects` limits the number of rounds. With a prior, a round can yield several
    objects, so the caller limits their count.
    """
    from tokencut_rt.kernels.cpu.components import iter_components_by_size

    covered, previous = first_mask.copy(), first_mask
    target_area = 0 if prior_mask is None else _STOP_PRIOR_RECALL * prior_mask.sum()
    for _ in range(settings.max_objects - 1 + (0 if prior_mask is None else _EXTRA_ROUNDS)):
        if prior_mask is not None and (covered & prior_mask).sum() >= target_area:
            return
        graph = graph.isolate_nodes(grid.gather_nodes(previous.ravel()))
        pair = solve_eigenpair(graph, settings.solver)
        if not pair.value:
            return
        uncovered_prior = None if prior_mask is None else prior_mask & ~covered
        foreground, vector = partition.select_foreground_patches(
            graph, pair, settings.split, uncovered_prior, grid, use_corners=True
        )
        mask = partition.extract_largest_seed_component(foreground, vector, grid.shape)
        new_mask = mask & ~covered
        if prior_mask is None:
            if mask.mean() <= _MIN_AREA_FRACTION or compute_mask_iou(mask, previous) > 0.5:
                if not previous.any():
                    return  # the graph is unchanged, so later rounds would repeat this one
                mask = new_mask = np.zeros_like(mask)
            if new_mask.any():
                yield new_mask, compute_cut_score(pair.value, new_mask, None)
        else:
            # Similar objects fall in the same partition, so its other components are candidates too.
            remainder = foreground.reshape(mask.shape) & ~covered & ~mask
            for component in (new_mask, *iter_components_by_size(remainder)):
                is_large = component.mean() > _MIN_AREA_FRACTION
                if is_large and prior_mask[component].mean() >= MIN_PRIOR_PRECISION:
                    local_prior = select_overlapping_components(prior_mask, component)
                    yield component, compute_cut_score(pair.value, component, local_prior)
                    mask = mask | component
        covered |= mask
        previous = mask


def select_overlapping_components(prior_mask: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Return the connected components of `prior_mask` that overlap `mask`."""
    from tokencut_rt.kernels.cpu.components import label_components

    labels, _ = label_components(prior_mask)
    return np.isin(labels, labels[mask]) & prior_mask
