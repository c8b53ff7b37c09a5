"""The TokenCut paper's four methods of thresholding an eigenvector."""

import numpy as np

from tokencut_rt.kernels import AFFINITY_EPSILON
from tokencut_rt.runtime.cut.graph import PatchGraph

_MAX_EM_ITERATIONS = 100
_EM_TOLERANCE = 1e-3  # on the mean log-likelihood


def threshold_eigenvector(graph: PatchGraph, vector: np.ndarray, split: str) -> np.ndarray:
    """Return a bool mask of the nodes above the threshold that the method `split` selects."""
    if split == "mean":
        return vector > vector.mean()
    if split == "energy":
        return _split_by_energy(graph, vector)
    return {"kmeans": _split_by_kmeans, "em": _split_by_em}[split](vector)


def _split_by_kmeans(vector: np.ndarray) -> np.ndarray:
    """Solve 2-means exactly, which in one dimension takes one sweep over the sorted values."""
    sorted_values = np.sort(vector)
    lower_counts = np.arange(1, len(vector), dtype=np.float64)
    sums = np.cumsum(sorted_values - sorted_values.mean(), dtype=np.float64)[:-1]
    costs = -(sums**2) / (lower_counts * (len(vector) - lower_counts))
    return vector > _select_threshold(sorted_values, costs)


def _split_by_em(vector: np.ndarray) -> np.ndarray:
    """Fit a mixture of two Gaussians by expectation-maximisation, initialised by k-means."""
    values, upper = vector.astype(np.float64) / vector.std(), _split_by_kmeans(vector)
    posteriors = np.stack([~upper, upper]).astype(np.float64)
    log_likelihood = -np.inf
    for _ in range(_MAX_EM_ITERATIONS):
        mass = posteriors.sum(1, keepdims=True)
        means = (posteriors * values).sum(1, keepdims=True) / mass
        variances = (posteriors * (values - means) ** 2).sum(1, keepdims=True) / mass + 1e-6
        log_density = np.log(mass / np.sqrt(variances)) - (values - means) ** 2 / (2 * variances)
        log_total = np.logaddexp(log_density[0], log_density[1])
        posteriors = np.exp(log_density - log_total)
        previous, log_likelihood = log_likelihood, float(log_total.mean())
        if abs(log_likelihood - previous) < _EM_TOLERANCE:
            break
    # The wider Gaussian dominates both tails, so use only the crossing between the two means.
    low, high = int(means.argmin()), int(means.argmax())
    return (values >= means[high]) | ((values > means[low]) & (posteriors[high] > 0.5))


def _split_by_energy(graph: PatchGraph, vector: np.ndarray) -> np.ndarray:
    """Select the threshold with the minimum normalised cut, in one pass over the graph's bits."""
    to_host, order = graph.kernels.to_host, np.argsort(vector)
    rank = graph.xp.asarray(np.argsort(order))
    lower_edges = graph.xp.concatenate([  # each node's number of edges to nodes of lower rank
        (graph.unpack_word(word) & (rank < rank[32 * word : 32 * word + 32, None])).sum(1)
        for word in range(len(graph.bits))
    ]).astype(np.int32)  # fmt: skip
    lower_edges, counts, degrees = map(to_host, (lower_edges, graph.counts, graph.degrees))
    self_loops = (counts > 0).astype(np.int32)
    sizes = np.arange(1, graph.node_count, dtype=np.float64)  # of the lower partition
    cut_edges = np.cumsum((counts - self_loops - 2 * lower_edges)[order], dtype=np.int64)[:-1]
    cut = (1 - AFFINITY_EPSILON) * cut_edges + AFFINITY_EPSILON * sizes * (graph.node_count - sizes)
    volumes = np.cumsum(degrees[order], dtype=np.float64)
    costs = cut / volumes[:-1] + cut / (volumes[-1] - volumes[:-1])
    return vector > _select_threshold(vector[order], costs)


def _select_threshold(sorted_values: np.ndarray, costs: np.ndarray) -> np.floating:
    """Return the value with the minimum of `costs`, the cost of splitting after each distinct value."""
    return sorted_values[np.where(sorted_values[1:] > sorted_values[:-1], costs, np.inf).argmin()]
