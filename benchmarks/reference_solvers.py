"""Third-party solvers, as oracles for the tests and baselines for the benchmarks."""

import numpy as np


def refine_with_pydensecrf(rgb: np.ndarray, coarse: np.ndarray) -> np.ndarray:
    from pydensecrf import densecrf

    crf = densecrf.DenseCRF2D(rgb.shape[1], rgb.shape[0], 2)
    scores = np.stack([~coarse, coarse]).reshape(2, -1).astype(np.float32)
    crf.setUnaryEnergy(np.float32(np.log1p(np.e)) - scores)
    crf.addPairwiseGaussian(sxy=3, compat=7)
    crf.addPairwiseBilateral(sxy=50, srgb=5, rgbim=rgb.copy(), compat=10)
    return np.argmax(crf.inference(10), axis=0).reshape(coarse.shape).astype(bool)


def count_votes_with_maxflow(keys: np.ndarray, grid_hw: tuple[int, int]) -> np.ndarray:
    """Compute UnionCut's vote counts by its definition, with a new PyMaxflow graph per voter."""
    import maxflow

    unit = keys / np.linalg.norm(keys, axis=1, keepdims=True)
    cosines = unit @ unit.T
    distances = np.sqrt(np.maximum(2 - 2 * cosines, 0))
    y, x = np.indices(grid_hw).reshape(2, -1)
    grid_distances = np.hypot(y[:, None] - y, x[:, None] - x)
    first, second = np.nonzero(np.triu(grid_distances < 1.5, 1))
    squares = distances[first, second].astype(float) ** 2
    capacities = np.exp(-squares / (2 * squares.mean())) / grid_distances[first, second]

    votes = np.zeros(len(keys), int)
    for voter, voter_distances in enumerate(distances):
        is_opposite = cosines[voter] < 0
        nearest = distances[is_opposite].min(0, initial=50).astype(float)
        log_sum = np.logaddexp(voter_distances, nearest)
        source, sink = log_sum - voter_distances, log_sum - nearest
        source[is_opposite], sink[is_opposite], source[voter], sink[voter] = 0, 1e6, 1e6, 0
        graph = maxflow.GraphFloat()
        nodes = graph.add_grid_nodes(len(keys))
        graph.add_edges(first, second, capacities, capacities)
        graph.add_grid_tedges(nodes, source, sink)
        graph.maxflow()
        votes += ~graph.get_grid_segments(nodes)
    return votes.reshape(grid_hw)
