"""The grouping of a run's unnamed objects by spherical k-means on their embeddings.

The centroids are fitted on a bounded sample and stored. Later images join the existing clusters, so
a class id keeps its meaning in the labels that a user has corrected.
"""

import logging
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

import numpy as np

from tokencut_rt.labelling.categories import list_unnamed_indices
from tokencut_rt.labelling.journal import Journal, decode_vectors
from tokencut_rt.runtime.recognition.embedding import normalise_rows

log = logging.getLogger(__name__)
T = TypeVar("T")

MAX_CLUSTERS = 500
MAX_SAMPLED_OBJECTS = 20_000
_MAX_ITERATIONS = 30
_MAX_RESTARTS = 10
_RESTART_BUDGET = 2_000_000  # objects times clusters, summed over the restarts


class Reservoir(Generic[T]):
    """A uniform, seeded sample of at most `capacity` of the items that were added."""

    def __init__(self, capacity: int) -> None:
        self.items: list[T] = []
        self.total_count, self._capacity, self._random = 0, capacity, np.random.default_rng(0)

    def add_item(self, item: T) -> None:
        self.total_count += 1
        if len(self.items) < self._capacity:
            self.items.append(item)
        elif (index := self._random.integers(self.total_count)) < self._capacity:
            self.items[index] = item


def fit_clusters(journal: Journal, cluster_count: int) -> None:
    """Store the centroids of `cluster_count` clusters, or of fewer if there are too few objects."""
    centroids = compute_centroids(_iter_unnamed_embeddings(journal), cluster_count)
    if len(centroids) < cluster_count:
        message = "the unnamed objects form only %d of the %d requested clusters"
        log.warning(message, len(centroids), cluster_count)
    journal.centroids = centroids if len(centroids) else None


def compute_centroids(embeddings: Iterable[np.ndarray], cluster_count: int) -> np.ndarray:
    """Return at most `cluster_count` unit centroids of unit `embeddings`, the largest cluster first."""
    sample = Reservoir[np.ndarray](MAX_SAMPLED_OBJECTS)
    for embedding in embeddings:
        sample.add_item(embedding.copy())  # a view would keep its image's other rows in memory
    if not len(vectors := np.array(sample.items, np.float32)):
        return vectors
    random = np.random.default_rng(0)
    restart_count = min(_MAX_RESTARTS, -(-_RESTART_BUDGET // (len(vectors) * cluster_count)))
    centroids = max(
        (
            _run_lloyd(vectors, _seed_centroids(vectors, cluster_count, random))
            for _ in range(restart_count)
        ),
        key=lambda centroids: (vectors @ centroids.T).max(1).sum(),
    )
    sizes = np.bincount((vectors @ centroids.T).argmax(1))
    return centroids[np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]]


def _seed_centroids(vectors: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """Choose initial centroids by k-means++ (Arthur and Vassilvitskii, 2007)."""
    centroids: list[np.ndarray] = []
    distances = np.full(len(vectors), np.inf)
    weights = np.ones(len(vectors))
    while len(centroids) < count and weights.any():
        centroids.append(vectors[random.choice(len(vectors), p=weights / weights.sum())])
        weights = distances = np.minimum(distances, np.square(vectors - centroids[-1]).sum(1))
    return np.array(centroids)


def _run_lloyd(vectors: np.ndarray, centroids: np.ndarray) -> np.ndarray:
    previous = None
    for _ in range(_MAX_ITERATIONS):
        assignment = (vectors @ centroids.T).argmax(1)
        if previous is not None and np.array_equal(assignment, previous):
            break
        for index in np.unique(previous := assignment):
            centroids[index] = normalise_rows(vectors[assignment == index].sum(0))
    return centroids


def _iter_unnamed_embeddings(journal: Journal) -> Iterator[np.ndarray]:
    for _, label in journal.iter_labelled():
        if indices := list_unnamed_indices(label):
            yield from decode_vectors(label["embeddings"])[indices]
