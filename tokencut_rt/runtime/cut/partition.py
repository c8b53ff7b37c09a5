"""Selection of the foreground partition of an eigenvector, and of its seed's connected component."""

import numpy as np

from tokencut_rt.runtime.cut.eigen import Eigenpair
from tokencut_rt.runtime.cut.graph import PatchGraph
from tokencut_rt.runtime.cut.grid import PatchGrid
from tokencut_rt.runtime.cut.split import threshold_eigenvector

_TIE_TOLERANCE = 2e-6  # relative: a few float32 rounding errors


def select_foreground(
    graph: PatchGraph,
    pair: Eigenpair,
    split: str,
    prior_mask: np.ndarray | None,
    corners: list[int] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the foreground nodes, and the eigenvector signed so that it is higher on them.

    With a `prior_mask`, the foreground is the partition with the larger fraction inside it.
    Otherwise it is the partition with the largest |y|, unless that contains three of `corners`.
    """
    vector = pair.vector if pair.vector.max() >= -pair.vector.min() else -pair.vector
    if not pair.value:
        return vector == 0, vector
    upper = threshold_eigenvector(graph, vector, split)
    if prior_mask is not None:
        size, overlap = np.count_nonzero(upper), np.count_nonzero(prior_mask.ravel()[upper])
        lower_overlap = np.count_nonzero(prior_mask) - overlap
        should_flip = bool(overlap * (graph.node_count - size) < lower_overlap * size)
    else:
        should_flip = corners is not None and upper[corners].sum() >= 3
    return (~upper, -vector) if should_flip else (upper, vector)


def select_foreground_patches(
    graph: PatchGraph,
    pair: Eigenpair,
    split: str,
    prior_mask: np.ndarray | None,
    grid: PatchGrid,
    use_corners: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Run `select_foreground` on all patches. Ignored ones get False and the eigenvector's mean."""
    prior_nodes = None if prior_mask is None else grid.gather_nodes(prior_mask.ravel())
    corners = grid.corner_nodes if use_corners else None
    mask, vector = select_foreground(graph, pair, split, prior_nodes, corners)
    if grid.ignored is None:
        return mask, vector
    return grid.scatter_to_patches(mask, False), grid.scatter_to_patches(vector, vector.mean())


def extract_component(mask: np.ndarray, seed: int, grid_hw: tuple[int, int]) -> np.ndarray:
    """Return the connected component of a flat `mask` that contains patch `seed`, as `grid_hw`."""
    from tokencut_rt.kernels.cpu import components

    return components.extract_seed_component(mask.reshape(grid_hw), seed)


def extract_seed_component(
    mask: np.ndarray, vector: np.ndarray, grid_hw: tuple[int, int]
) -> np.ndarray:
    """Return the connected component of `mask` that contains its highest value of `vector`."""
    return extract_component(mask, int(np.where(mask, vector, -np.inf).argmax()), grid_hw)


def extract_largest_seed_component(
    mask: np.ndarray, vector: np.ndarray, grid_hw: tuple[int, int]
) -> np.ndarray:
    """Run `extract_seed_component`, but break ties between seeds by component size.

    After nodes are isolated, distant patches can have identical edges, so that rounding errors would
    otherwise select the seed.
    """
    values = np.where(mask, vector, -np.inf)
    maximum = float(values.max())
    seeds = np.flatnonzero(values >= maximum - _TIE_TOLERANCE * abs(maximum))
    components = []
    while len(seeds):
        components.append(extract_component(mask, int(seeds[0]), grid_hw))
        seeds = seeds[~components[-1].ravel()[seeds]]
    return max(components, key=np.count_nonzero)
