"""LOST (Siméoni et al., BMVC 2021): seed expansion from the patch with the lowest degree."""

import numpy as np

from tokencut_rt.kernels import Array, Kernels
from tokencut_rt.runtime.cut.grid import PatchGrid
from tokencut_rt.runtime.cut.partition import extract_component

_CANDIDATE_COUNT = 100  # the paper's k


def compute_lost_mask(
    kernels: Kernels, keys: Array, grid: PatchGrid, prior_mask: np.ndarray | None
) -> np.ndarray:
    """Return the object's mask from the nodes' `keys`, restricted to a non-empty `prior_mask`."""
    xp, allowed = kernels.xp, np.ones(len(keys), bool)
    if prior_mask is not None and prior_mask.any():
        allowed = grid.gather_nodes(prior_mask.ravel())
    degrees = kernels.to_host(kernels.pack_affinity(keys, 0.0)[1])
    nodes = np.flatnonzero(allowed)
    candidates = nodes[_select_smallest(degrees[nodes].tolist(), _CANDIDATE_COUNT)]
    seed_node, candidate_keys = int(candidates[0]), keys[xp.asarray(candidates)]
    similar_keys = candidate_keys[xp.einsum("nd,d->n", candidate_keys, keys[seed_node]) > 0]
    foreground = kernels.to_host(xp.einsum("nd,d->n", keys, similar_keys.sum(0)) > 0) & allowed
    seed_patch = int(grid.gather_nodes(np.arange(grid.shape[0] * grid.shape[1]))[seed_node])
    return extract_component(grid.scatter_to_patches(foreground, False), seed_patch, grid.shape)


def _select_smallest(values: list[int], count: int) -> list[int]:
    """Return the indices of the `count` smallest `values`, breaking ties as PyTorch's quicksort does.

    Equal degrees are common, and another tie order changes about 5% of the authors' boxes.
    """
    order, spans = list(range(len(values))), [(0, len(values))]
    while spans:
        start, end = spans.pop()
        if start >= count or end - start <= 16:
            continue
        first, middle, last = start + 1, (start + end) // 2, end - 1
        a, b, c = (values[order[index]] for index in (first, middle, last))
        if a < b:
            median = middle if b < c else last if a < c else first
        else:
            median = first if a < c else last if b < c else middle
        order[start], order[median] = order[median], order[start]
        pivot, low, high = values[order[start]], start + 1, end - 1
        while True:
            while values[order[low]] < pivot:
                low += 1
            while values[order[high]] > pivot:
                high -= 1
            if low >= high:
                break
            order[low], order[high] = order[high], order[low]
            low, high = low + 1, high - 1
        spans += [(start, low), (low, end)]
    return sorted(order, key=values.__getitem__)[:count]
