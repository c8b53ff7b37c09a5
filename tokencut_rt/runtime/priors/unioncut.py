"""UnionCut: each patch votes for a region by a graph cut, and the foreground gets few votes."""

import numpy as np

from tokencut_rt.errors import TokenCutError
from tokencut_rt.kernels import Array, Kernels

MAX_NODES = 4096  # the cost is cubic in the number of patches


def count_votes(
    kernels: Kernels, keys: Array, grid_hw: tuple[int, int], thread_count: int
) -> np.ndarray:
    """Return, as `grid_hw`, how many patches' minimum cuts include each patch."""
    from tokencut_rt.kernels.cpu.jit import run_shards
    from tokencut_rt.kernels.cpu.unioncut import NEIGHBOUR_OFFSETS, cast_votes

    if len(keys) > MAX_NODES:
        raise TokenCutError(
            f"UnionCut supports at most {MAX_NODES:,} patches, got {len(keys):,}; reduce `size`"
        )
    distances = kernels.to_host(kernels.compute_distances(keys))

    nodes = np.arange(len(keys)).reshape(grid_hw)
    positions = np.indices(grid_hw).reshape(2, -1, 1).transpose(1, 2, 0)
    y, x = (NEIGHBOUR_OFFSETS + positions).transpose(2, 0, 1)
    in_bounds = (y >= 0) & (y < grid_hw[0]) & (x >= 0) & (x < grid_hw[1])
    neighbours = np.where(in_bounds, y * grid_hw[1] + x, nodes.reshape(-1, 1))
    squared = np.take_along_axis(distances, neighbours, 1).astype(float) ** 2 * in_bounds
    beta = 2 * squared.sum() / max(1, in_bounds.sum()) or 1.0
    capacities = in_bounds * np.exp(-squared / beta) / np.hypot(*NEIGHBOUR_OFFSETS.T)

    nodes[1::2] = nodes[1::2, ::-1].copy()  # serpentine order: consecutive voters are adjacent
    graph = np.ascontiguousarray(neighbours, np.uint32), np.ascontiguousarray(capacities)
    votes = run_shards(cast_votes, thread_count, distances, *graph, nodes.ravel())
    return np.sum(votes, axis=0).reshape(grid_hw)


def threshold_votes(votes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the foreground mask, and the heat map from 0 to 1 that it is thresholded from."""
    heatmap = (votes.max() - votes) / (np.ptp(votes) or 1)
    centres = find_mean_shift_centres(255 * heatmap.ravel())
    if len(centres) == 1:
        return np.zeros(votes.shape, bool), heatmap
    mask = np.abs(255 * heatmap[..., None] - centres).argmin(-1) >= len(centres) // 2
    return (~mask, 1 - heatmap) if mask[[0, 0, -1, -1], [0, -1, 0, -1]].all() else (mask, heatmap)


def find_mean_shift_centres(values: np.ndarray) -> np.ndarray:
    """Return ascending cluster centres of 1D `values`, as scikit-learn's `MeanShift` with bin seeding."""
    values, neighbour_count = np.sort(values), max(1, int(0.3 * len(values)))
    unique, counts = np.unique(values, return_counts=True)
    # A value's nearest neighbours form a contiguous window of the sorted values.
    starts, ends = values[: len(values) - neighbour_count + 1], values[neighbour_count - 1 :]
    radii = np.maximum(unique[:, None] - starts, ends - unique[:, None]).min(1)
    bandwidth = np.average(radii, weights=counts)
    if bandwidth == 0:
        return unique

    sizes = {}  # of each mode's cluster
    for centre in np.unique(np.round(unique / bandwidth)) * bandwidth:
        for _ in range(300):
            members = values[np.abs(values - centre) <= bandwidth]
            centre, previous = members.mean(), centre
            if abs(centre - previous) <= 1e-3 * bandwidth:
                break
        sizes[centre] = len(members)
    centres: list[float] = []
    for centre in sorted(sizes, key=lambda mode: (sizes[mode], mode), reverse=True):
        if all(abs(centre - other) > bandwidth for other in centres):
            centres.append(centre)
    return np.sort(centres)
